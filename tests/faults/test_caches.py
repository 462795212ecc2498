"""The compiled graphs' cache, as real processes meet it. The CuTe kernels' is in ``kernels/test_cute_cache.py``."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import coda_inductor
from coda_inductor import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and fork")

COLD, WARM = {"scale": 1, "warm": False}, {"scale": 1, "warm": True}
ENTRIES = ("aotautograd", "fxgraph")


@pytest.fixture
def run(tmp_path):
    """Runs the job with a cache and a copy of the package of its own."""
    shutil.copytree(Path(coda_inductor.__file__).parent, tmp_path / "coda_inductor")
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}
    variables |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(*arguments):
        command = [sys.executable, Path(__file__).with_name("job.py"), *arguments]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


@pytest.mark.long
def test_processes_race_on_a_cold_cache_which_is_then_used_and_damaged(run, tmp_path):
    racers = run("--processes=3")
    assert [result["scale"] for result in racers] == [1, 1, 1] and COLD in racers
    assert run() == [WARM]

    entries = [path for name in ENTRIES for path in (tmp_path / "cache" / name).rglob("*") if path.is_file()]
    assert len(entries) >= 3  # the step, its forward and its backward
    for path in entries:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert run() == [COLD]


def test_a_second_writer_never_disturbs_a_reader_of_our_files(tmp_path):
    """A process that has a kernel's library mapped would crash if the file were written in place."""
    files.write(file := tmp_path / "kernel.so", b"first")
    with file.open("rb") as reader:
        files.write(file, b"second")
        assert reader.read().startswith(b"first")
    assert files.read(file) == b"second" and list(tmp_path.iterdir()) == [file]


def test_an_upgrade_never_runs_the_old_backward(run, tmp_path):
    """The files change under a running process, which must not store its old backward under the new files' key."""
    file, old = "reparam/runtime/differentiable.py", "g.to(t.dtype)"
    source = (tmp_path / "coda_inductor" / file).read_text()
    assert source.count(old) == 1
    assert run("--upgrade", file, source.replace(old, f"-2 * {old}.neg()")) == [COLD]
    assert run() == [{"scale": 2, "warm": False}]


@pytest.mark.parametrize("upgrade", ["late.write_text('')", "late.unlink()"])
def test_an_upgrade_cuts_a_running_process_off_from_our_files(run, tmp_path, upgrade):
    """It would compile half of one release and half of the other, and store that for every later process."""
    script = f"""if True:
        from pathlib import Path
        from coda_inductor import files
        before, after = Path("before"), Path("after")
        files.write(before, b"kernel")
        assert files.read(before) == b"kernel"
        late = Path("coda_inductor/lowering/cute/kernel.py")
        {upgrade}
        files.write(after, b"kernel")
        assert not files.read(before) and not after.exists()
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.long
def test_a_cache_that_takes_no_entries_costs_only_time(run, tmp_path):
    (tmp_path / "cache").mkdir()
    for name in (*ENTRIES, "coda"):
        (tmp_path / "cache" / name).write_text("Permissions do not bind root, but nobody can write under a file.")
    assert run() == [COLD]
