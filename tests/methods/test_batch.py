"""Work that is done for many cases at once."""

import torch
from torch.testing import assert_close

from mechuq import Decoding, Example, Noise, engine
from mechuq.dud.tracer import Subject, trace_batch
from mechuq.engine.session import Session
from mechuq.methods.batch import Need, cases_of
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
