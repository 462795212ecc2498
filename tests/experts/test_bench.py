"""The benchmark of the grouped kernels compares equal work."""

import pytest
import torch

from bench import grouped


def test_a_tenth_of_the_experts_get_half_of_the_choices():
    chosen = grouped.choices(grouped.SHAPES["moe"], True, "cpu")
    assert (chosen < 12).double().mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("name", grouped.NAMES)
def test_each_kernel_agrees_and_its_peers_have_its_sizes(name):
    sizes, device = grouped.Shape(50, 32, 24, 2, 2), "cuda" if torch.cuda.is_available() else "cpu"
    calls = grouped.contenders(grouped.shipped(sizes)[name], sizes, grouped.choices(sizes, True, device), ("triton",))
    width = calls["triton"]()[0].shape[-1] * (1 + (name == "gate_up"))
    assert [calls[peer]().shape[-1] for peer in ("dense", "torch")] == [width] * 2
