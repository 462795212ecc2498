"""DDP, FSDP2 and tensor parallelism, with two real processes on this machine."""

import sys

import pytest
import torch
from stacks.launch import torchrun


@pytest.mark.skipif(not torch.distributed.is_available() or sys.platform != "linux", reason="needs Gloo on Linux")
def test_two_ranks_equal_one_process_and_each_reports_a_split_graph_once():
    assert torchrun("ranks.py", ranks=2).count("torch._dynamo.config.optimize_ddp = False") == 2
