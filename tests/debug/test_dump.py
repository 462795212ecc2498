import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from coda_inductor import torch_private
from coda_inductor.debug.folder import DumpError, Folder

WRITER = """
import sys
from pathlib import Path
from coda_inductor.debug.folder import Folder

folder = Folder(Path(sys.argv[1]))
print("claimed", flush=True)
text = input()
for _ in range(20):
    folder.write({"report.json": text, "graph_0/before.py": text})
"""


class Blocks(torch.nn.Module):
    def __init__(self, between=lambda: None, checkpointed=False):
        super().__init__()
        self.first, self.second = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
        self.between, self.checkpointed = between, checkpointed

    def block(self, x):
        return x + self.first(x)

    def forward(self, x):
        x = checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x)
        self.between()
        return x + self.second(x)


@pytest.fixture
def no_inductor(monkeypatch):
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda module, *_: module.forward)


def compile_into(directory, model, dynamic=None, **options):
    options = {"coda.dump": directory} | {f"coda.{name}": value for name, value in options.items()}
    torch.compile(model, backend="coda", options=options, dynamic=dynamic)(torch.ones(4, 16))
    return json.loads((directory / "report.json").read_text())


def files(directory):
    found = (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(directory).as_posix(): path.read_text() for path in found}


def test_warm_caches_give_the_same_dump(tmp_path):
    with torch.no_grad():
        cold = compile_into(tmp_path / "cold", Blocks())
        torch.compiler.reset()
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        compile_into(tmp_path / "warm", Blocks())
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    assert [site["kind"] for site in cold["graphs"][0]["fused"]] == ["residual"] * 2
    assert files(tmp_path / "warm") == files(tmp_path / "cold")


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton's interpreter is off")
def test_each_graph_has_its_code_programs_and_kernels(tmp_path, no_inductor):
    report = compile_into(tmp_path, Blocks(torch._dynamo.graph_break), kernels="triton", disable="rows")
    written = files(tmp_path)
    own = ("before.py", "after.py", "program_0.txt", "kernel_0_triton.py", "program_1.txt")
    assert set(written) == {"report.json", "index.html", *(f"graph_{i}/{name}" for i in (0, 1) for name in own)}
    assert [(graph["folder"], len(graph["fused"])) for graph in report["graphs"]] == [("graph_0", 1), ("graph_1", 1)]
    assert ["coda_region" in written[f"graph_1/{name}.py"] for name in ("before", "after")] == [False, True]
    assert "@triton.jit" in written["graph_1/kernel_0_triton.py"]
    assert written["index.html"].count('class="region"') == 2


def test_a_checkpointed_body_and_dynamic_shapes_are_drawn_and_estimated(tmp_path, no_inductor):
    [graph] = compile_into(tmp_path, Blocks(checkpointed=True), dynamic=True)["graphs"]
    assert graph["estimate"]["forward_traffic_after"] == 2 * 3 * 4 * 16 * 4
    assert files(tmp_path)["index.html"].count('class="region"') == 2


def test_a_directory_that_was_removed_starts_again(tmp_path, no_inductor):
    compile_into(tmp_path / "dump", Blocks())
    shutil.rmtree(tmp_path / "dump")
    torch.compiler.reset()
    assert [graph["folder"] for graph in compile_into(tmp_path / "dump", Blocks())["graphs"]] == ["graph_0"]


def test_a_new_run_removes_only_what_the_last_one_wrote(tmp_path):
    earlier = Folder(tmp_path)
    earlier.write({name: "ours" for name in ("graph_0/before.py", "graph_0/after.py", "graph_1/before.py")})
    earlier.release()
    (tmp_path / "graph_0" / "after.py").write_text("edited")
    (tmp_path / "graph_0" / "notes.txt").write_text("notes")

    Folder(tmp_path).write({"report.json": "new"})

    assert files(tmp_path) == {"graph_0/after.py": "edited", "graph_0/notes.txt": "notes", "report.json": "new"}
    assert not (tmp_path / "graph_1").exists()


@pytest.mark.parametrize("manifest", ["", "[1]", '{"index.html": "0"}'])
def test_a_file_with_one_of_our_names_is_kept(tmp_path, caplog, manifest):
    (tmp_path / "index.html").write_text("theirs")
    (tmp_path / ".coda-files.json").write_text(manifest)
    folder = Folder(tmp_path)
    with caplog.at_level(logging.WARNING):
        folder.write({"index.html": "first"})
        folder.write({"index.html": "second"})
    assert files(tmp_path) == {"index.html": "second", "index.kept-1.html": "theirs"}
    assert ["index.kept-1.html" in record.message for record in caplog.records] == [True]


def test_an_unwritable_directory_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DumpError, match=r"Cannot write the dump to .*file"):
        Folder(tmp_path / "file")


def test_a_failed_write_leaves_no_temporary_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    folder = Folder(tmp_path)
    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(DumpError, match="No space left"):
        folder.write({"report.json": "{}"})
    assert not [path for path in tmp_path.iterdir() if str(os.getpid()) in path.name]


def test_ranks_and_other_processes_that_write_at_once_stay_apart(tmp_path):
    own = Folder(tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    arguments = [sys.executable, "-c", WRITER, tmp_path]
    with (
        subprocess.Popen(arguments, env=os.environ | {"RANK": "1"}, **pipes) as rank,
        subprocess.Popen(arguments, **pipes) as other,
    ):
        assert [writer.stdout.readline() for writer in (rank, other)] == ["claimed\n"] * 2
        print("rank", file=rank.stdin, flush=True)
        print("other", file=other.stdin, flush=True)
        own.write({"report.json": "own", "graph_0/before.py": "own"})
    texts = {"": "own", "rank_1/": "rank", f"process_{other.pid}/": "other"}
    names = ("report.json", "graph_0/before.py")
    assert files(tmp_path) == {prefix + name: text for prefix, text in texts.items() for name in names}
