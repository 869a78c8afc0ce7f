"""A given response, and the first words of a reply, get the tokens of the whole chat."""

from dataclasses import replace

import pytest

from mechuq import Decoding, Example, MechuqError, PromptStyle
from mechuq.data import lone_example
from mechuq.model.chat_template import settle_template
from mechuq.model.chats import message
from mechuq.model.prompts import Prompter
from tests import tiny
from tests.model import formats

ASKED = [message("user", "Capital?")]
THOUGHT = "<think>\nPeru, so\n</think>\n\nLima"
AFTER_THINKING = Decoding(answer_after="</think>")
TEMPLATES = ["BRACKETS", "SPACE_IN_REPLY", "SPACE_IN_PROMPT", "CHANNEL", "SWITCHED_THINKING", "ALWAYS_THINKING"]


def whole_chat(text, chat):
    """Its ids, up to the token that ends the last turn."""
    ids = text.tokenizer.apply_chat_template(chat)["input_ids"]
    return ids[: len(ids) - ids[::-1].index(1) - 1]


@pytest.mark.parametrize("make", [formats.sentence_piece, formats.byte_level])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_response_has_the_tokens_of_the_whole_chat(make, name):
    text = make(getattr(formats, name))
    prompter, expected = Prompter(text), whole_chat(text, [*ASKED, message("assistant", "Lima")])
    prompt, answer = prompter.answered(lone_example(ASKED), "Lima")
    assert [*prompt.ids, *answer.ids] == expected
    assert answer.text == text.decode(answer.ids.tolist()).strip() == "Lima"
    assert prompter.chat_ids(ASKED, "Lima").tolist() == expected


def test_sentence_piece_puts_no_space_before_a_response_on_a_new_line():
    text = formats.sentence_piece()
    answer = Prompter(text).answer(lone_example(ASKED, answer="Lima"))
    assert text.tokenizer.tokenize("Lima") == ["▁Lima"]
    assert "".join(text.tokenizer.convert_ids_to_tokens(answer.ids.tolist())) == "Lima"


@pytest.mark.parametrize("make", [formats.sentence_piece, formats.byte_level])
def test_a_base_model_reads_a_response_after_a_space(make):
    text = make(None)
    prompt, answer = Prompter(text, PromptStyle("")).answered(Example("", "Capital?"), "Lima")
    assert [*prompt.ids, *answer.ids] == text.tokenizer.encode("Question: Capital?\nAnswer: Lima")
    assert answer.ids.tolist() == text.encode_answer("Lima")


@pytest.mark.parametrize("name", ["BRACKETS", "SWITCHED_THINKING", "ALWAYS_THINKING"])
def test_given_reasoning_is_scored_once_and_only_what_follows_is_judged(name):
    text = formats.byte_level(getattr(formats, name))
    prompt, answer = Prompter(text).answered(lone_example(ASKED), THOUGHT, AFTER_THINKING)
    assert answer.text == "Lima" and "Peru, so" in text.decode(answer.ids.tolist())
    assert [*prompt.ids, *answer.ids] == whole_chat(text, [*ASKED, message("assistant", THOUGHT)])


@pytest.mark.parametrize(("response", "judged"), [("Lima", "Lima"), ("<think>Hm</think> ", ""), (" ", "")])
def test_a_response_without_reasoning_is_judged_whole_and_an_empty_one_has_no_tokens(response, judged):
    text = formats.byte_level()
    answer = Prompter(text).answer(lone_example(ASKED, answer=response), AFTER_THINKING)
    assert answer.text == text.decode(answer.ids.tolist()) == judged


@pytest.mark.parametrize(
    ("name", "thinking", "end"),
    [
        ("CHANNEL", False, "assistant<channel>final<message>"),
        ("CHANNEL", True, "<|start|>assistant"),
        ("SWITCHED_THINKING", False, "assistant\n<think>\n\n</think>\n\n"),
        ("SWITCHED_THINKING", True, "assistant\n"),
        ("NEVER_THINKING", False, "assistant\n"),
        ("ALWAYS_THINKING", False, "assistant\n<think>\n"),
        ("SPACE_IN_REPLY", False, "[assistant]"),
    ],
)
def test_the_model_answers_from_where_its_format_puts_an_answer(name, thinking, end):
    text = formats.byte_level(getattr(formats, name))
    prompt = Prompter(text, PromptStyle(thinking=thinking)).prompt(lone_example(ASKED))
    assert text.decode(prompt.ids.tolist()).endswith(end)


def test_the_first_line_of_reasoning_is_not_taken_for_an_answer():
    prompter, example = Prompter(formats.byte_level(formats.ALWAYS_THINKING)), Example("", "Capital?")
    prompter.require_answerable(example, AFTER_THINKING)
    with pytest.raises(MechuqError, match="--answer-after"):
        prompter.require_answerable(example, Decoding())


@pytest.mark.parametrize("start", ["", "<s>", "<s><s>"])
def test_a_templated_prompt_is_verbatim_with_one_bos(start):
    text, written = formats.sentence_piece(), "<|start|>Capital?<|end|>[assistant]\n"
    example = Example("", start + written, templated=True)
    prompt, answer = Prompter(text, shots=[Example("s", "Sky?", references=["blue"])]).answered(example, "Lima")
    assert [*prompt.ids, *answer.ids] == text.tokenizer.encode(written + "Lima")
    assert prompt.ids[:2].tolist() == [0, 2] and prompt.mask("query").tolist() == (prompt.ids != 0).tolist()


@pytest.mark.parametrize(
    ("written", "response", "whole"),
    [("A:", "answer", "A: answer"), ("A: ", "answer", "A: answer"), ("A:", "\nanswer", "A:\nanswer")],
)
def test_a_response_joins_a_templated_prompt_as_one_text(written, response, whole):
    text = formats.byte_level()
    prompt, answer = Prompter(text).answered(Example("", written, templated=True), response)
    assert [*prompt.ids, *answer.ids] == text.tokenizer.encode(whole)


def test_a_templated_prompt_must_hold_its_context():
    text, example = formats.byte_level(), Example("", "Read:\nIt is Lima.\nCapital?", "It is Lima.", templated=True)
    prompt = Prompter(text).prompt(example)
    assert text.decode(prompt.ids[prompt.mask("context")].tolist()) == "It is Lima."
    with pytest.raises(MechuqError, match="does not hold its context"):
        Prompter(text).prompt(replace(example, context="It is Quito."))


@pytest.mark.parametrize("chat_template", [tiny.CHAT, formats.SPACE_IN_REPLY, formats.CHANNEL])
def test_a_chat_goes_on_from_a_templated_prompt_as_from_its_messages(chat_template):
    text = formats.byte_level(chat_template)
    written = text.tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    turns = [message("assistant", "Lima"), message("user", "Sure?")]
    for example in (Example("", written, templated=True), lone_example(ASKED)):
        ids = Prompter(text).chat_ids(turns, "Yes", after=example)
        assert ids.tolist() == whole_chat(text, [*ASKED, *turns, message("assistant", "Yes")])


@pytest.mark.parametrize("name", ["org/Llama-2-7b-chat-hf", "org/falcon-7b-instruct", "org/gemma-2b-it"])
def test_a_chat_model_without_a_template_is_refused_unless_it_is_given_one(name, tmp_path):
    tokenizer, file = tiny.tokenizer(None), tmp_path / "chat.jinja"
    with pytest.raises(MechuqError, match="no chat template, though its name"):
        settle_template(tokenizer, name)
    file.write_text(tiny.CHAT)
    for given in (file, str(file), tiny.CHAT):
        settle_template(tokenizer, name, chat_template=given)
        assert tokenizer.chat_template == tiny.CHAT
        settle_template(tokenizer, name, chat=False)
        assert tokenizer.chat_template is None


def test_only_a_chat_models_end_token_gives_it_away():
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    settle_template(tokenizer, "chat/base-7b")
    tokenizer.eos_token = "<|im_end|>"
    with pytest.raises(MechuqError, match="its end token"):
        settle_template(tokenizer, "chat/base-7b")


@pytest.mark.parametrize(
    ("given", "cause"), [("absent.jinja", "Cannot read"), ("{{ 1", "does not work"), ("{{ 1 }}", "leaves out")]
)
def test_a_bad_template_is_named(given, cause):
    with pytest.raises(MechuqError, match=cause):
        settle_template(tiny.tokenizer(None), "model", chat_template=given)


def test_vicuna_gets_the_format_that_it_was_trained_on():
    text = formats.byte_level(None)
    settle_template(text.tokenizer, "lmsys/vicuna-7b-v1.5")
    chat = [message("system", "Be brief."), *ASKED, message("assistant", "Lima"), message("user", "Sure?")]
    assert text.decode(Prompter(text).chat_ids(chat, "Yes").tolist()) == (
        "<s>Be brief. USER: Capital? ASSISTANT: Lima<|end|>USER: Sure? ASSISTANT: Yes"
    )
