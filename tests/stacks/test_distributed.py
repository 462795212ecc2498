"""DDP and FSDP2, with two real processes on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.skipif(not torch.distributed.is_available() or sys.platform != "linux", reason="needs Gloo on Linux")
def test_two_ranks_equal_one_process_and_a_split_graph_is_reported(tmp_path):
    paths = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
    variables = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    logs = [tmp_path / f"rank_{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, HERE / "ranks.py", str(rank), tmp_path / "store"]
                ranks.append(subprocess.Popen(command, env=variables, stdout=file, stderr=file))
        for process, log in zip(ranks, logs, strict=True):
            assert process.wait(timeout=900) == 0, log.read_text()
            assert log.read_text().count("torch._dynamo.config.optimize_ddp = False") == 1
    finally:
        for process in ranks:
            process.kill()
