"""One question outside any run: what the model reads, and that a run's prompts are another matter."""

import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Case, Decoding, Example, MechuqError, PromptStyle
from mechuq.engine.session import Session
from mechuq.model.prompts import Prompter
from tests import tiny

TEXT, SHORT = " What is the capital of", Decoding(4, multiline=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return mechuq.load(tiny.save(tmp_path_factory.mktemp("base"), template=None), "cpu")


@pytest.mark.parametrize("prepend_bos", [None, True, False])
def test_a_base_model_reads_a_text_as_the_lens_does(base, prepend_bos):
    ids = base.lens.to_tokens(TEXT + " the", prepend_bos=prepend_bos)
    case = Case.alone(base, TEXT, answer=" the", prepend_bos=prepend_bos)
    assert case.ids.tolist() == ids[0].tolist()
    assert_close(case.clean.log_probs, base.lens(ids)[0, -2].log_softmax(-1)[ids[0, -1:]].detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("call", ["explain", "sample_layers", "trace"])
@pytest.mark.filterwarnings("ignore:No two late layers")
def test_every_result_has_the_text_as_it_is(base, call):
    found = getattr(mechuq, call)(base, TEXT, answer="the")
    assert found.ids.tolist() == base.lens.to_tokens(TEXT + " the")[0].tolist() and TEXT in repr(found)


@pytest.mark.parametrize(
    ("text", "answer", "whole"),
    [("It is", "Rome", "It is Rome"), ("It is ", "Rome", "It is Rome"), ("Well", ", no", "Well, no"),
     ("Q:", "5", "Q: 5"), ("Rome (", "Italy", "Rome (Italy"), ("Ann", "'s", "Ann's"), ("首都是", "北京", "首都是北京")],
)  # fmt: skip
def test_a_given_answer_goes_on_from_the_text_as_in_writing(base, text, answer, whole):
    assert Case.alone(base, text, answer=answer).ids.tolist() == base.lens.to_tokens(whole)[0].tolist()


def test_a_base_model_goes_on_from_the_text(base):
    ids = base.lens.to_tokens(TEXT)
    written = tiny.hf_model().generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=4)
    assert mechuq.generate(base, TEXT, decoding=SHORT) == base.text.decode(written[0, ids.shape[1] :].tolist()).strip()


def test_a_passage_a_style_a_chat_model_or_a_run_makes_it_a_question(base, model):
    in_a_run = Case(Session(base, Prompter(base.text), SHORT, seed=0), Example("", TEXT.strip()))
    styled = Case.alone(base, TEXT, style=PromptStyle())
    assert styled.prompt_tokens == in_a_run.prompt_tokens
    for case in (styled, Case.alone(base, TEXT, "A passage."), Case.alone(model, TEXT)):
        assert f"Question:{TEXT}\nAnswer:" in "".join(case.prompt_tokens)


def test_a_chat_template_has_the_say_on_bos(model):
    with pytest.raises(MechuqError, match="prepend_bos cannot be given"):
        Case.alone(model, TEXT, prepend_bos=False)
