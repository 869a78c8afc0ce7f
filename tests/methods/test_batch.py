"""Work that is done for many cases at once."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from mechuq import Decoding, Example, Noise, engine
from mechuq.dud.tracer import Subject, trace_batch
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.methods import asking
from mechuq.methods.batch import Need, batched_cases, cases_of
from mechuq.methods.config import configure
from mechuq.methods.registry import NoScore
from mechuq.model.prompts import Prompt, Prompter
from tests import tiny


def test_a_case_that_asks_ahead_of_its_turn_is_answered_once(model, monkeypatch):
    sizes, greedy = [], engine.greedy

    def counting(model, starts, decoding):
        sizes.append(len(starts))
        return greedy(model, starts, decoding)

    monkeypatch.setattr(engine, "greedy", counting)
    examples = [Example(id=str(i), question=f"Who is {i}?", response=None if i else "Me") for i in range(3)]
    given = next(cases_of(Session(model, Prompter(model.text), Decoding(2), seed=0), examples))
    _ = given.clean
    _ = given.get(Need("lengths", lambda cases: [len(case.answer.ids) for case in cases], after=["answer"]))
    assert sizes == [2]


def test_a_past_from_inference_mode_serves_a_trace_of_the_answer(model):
    prompt, answer = tiny.random_ids(9), tiny.random_ids(3, seed=1)
    draws = Noise().draw(model, torch.arange(9) > 3)
    with torch.inference_mode():
        [start] = engine.prefill(model, [Prompt(prompt)], room=20)
        [found] = trace_batch(model, [Subject(prompt, answer, draws, past=start.past)], "answer")
    [expected] = trace_batch(model, [Subject(prompt, answer, draws)], "answer", "reference")
    assert_close(found.p_restored, expected.p_restored, atol=1e-5, rtol=1e-3)


BATCHED = ["p_true", "verbalized", "mc_dropout", "llm_check", "icr", "lap_eigvals"]
UNEVEN = [
    Example("a", "Who?", "A passage.", response="Ann"),
    Example("b", "What is the capital of the country?", response=""),
    Example("c", "Where?"),
    Example("d", "Who?", "A passage.", response="Someone else"),
]


def results_of(model, batch_size, kinds=BATCHED, examples=UNEVEN):
    """By example and method: the numbers, or the refusal with its reply."""
    prompter = Prompter(model.text, shots=[Example("s", "Why?", references=["So"])])
    session, found = Session(model, prompter, Decoding(2), seed=0, batch_size=batch_size), {}
    settings = {name: {"samples": 2} for name in ("p_true", "mc_dropout") if name in kinds}
    configs = [replace(config, prepared=[]) for config in configure(kinds, settings)]
    for case in batched_cases(session, [(example, kinds) for example in examples]):
        for config in configs:
            try:
                found[case.example.id, config.name] = config.apply(case)
            except (NoScore, MechuqError) as error:
                found[case.example.id, config.name] = {"score": None, "arrays": {}, "notes": str(error)}
    return found


@pytest.mark.filterwarnings("error:A batch of")
@pytest.mark.parametrize(("name", "fast"), [("llama", True), ("llama", False), *[("lfm2", True)] * (not tiny.LENS_3)])
def test_methods_give_the_same_in_a_batch_as_one_at_a_time(model_of, name, fast, monkeypatch):
    model, sizes, compute = model_of(name), [], Need.compute
    monkeypatch.setattr(model, "fast", fast)
    monkeypatch.setattr(asking, "_REPLY", Decoding(2))
    expected = results_of(model, 1)
    monkeypatch.setattr(Need, "compute", lambda need, cases: sizes.append(len(cases)) or compute(need, cases))
    found = results_of(model, None)
    assert sizes.count(len(UNEVEN)) == 6  # the prompts, the samples, and four kinds of pass for these methods
    for key, own in found.items():
        assert own["notes"] == expected[key]["notes"] and (own["score"] or own["arrays"] or key[1] == "verbalized")
        if own["score"] is not None:  # P(True)'s is nearly one
            assert 1 - own["score"] == pytest.approx(1 - expected[key]["score"], rel=1e-3)
        assert_close(own["arrays"], expected[key]["arrays"], atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("error:A batch of")
def test_a_prompt_that_is_too_long_to_ask_about_fails_alone(model, monkeypatch):
    monkeypatch.setattr(model, "window", 400)
    examples = [UNEVEN[0], Example("long", "Who?", response="z" * 200), UNEVEN[3]]
    found = results_of(model, None, ["p_true"], examples)
    assert [own["score"] is None for own in found.values()] == [False, True, False]


@pytest.mark.parametrize("kind", ["llm_check", "icr", "lap_eigvals", "rauq", "lookback_lens", "head_ablation"])
def test_without_attention_a_method_is_refused_by_name(model, kind, monkeypatch):
    monkeypatch.setattr(type(model), "layers_with", lambda self, site: [])
    [found] = results_of(model, 1, [kind], UNEVEN[:1]).values()
    assert found["notes"].startswith(kind) and "does not show" in found["notes"]
