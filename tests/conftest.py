import gc
import sys
from functools import cache

import pandas as pd
import pytest

import mechuq
from mechuq import cli
from mechuq.methods import registry
from mechuq.probes import PROBES
from mechuq.probes.registry import KINDS


def pytest_collection_finish():
    """The libraries' million objects live to the end, so the garbage collector need not go through them again."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    from tests import tiny

    return cache(lambda architecture: tiny.save(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def model_of(folder_of):
    """A tiny model by its name in `tiny.MODELS`."""
    from tests import tiny

    @cache
    def build(name):
        architecture, _, hooked = name.partition("-")
        folder = folder_of(architecture)
        return mechuq.Model(tiny.hooked_transformer(architecture, folder)) if hooked else mechuq.load(folder, "cpu")

    return build


@pytest.fixture
def model(model_of):
    return model_of("llama")


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """The methods and probes that a test registers end with it."""
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    yield
    for name in KINDS.keys() - PROBES:
        del KINDS[name]


@pytest.fixture
def examples():
    return [mechuq.Example(f"e{i}", f"Q{i}?", f"Passage {i // 2}.", [f"r{i}"], dataset="quiz") for i in range(24)]


@pytest.fixture
def run_in(model, examples, tmp_path):
    """`mechuq.run` with short answers, in a folder of the test's own."""

    def run(name="run", methods=("perplexity",), model=model, examples=examples, **options):
        options = {"decoding": mechuq.Decoding(3), "limit": 4, "progress": False} | options
        return mechuq.run(model, examples, tmp_path / name, methods, **options)

    return run


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in a folder with a small CSV. Gives the exit status, or the error, and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *arguments: None)
    monkeypatch.setattr(cli.warnings, "formatwarning", cli.warnings.formatwarning)
    rows = [{"id": i, "Frage": f"Q{i}?", "answer": "yes", "response": ["yes", "no way"][i % 2]} for i in range(14)]
    pd.DataFrame(rows).to_csv("quiz.csv", index=False)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["mechuq", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def tiny_shipped(tmp_path_factory):
    from tests import shipped  # which needs transformers' models

    return shipped.train(tmp_path_factory.mktemp("shipped"))
