"""The whole-step benchmark, on its tiny workloads."""

import fcntl
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from bench import steps
from bench.contenders import CONTENDERS, Contender
from bench.turns import VARIABLE, Turns
from bench.workloads import QUICK_WORKLOADS, WORKLOADS

CPU = torch.device("cpu")


@pytest.fixture
def bench(tmp_path):
    """Runs the command, and undoes the settings that it makes for its process."""

    def run(*arguments):
        common = ["--device", "cpu", "--rounds", "2", "--json", tmp_path / "out.json", "--dumps", tmp_path]
        status = steps.main([*arguments, *map(str, common)])
        return status, json.loads((tmp_path / "out.json").read_text())["workloads"]

    saved = [(config, config.get_config_copy()) for config in (torch._dynamo.config, torch._functorch.config)]
    yield run
    for config, values in saved:
        for name, value in config.get_config_copy().items():
            if isinstance(value, int) and value != values[name]:
                setattr(config, name, values[name])


@pytest.mark.long
def test_coda_agrees_with_eager_and_fuses_everything(bench, capsys):
    status, results = bench("-w", "tiny-padded", "-c", "eager,tuned,coda", "--layers", "1", "--profile", "3")
    rows = results["tiny-padded"]["contenders"]
    assert (status, rows["coda"]["problems"]) == (0, [])
    assert rows["coda"]["agreement"]["holds"] and len(rows["coda"]["milliseconds"]) == 2
    assert rows["tuned"]["skipped"] == "this batch needs its mask"
    assert "1 mask" in capsys.readouterr().out


def test_a_failing_or_wrong_contender_is_reported_and_the_rest_are_timed(bench, monkeypatch, capsys):
    monkeypatch.setitem(CONTENDERS, "failing", Contender("no-such-backend"))
    monkeypatch.setitem(CONTENDERS, "maskless", Contender(unmasked=True))
    monkeypatch.setitem(steps._ALL_WORKLOADS, "packed", replace(QUICK_WORKLOADS["tiny"], batch="packed"))
    monkeypatch.setattr(Contender, "unsuited", lambda *_: None)
    status, results = bench("-w", "packed:eager,failing,maskless", "tiny:eager,maskless")
    rows = results["packed"]["contenders"]
    assert status == 1 and "Traceback" in capsys.readouterr().err
    assert "median_ms" in rows["eager"] and "median_ms" not in rows["failing"]
    assert "DISAGREES" in rows["maskless"]["problems"][0]
    assert results["tiny"]["contenders"]["maskless"]["agreement"]["holds"]


def test_a_peer_excuses_a_contender_that_ran_before_it(bench, monkeypatch):
    for name in ("maskless", "tuned"):
        monkeypatch.setitem(CONTENDERS, name, Contender(unmasked=True))
    monkeypatch.setitem(steps._ALL_WORKLOADS, "packed", replace(QUICK_WORKLOADS["tiny"], batch="packed"))
    monkeypatch.setattr(Contender, "unsuited", lambda *_: None)
    monkeypatch.setattr(type(QUICK_WORKLOADS["tiny"]), "is_routed", True)
    status, results = bench("-w", "packed:eager,maskless,tuned")
    assert (status, results["packed"]["contenders"]["maskless"]["agreement"]["holds"]) == (0, False)


@pytest.mark.long
def test_a_workload_in_its_own_process(bench):
    status, results = bench("-w", "tiny:eager", "--parallel")
    assert status == 0 and results["tiny"]["contenders"]["eager"]["median_ms"] > 0


def test_the_gpu_is_taken_after_compiling_and_before_running(tmp_path, monkeypatch):
    def taken():
        with (tmp_path / "gpu").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def backend(graph_module, _):
        seen.append(taken())
        return lambda *inputs: seen.append(taken()) or graph_module(*inputs)

    seen = []
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    turns = Turns()
    with turns.gpu(once_compiled=True):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert [*seen, taken()] == [False, True, False]


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.startswith("1b")])
def test_each_kind_of_step_runs(name):
    tiny = QUICK_WORKLOADS["tiny"]
    workload = replace(WORKLOADS[name], model=tiny.model, rows=tiny.rows, length=tiny.length)
    if workload.lora:
        pytest.importorskip("peft")
    model = workload.build(CPU)
    value = Contender(unmasked=workload.is_causal).prepare(workload, model, workload.inputs(CPU), None)()
    assert value.isfinite().all()
    assert all((each.grad is not None) == (workload.training and each.requires_grad) for each in model.parameters())


@pytest.mark.parametrize(("name", "millions"), [("1b", 1236), ("8b-8l", 2796), ("qwen3", 1721), ("gemma2", 2614)])
def test_the_models_have_their_published_sizes(name, millions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(WORKLOADS[name].config())
    assert round(model.num_parameters() / 1e6) == millions
    assert WORKLOADS[name].rough_bytes()[0] == pytest.approx(2e6 * millions, rel=1e-3)


def test_liger_leaks_into_no_other_contender():
    pytest.importorskip("liger_kernel")
    workload, before = QUICK_WORKLOADS["tiny"], dict(vars(modeling_llama))
    model = workload.build(CPU)
    CONTENDERS["liger"].prepare(workload, model, workload.inputs(CPU), None)
    assert vars(modeling_llama) == before
    assert not any("forward" in vars(module) for module in model.modules())
