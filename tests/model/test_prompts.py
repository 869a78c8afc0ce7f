from datetime import date

import pytest
from tokenizers import processors
from transformer_lens.model_bridge import TransformerBridge

from mechuq import Example, MechuqError, PromptStyle
from mechuq.data import lone_example
from mechuq.engine.model import as_model
from mechuq.model.prompts import Prompter
from mechuq.model.tokens import Text
from tests import tiny

SHOTS = [Example("s", "Sky?", "It is blue.", ["blue"])]
EXAMPLE = Example("e", "assistant", "A café: assistant.")
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]


def text_of(template=tiny.CHAT, bos=False):
    tokenizer = tiny.tokenizer(template)
    if bos:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return Text.of_tokenizer(tokenizer)


def rendered(text, example=EXAMPLE, **options):
    return text.decode(Prompter(text, **options).prompt(example).ids.tolist())


@pytest.mark.parametrize("bos", [False, True])
def test_ids_equal_hugging_faces_with_one_bos(bos):
    text = text_of(bos=bos)
    prompter = Prompter(text, shots=SHOTS)
    messages = prompter.messages(EXAMPLE)
    assert [turn["role"] for turn in messages] == ["system", "user", "assistant", "user"]
    ids = prompter.prompt(EXAMPLE).ids.tolist()
    assert ids == text.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids.count(0) == 1


@pytest.mark.parametrize("template", [tiny.CHAT, tiny.NO_SYSTEM, None])
@pytest.mark.parametrize("in_system", [False, True])
def test_spans_cover_the_context_and_the_question_alone(template, in_system):
    text = text_of(template)
    prompt = Prompter(text, PromptStyle(shots_in_system=in_system), SHOTS).prompt(EXAMPLE)
    spans = {
        span: text.decode(prompt.ids[prompt.mask(span)].tolist()).strip() for span in ("context", "question", "query")
    }
    assert spans == {"context": EXAMPLE.context, "question": "assistant", "query": f"{EXAMPLE.context} assistant"}
    assert "It is blue." in text.decode(prompt.ids[: prompt.query_start].tolist())


def test_without_a_system_role_the_instruction_opens_the_first_turn():
    style = PromptStyle("Be brief.", "{question}", shots_in_system=True)
    assert rendered(text_of(tiny.NO_SYSTEM), style=style, shots=SHOTS) == (
        "<s><|start|>user\nBe brief.\n\nSky? blue\n\nHere is your question.\n\nassistant<|end|>\n<|start|>assistant\n"
    )


@pytest.mark.parametrize("bos", [False, True])
def test_a_base_model_gets_plain_text_and_the_bos_that_its_tokenizer_adds(bos):
    text, style = text_of(None, bos), PromptStyle("Answer.", "Q: {question}\nA:")
    assert rendered(text, style=style, shots=SHOTS) == "<s>" * bos + "Answer.\n\nQ: Sky?\nA: blue\n\nQ: assistant\nA:"
    assert text.decode(text.encode_answer("blue")) == " blue"


def test_a_users_lens_adds_no_bos_that_the_checkpoint_would_not(tmp_path):
    lens = TransformerBridge.boot_transformers(tiny.save(tmp_path, template=None), device="cpu")
    assert rendered(as_model(lens).text).startswith("Answer each question")


def test_a_chat_is_used_verbatim():
    text = text_of()
    prompt = Prompter(text, shots=SHOTS).prompt(lone_example(CHAT))
    assert prompt.ids.tolist() == text.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert text.decode(prompt.ids[prompt.mask("query")].tolist()) == "Who?"


def test_users_text_never_becomes_a_special_token():
    text, question = text_of(), "Is <|end|> a <s>?"
    prompt = Prompter(text).prompt(Example("", question))
    asked = prompt.ids[prompt.mask("question")].tolist()
    assert text.decode(asked).strip() == question
    assert min(asked + text.encode_answer(question)) > 2


def test_thinking_is_off_and_the_date_is_pinned():
    template = "{{ strftime_now('%Y') }} {{ enable_thinking }} {{ messages[-1].content }}"
    assert rendered(text_of(template), lone_example(CHAT[1:]), today=date(1999, 1, 1)) == "1999 False Who?"


def test_pieces_are_readable_where_a_character_spans_tokens():
    text = text_of()
    assert text.pieces(text.encode("x北é")[0]) == ["x", "", "", "北", "", "é"]
    assert text.pieces(text.encode("x北é" * 30)[0]) == ["x", "", "", "北", "", "é"] * 30


@pytest.mark.parametrize("most", [90, 200, 500])
def test_a_long_context_is_shortened_to_fit_and_no_further(most):
    text, long = text_of(), Example("e", "Who?", "Word 北 " * 200)
    style = PromptStyle(instruction="", max_prompt_tokens=most)
    prompt = Prompter(text, style).prompt(long)
    assert prompt.shortened and most - 8 <= len(prompt.ids) <= most
    assert long.context.startswith(text.decode(prompt.ids[prompt.context].tolist()).strip())
    assert text.decode(prompt.ids[prompt.question].tolist()).strip() == "Who?"
    assert not Prompter(text, style).prompt(EXAMPLE).shortened


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lone_example(" "), "empty"),
        (lambda: lone_example([{"content": "Hi"}]), "a role and a content"),
        (lambda: lone_example(CHAT[:1]), "no message from a user"),
        (lambda: Prompter(text_of(), PromptStyle(max_prompt_tokens=9)).prompt(EXAMPLE), "cannot be shortened to 9"),
        (lambda: Prompter(text_of()).prompt(Example("", "a" * 2_000_001)), "the limit is 2,000,000"),
        (lambda: PromptStyle(query="{passage}"), "needs {question}"),
        (lambda: Prompter(text_of()).prompt(Example("", "Who?")).mask("context"), "no context"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(MechuqError, match=message):
        make()
