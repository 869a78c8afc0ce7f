"""Which chat template a checkpoint gets, since some chat models ship without theirs."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mechuq.errors import MechuqError

# The format of FastChat's "vicuna_v1.1", on which versions 1.1 to 1.5 were trained.
VICUNA = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}"
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions. {% endif %}"
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }} "
    "{% elif m.role == 'user' %}USER: {{ m.content }} "
    "{% elif m.role == 'assistant' %}ASSISTANT: {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_VICUNA_NAME = re.compile(r"vicuna-\d+b-v1\.[1-5]")
_CHAT_NAME = re.compile(r"(?:^|-)(chat|instruct|vicuna|alpaca|guanaco|wizardlm|zephyr)(?:-|$)|gemma.*-(it)(?:-|$)")
_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_turn|>")


def settle_template(tokenizer: Any, name: str, chat: bool = True, chat_template: str | Path | None = None) -> None:
    """Give a tokenizer the template that it should have, or refuse a chat model that has none.

    Args:
        tokenizer: It is changed in place.
        name: The checkpoint's name on the hub, or its folder.
        chat: False takes the template away, for plain-text prompts.
        chat_template: A Jinja template, or a file that holds one.
    """
    name = Path(name).name
    if chat_template is not None:
        if not chat:
            raise MechuqError("A chat template was given, and chats were turned off: choose one.")
        tokenizer.chat_template = _read(chat_template)
        _require_usable(tokenizer)
    elif not chat:
        tokenizer.chat_template = None
    elif not tokenizer.chat_template:
        if _VICUNA_NAME.match(name.lower()):
            tokenizer.chat_template = VICUNA
        elif sign := _sign_of_chat(tokenizer, name):
            raise MechuqError(
                f"{name} has no chat template, though {sign} shows a chat model: "
                "give its template with chat_template, or ask for plain-text prompts with chat=False."
            )


def _sign_of_chat(tokenizer: Any, name: str) -> str | None:
    """Base models often have the tokens of a chat too, but do not end their text with one."""
    if _CHAT_NAME.search(name.lower()):
        return "its name"
    return f"its end token {tokenizer.eos_token}" if tokenizer.eos_token in _ENDS_OF_TURN else None


def _read(template: str | Path) -> str:
    if isinstance(template, str) and "{{" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise MechuqError(f"Cannot read the chat template {str(template)!r:.80}: {error}.") from error


def _require_usable(tokenizer: Any) -> None:
    question = "Does this reach the prompt?"
    try:
        rendered = tokenizer.apply_chat_template([{"role": "user", "content": question}], tokenize=False)
    except TemplateError as error:
        raise MechuqError(f"The chat template does not work: {error}") from error
    if question not in rendered:
        raise MechuqError("The chat template leaves out the user's message.")
