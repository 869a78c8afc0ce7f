import pytest

import mechuq
from mechuq.methods import registry


@pytest.fixture(autouse=True)
def own_method_table(monkeypatch):
    registry.built_in_names()
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))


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
