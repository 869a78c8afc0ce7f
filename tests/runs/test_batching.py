"""A run's batches: they change no result, and their work does not grow with their rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mechuq
from mechuq import MechuqError, engine
from mechuq.engine import memory, passes
from mechuq.methods import dud

METHODS = ["perplexity", "linear_probe", "flue", "dud", "dud_answer", "dud_gradient", "eigenscore", "mc_dropout"]
METHODS += ["dud_noising", "dud_noising_answer", "dud_noising_gradient"]
SETTINGS = {"flue": {"layers": "1-3", "calibration_examples": 2}}


@pytest.fixture
def sizes(monkeypatch):
    """The number of prompts in each batch that is answered."""
    found, greedy = [], engine.greedy
    monkeypatch.setattr(engine, "greedy", lambda *given: found.append(len(given[1])) or greedy(*given))
    return found


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_batch_gives_each_example_what_it_gets_alone_through_the_bridge(
    run_in, model_of, examples, name, monkeypatch
):
    mixed = [
        replace(example, question=example.question * (1 + index % 5), response={2: "So it is.", 3: ""}.get(index % 7))
        for index, example in enumerate(examples[:10])
    ]
    options = {"model": model_of(name), "examples": mixed, "settings": SETTINGS, "limit": None, "shots": 1}
    together = run_in("together", METHODS, **options)
    monkeypatch.setattr(model_of(name), "fast", False)
    alone = run_in("alone", METHODS, batch_size=1, **options)
    assert together.answers["answer_ids"].map(list).equals(alone.answers["answer_ids"].map(list))
    assert (together.results("perplexity")["seconds"] > together.answers["answer_seconds"]).all()
    for method in METHODS:
        assert together.results(method)["scored"].all()
        np.testing.assert_allclose(*(run.results(method)["score"] for run in (together, alone)), rtol=1e-3, atol=1e-3)
        if alone.has_array(method):
            for pair in zip(*(run.arrays(method, "features") for run in (together, alone)), strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-2, atol=2e-3)


def test_a_passage_with_several_questions_is_read_once(run_in, monkeypatch):
    read, one_pass, passages = [], passes.one_pass, ["~" * 90, "^" * 90]

    def counting(model, rows, **options):
        read.extend(model.text.decode(row.ids.tolist()) for row in rows)
        return one_pass(model, rows, **options)

    monkeypatch.setattr(passes, "one_pass", counting)
    examples = [mechuq.Example(f"e{i}", f"Q{i}?", passages[i % 2]) for i in range(12)]
    run_in(methods=["perplexity"], examples=examples, limit=None, batch_size=6)
    assert [sum(passage in text for text in read) for passage in passages] == [1, 1]


@pytest.mark.parametrize("method", ["perplexity", "dud_gradient", "dud"])
def test_a_further_example_adds_fewer_operations_than_a_pass_has(run_in, model, method):
    class Launches(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += not function.is_view
            return function(*args, **kwargs or {})

    def launches(work):
        with Launches() as counted:
            work()
        return counted.count

    assert model.fingerprint and model.embedding_spread
    few, many = (launches(lambda n=n: run_in(str(n), [method], limit=n, shots=0)) for n in (4, 24))
    assert 0 < (many - few) / 20 < launches(lambda: model.states(torch.arange(5)))


def test_batches_are_sized_by_memory(run_in, sizes, monkeypatch):
    run_in("roomy", limit=12)
    assert sizes == [12]
    monkeypatch.setattr(memory, "_CPU_BUDGET", 250_000)
    run_in("cramped", limit=12)
    assert sum(sizes[1:]) == 12 and 1 < max(sizes[1:]) < 12


@pytest.mark.filterwarnings("error:A batch of")
def test_running_out_of_memory_halves_the_batch(run_in, sizes, monkeypatch):
    expected, greedy = run_in("roomy", limit=16).table, engine.greedy

    def cramped(model, starts, decoding):
        if len(starts) > 5:
            raise torch.OutOfMemoryError
        return greedy(model, starts, decoding)

    monkeypatch.setattr(engine, "greedy", cramped)
    found = run_in("cramped", limit=16).table
    assert sizes == [16, 4, 4, 4, 4] and found["answer"].equals(expected["answer"])


def test_a_small_trace_that_runs_out_of_memory_leaves_later_batches_whole(run_in, sizes, monkeypatch):
    groups, trace = [], dud._trace

    def short_once(cases, **settings):
        groups.append(len(cases))
        if len(groups) == 1:
            raise RuntimeError("MPS backend out of memory")
        return trace(cases, **settings)

    monkeypatch.setattr(dud, "_trace", short_once)
    monkeypatch.setattr(dud, "_noised_tokens", lambda case, noise: 1)
    monkeypatch.setattr(dud, "tokens_at_once", lambda model, tracer: 2)
    monkeypatch.setattr("mechuq.methods.batch._RECOVERY", 1.5)
    run = run_in(methods=["dud"], limit=15, batch_size=5, shots=0, decoding=mechuq.Decoding(1))
    assert run.results("dud")["scored"].all() and sizes == [5, 5, 5]
    assert groups == [2, *[1] * 10, 2, 2, 1]


def test_later_batches_are_smaller_after_a_whole_one_ran_out_of_memory(run_in, sizes, monkeypatch):
    greedy, failures = engine.greedy, []

    def cramped(model, starts, decoding):
        if len(starts) > 6:
            failures.append(len(starts))
            raise torch.OutOfMemoryError
        return greedy(model, starts, decoding)

    monkeypatch.setattr(engine, "greedy", cramped)
    run_in(limit=16, batch_size=8, shots=0)
    assert failures == [8] and sum(sizes) == 16 and min(sizes) > 1


def test_a_costly_method_is_not_computed_for_examples_past_its_limit(run_in, monkeypatch):
    drawn, draw = [], mechuq.engine.case.draw_samples
    monkeypatch.setattr("mechuq.engine.case.draw_samples", lambda *given: drawn.append(len(given[1])) or draw(*given))
    run_in(methods=["ln_entropy"], settings={"ln_entropy": {"limit": 3}}, limit=8)
    assert drawn == [3]


def test_an_over_long_row_gets_its_error_and_the_rest_are_done(run_in):
    def examples(long):
        return [mechuq.Example(f"e{i}", "word " * 900 if i < long else f"Q{i}?") for i in range(30)]

    for _ in range(2):  # resuming finds only the long ones left
        run = run_in(
            methods=["perplexity", "flue"], settings={"flue": {"layers": "1-3"}}, examples=examples(12), limit=None
        )
        assert run.table["perplexity"].notna().tolist() == [False] * 12 + [True] * 18
        assert run.table["error"][:12].str.contains("more than the 1024").all()
    with pytest.raises(MechuqError, match=r"more than the 1024.*More than half of the 30"):
        run_in("most", examples=examples(16), limit=None)
