"""DDP, FSDP2 and tensor parallelism, with two real processes on this machine."""

import sys

import pytest
import torch
from stacks.launch import torchrun

pytestmark = pytest.mark.skipif(not torch.distributed.is_available() or sys.platform != "linux", reason="needs Gloo")


def test_two_ranks_compiled_by_layers_equal_one_process():
    assert torchrun("ranks.py", "layerwise", ranks=2).count("layerwise agrees") == 2


@pytest.mark.long
def test_two_ranks_under_the_backend_equal_one_process_and_each_reports_a_split_graph_once():
    output = torchrun("ranks.py", "by_hand", "fp8", ranks=2)
    assert output.count("torch._dynamo.config.optimize_ddp = False") == output.count("fp8 agrees") == 2
