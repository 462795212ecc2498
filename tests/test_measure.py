"""The measuring code finds disagreements, and gives every contender the same conditions."""

import pytest
import torch

from coda_inductor.measure import Bench, Outcome, agreement


def outcome(loss=2.0, **changes):
    gradients = {"a": torch.ones(4), "b": torch.arange(4.0), "c": torch.zeros(4)} | changes
    return Outcome(torch.tensor(loss), {name: each for name, each in gradients.items() if each is not None})


def test_rounding_agrees_in_bf16_but_not_in_fp32():
    rounded = outcome(a=torch.ones(4) * 1.02)
    found = agreement(rounded, outcome(), torch.bfloat16)
    assert (found.holds, found.worst_parameter, found.worst_gradient) == (True, "a", pytest.approx(0.02))
    assert not agreement(rounded, outcome(), torch.float32).holds


@pytest.mark.parametrize(
    "change",
    [
        {"loss": 2.1},
        {"loss": torch.nan},
        {"a": torch.zeros(4)},
        {"a": None},
        {"b": torch.full((4,), torch.nan)},
        {"c": torch.ones(4)},
    ],
    ids=str,
)
def test_a_wrong_result_disagrees(change):
    assert not agreement(outcome(**change), outcome(), torch.bfloat16).holds


def test_rounds_are_shuffled_and_a_failure_stops_nobody_else():
    model, order, errors = torch.nn.Linear(4, 4), [], []

    def step(name):
        order.append(name)
        assert model.weight.grad is None
        loss = model(torch.ones(4)).sum()
        loss.backward()
        if name == "broken":
            raise RuntimeError("broken")
        return loss

    steps = {name: lambda name=name: step(name) for name in ("a", "b", "broken")}
    timings = Bench(model).interleaved(steps, 9, warmup=1, on_error=lambda name, _: errors.append(name))
    assert ({name: len(each.milliseconds) for name, each in timings.items()}, errors) == ({"a": 9, "b": 9}, ["broken"])
    order.remove("broken")
    assert set(zip(order[::2], order[1::2], strict=True)) == {("a", "b"), ("b", "a")}
    with pytest.raises(RuntimeError, match="broken"):
        Bench(model).interleaved(steps, 1)


@pytest.mark.gpu
def test_peak_memory_is_the_weights_and_the_step_alone():
    model = torch.nn.Linear(512, 512, bias=False, device="cuda")
    unrelated = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    steps = {str(mib): lambda mib=mib: unrelated.new_empty(mib << 20) for mib in (20, 40)}
    peaks = {name: each.peak_bytes for name, each in Bench(model).interleaved(steps, 2).items()}
    assert peaks == pytest.approx({"20": 21 << 20, "40": 41 << 20}, abs=2 << 20)


def test_a_gradient_that_is_only_rounding_is_measured_against_the_others():
    def outcome(bias):
        return Outcome(torch.ones(()), {"q": torch.ones(8), "k": torch.ones(8), "bias": torch.full((8,), bias)})

    assert agreement(outcome(1e-3), outcome(-1e-3), torch.bfloat16).holds
    assert not agreement(outcome(1e-3), outcome(-1e-3), torch.float32).holds
    assert not agreement(outcome(0.05), outcome(0.0), torch.bfloat16).holds
