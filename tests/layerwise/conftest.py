import json
from collections import Counter

import pytest
from support import without_code

import coda_inductor
from coda_inductor import torch_private
from coda_inductor.findings import EPILOGUE_KINDS


class Compiler:
    """`coda_inductor.compile`, and what its report says."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, model, **options):
        return coda_inductor.compile(model, dump=self.folder, **options)

    @property
    def graphs(self):
        return json.loads((self.folder / "report.json").read_text())["graphs"]

    @property
    def fused(self):
        """For each graph in which anything fused, its sites, attention and rows aside."""
        kinds = ([site["kind"] for site in graph["fused"] if site["kind"] in EPILOGUE_KINDS] for graph in self.graphs)
        return [Counter(own) for own in kinds if own]

    @property
    def declined(self):
        return [site["code"] for graph in self.graphs for site in graph["declined"]]


@pytest.fixture
def really(tmp_path):
    return Compiler(tmp_path / "dump")


@pytest.fixture
def coda(really, monkeypatch):
    """The same, but Inductor generates no code."""
    monkeypatch.setattr(torch_private, "compile_with_inductor", without_code)
    return really


@pytest.fixture
def quickly(really, monkeypatch):
    """The same, but the rewritten graphs run as they are, for tests of what is compiled and not of how."""
    monkeypatch.setattr(torch_private, "compile_with_inductor", lambda graph, *_: graph.forward)
    return really
