"""What methods make of options, given samples and given reasoning, against Hugging Face's numbers."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Decoding, Example, MechuqError
from mechuq.engine.case import Case
from mechuq.engine.generation import draw_samples
from mechuq.engine.session import Session
from mechuq.methods.config import configure
from mechuq.model.chats import message
from mechuq.model.prompts import Prompter
from mechuq.runs.collect import answer_row
from tests import tiny
from tests.model import formats

CHOICE = Example("c", "Sky?", references=["blue"], task="choice", choices=["red", "blue", "green"], label_rule="choice")
ASKED = Example("e", "Who?")
BRIEF = Decoding(4)


def case_of(model, example, text=None, decoding=BRIEF, shots=()):
    return Case(Session(model, Prompter(text or model.text, shots=shots), decoding, 0, [], {}), example)


def request(name, **settings):
    return configure([name], {name: settings}, "default")[0]


@torch.no_grad()
def hugging_face(ids, count):
    """The log-probabilities of the last tokens, and the middle layer's state at the very last."""
    ids = torch.as_tensor(ids)
    output = tiny.hf_model()(ids[None], output_hidden_states=True)
    return output.logits[0, -count - 1 : -1].log_softmax(-1)[range(count), ids[-count:]], output.hidden_states[2][0, -1]


@pytest.mark.parametrize("response", [None, "B"])
@pytest.mark.parametrize("chat_template", [tiny.CHAT, formats.SPACE_IN_REPLY, formats.SPACE_IN_PROMPT])
def test_the_options_probabilities_are_hugging_faces(model, chat_template, response):
    """After a space, a letter is two tokens."""
    text = formats.byte_level(chat_template)
    case = case_of(model, replace(CHOICE, response=response), text)
    chat = case.session.prompter.messages(CHOICE)
    wholes = [text.tokenizer.apply_chat_template([*chat, message("assistant", x)], tokenize=False) for x in "ABC"]
    ids = [text.tokenizer.encode(whole.rpartition("<|end|>")[0]) for whole in wholes]
    expected = torch.stack([hugging_face(one, len(one) - 1)[0].double().sum() for one in ids]).softmax(0)
    assert answer_row(case)["choice_probs"] == pytest.approx(expected.tolist(), rel=1e-2)


@pytest.mark.parametrize("example", [ASKED, replace(CHOICE, task="reasoning"), replace(CHOICE, templated=True)])
def test_there_are_no_probabilities_where_no_letter_comes_next(model, example):
    assert answer_row(case_of(model, example))["choice_probs"] is None


def test_given_samples_are_read_and_none_is_drawn(model):
    case = case_of(model, replace(ASKED, response="Ann", samples=["Ann", "Bo and Cy", ""]))
    *written, empty = case.samples
    for sample, text in zip(written, ["Ann", "Bo and Cy"], strict=True):
        ids = model.tokenizer.encode(text)
        expected = hugging_face([*case.prompt.ids.tolist(), *ids], len(ids))
        assert_close((sample.log_probs, sample.state), expected, atol=1e-3, rtol=0)
    assert_close(empty.log_probs, hugging_face([*case.prompt.ids.tolist(), 1], 1)[0], atol=1e-3, rtol=0)
    expected = -sum(sample.log_probs.mean().item() for sample in written) / 2
    assert request("ln_entropy", samples=2).apply(case)["score"] == pytest.approx(expected)


def test_the_count_and_the_temperature_are_settings(model):
    case = case_of(model, ASKED)
    assert [sample.text for sample in case.sampled(12, 1e-4)] == [case.answer.text] * 12
    assert len({sample.text for sample in case.samples}) > 5
    cold = request("ln_entropy", samples=12, temperature=1e-4).apply(case)["score"]
    assert cold == pytest.approx(-case.clean.log_probs.mean().item(), abs=1e-3)
    for name in ("ln_entropy", "semantic_entropy", "semantic_entropy_discrete", "sar", "eigenscore", "p_true", "sep"):
        found = request(name, temperature=0)
        assert found.settings["samples"] == (5 if name == "sar" else 10)
        with pytest.raises(MechuqError, match="above 0"):
            found.method.prepare(case.session, **found.settings)


def test_a_sample_that_meets_the_stop_text_has_the_state_of_its_own_last_token(model):
    start = case_of(model, ASKED).prefill
    [[free]] = draw_samples(model, [start], Decoding(60, multiline=True), [0], count=1)
    words = (model.text.decode(free.ids[at : at + 3].tolist()) for at in range(2, 57))
    stop = next(text for text in words if text.isascii())
    [[cut]] = draw_samples(model, [start], Decoding(60, multiline=True, stop_at=stop), [0], count=1)
    assert cut.text == free.text.partition(stop)[0].strip()
    expected = hugging_face(torch.cat([start.ids, cut.ids]), len(cut.ids))
    assert_close((cut.log_probs, cut.state), expected, atol=1e-3, rtol=0)


def test_p_trues_worked_shots_are_judged_with_their_options(model):
    shots, found = [replace(CHOICE, id=letter, response=letter) for letter in "BA"], request("p_true", samples=2)
    worked = found.method.prepare(case_of(model, CHOICE, shots=shots).session, **found.settings)
    assert [(shot["answer"], shot["correct"]) for shot in worked] == [("blue", True), ("red", False)]
    assert worked[0]["question"] == "Sky?\nA. red\nB. blue\nC. green"


def test_one_answer_can_be_a_chats_last_turn_with_reasoning(model):
    reply, decoding = "<think>Hm</think>\n\nLima", Decoding(answer_after="</think>")
    chat = [message("user", "Capital?"), message("assistant", reply)]
    for found in (
        mechuq.trace(model, chat, decoding=decoding),
        mechuq.sample_layers(model, chat, layers=[2, 3], decoding=decoding),
    ):
        assert (found.answer, "".join(found.tokens)) == ("Lima", reply)
