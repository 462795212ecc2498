"""The dump's page, in Chromium."""

import runpy
import shutil

import pytest
import torch

from coda_inductor import torch_private

playwright = pytest.importorskip("playwright.sync_api")

MARKUP = '<img src="x"></code></pre><b id="injected">'
MODEL = f"""
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

    def forward(self, x):
        x = x + self.first(x)  # {MARKUP}
        return x + torch.nn.functional.dropout(self.second(x), 1.0)  # {MARKUP}
"""


@pytest.fixture
def opened():
    """Opens a dump's page with the network off. The page may ask for nothing else, and log no error."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    requests, errors = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=path).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))

        def open_page(directory):
            page.goto((directory / "index.html").as_uri())
            return page

        yield open_page
    assert (len(requests), errors) == (1, [])


def test_layers_fold_and_a_region_leads_to_its_kernel(command, configured, opened, tmp_path, monkeypatch):
    monkeypatch.setenv("CODA_KERNELS", "triton")
    assert command("explain", configured(attention_dropout=1.0), "--length", 64, "--dump", tmp_path / "dump")[0] == 0
    page = opened(tmp_path / "dump")

    assert page.locator(".layer h3").all_inner_texts() == ["Repeated 3 times"]
    epilogues = page.locator(".layer .region .epilogue b").all_inner_texts()
    assert epilogues == ["rmsnorm + rope", "residual", "rmsnorm + gated", "residual"]
    region = page.locator(".layer .region", has_text="rmsnorm + gated")
    before, after = region.locator("summary .side").all()
    assert (before.locator(".gemm").count(), after.locator(".gemm").count()) == (3, 2)

    assert not region.locator(".identity").is_visible()
    after.click()
    shown = region.inner_text()
    for expected in ("(h * gain) W^T", "modeling_llama.py:", "self.act_fn(self.gate_proj(x))", "sigmoid", "column_sum"):
        assert expected in shown
    assert "@triton.jit" not in shown
    region.locator(".backward .kernel summary").first.click()
    assert "@triton.jit" in region.inner_text()

    card, row = page.locator(".decline"), page.locator(".layer .declined")
    for expected in ("mask, 3 times", "mask-dropout", "dropout_p is 1.0", "Set the attention dropout to 0"):
        assert expected in card.inner_text()
    assert "mask-dropout" in row.inner_text()
    colour = "element => getComputedStyle(element).backgroundColor"
    assert row.evaluate(colour) != region.evaluate(colour)

    page.set_viewport_size({"width": 600, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 600


def test_names_and_source_from_the_model_stay_text(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda module, *_: module.forward)
    source = tmp_path / "<i>&amp;model.py"
    source.write_text(MODEL)
    model = runpy.run_path(str(source))["Model"]()
    torch.compile(model, backend="coda", options={"coda.dump": tmp_path})(torch.ones(4, 16))
    page = opened(tmp_path)

    page.locator(".region > summary").click()
    for place in (".region", ".decline"):
        assert MARKUP in page.locator(place).inner_text()
        assert source.name in page.locator(place).inner_text()
    assert page.locator("img, i, script, #injected").count() == 0
