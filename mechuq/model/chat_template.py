"""Chat templates: which one a checkpoint gets, a chat as text in it, and where a reply begins there.

A given response is tokenised as part of the whole chat, so its first word has the tokens that the model would generate.
Some templates start a reply one way when they prompt for it, and another way when it is finished:

- Text that only a finished reply has, such as gpt-oss's `final` channel, joins the prompt, unless `thinking` is on.
- A switch for thinking, as Qwen3's, is off unless `thinking` is on or a given response has reasoning of its own.
- Where only one of the two has an empty thinking block, as for Gemma 4, the generation prompt is used.
- Where a reply always opens `<think>`, as for DeepSeek-R1, generating one line is refused without `answer_after`. A
  given response without reasoning is read without the `<think>`.
- Vicuna 1.1 to 1.5 ship no template, and get Vicuna's own format.
"""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mechuq.data.chats import text_of
from mechuq.errors import MechuqError
from mechuq.model.chats import MARK, Message, Tools, Version, is_shown, message, uses_tools, versions
from mechuq.model.tokens import Text

THINK, THINK_END = "<think>", "</think>"
_QUESTION = "\U000ffffc"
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


class Opening(NamedTuple):
    """How a reply opens in a generation prompt and in a finished chat: what they share, and what only one has."""

    shared: str = ""
    prompted: str = ""
    finished: str = ""


class Template:
    """A tokenizer's chat template, or plain text where it has none. Users' text is escaped on its way in."""

    def __init__(self, text: Text, today: date) -> None:
        self.text, self.today = text, today

    def render(
        self, chat: Sequence[Message], tools: Tools = None, labelled: bool = False, thinking: bool = False
    ) -> str:
        """The chat with its generation prompt. For a base model, `labelled` writes out who speaks."""
        chat = [{**turn, "content": text_of(turn)} for turn in chat]
        if uses_tools(chat, tools):
            chat, tools, _ = self._version_shown(chat, tools)
        chat, tools = self._escaped(chat), self._escaped(tools)
        if not self.text.has_chat:
            return _plain_text(chat, labelled)
        try:
            return self._apply(self._with_system_placed(chat), tools, thinking)
        except (TemplateError, TypeError) as error:
            raise MechuqError(f"The model's chat template refuses this chat: {error}") from error

    def with_reply(self, rendered: str, reply: str = "", thinking: bool = False) -> tuple[str, str]:
        """The prompt and the reply, as the template writes them together. Without a reply, the prompt to answer.

        A finished chat may open its reply with more than the generation prompt does, as with gpt-oss's channel, or
        with less, as without DeepSeek-R1's "<think>". White space alone goes with the reply.
        """
        _, prompted, finished = self._openings[thinking]
        if opens_reasoning(rendered) and THINK_END in reply:
            return rendered, reply.removeprefix(THINK).lstrip()
        if not reply and (
            thinking or prompted or opens_reasoning(rendered)
        ):  # the model goes on from its generation prompt
            return rendered, ""
        closes_reasoning = prompted.strip() and not opens_reasoning(rendered)
        # An empty thought that only finished chats have is not one that the model writes, as with Qwen3-Instruct.
        if closes_reasoning or (THINK in finished and not thinking) or not rendered.endswith(prompted):
            return rendered, reply
        if THINK_END in reply and THINK in finished:  # its own reasoning takes the place of an empty one
            return rendered, finished.partition(THINK)[0] + reply
        opening = finished.rstrip(" ") if finished.strip() else ""
        gap = finished.removeprefix(opening) if reply else ""
        return rendered.removesuffix(prompted) + opening, gap + reply

    def verbatim_with_reply(self, prompt: str, reply: str) -> tuple[str, str]:
        """As `with_reply`, for a prompt that cannot change. A reply that begins with white space keeps it."""
        if not reply.strip():
            return prompt, ""
        shared, _, finished = self._openings[False]
        if reply[0].isspace():
            gap = ""
        elif shared and prompt.endswith(shared):
            gap = finished
        else:
            gap = "" if prompt[-1:].isspace() or prompt.endswith(">") else " "
        return prompt, gap + reply.rstrip()

    def continuation(self, turns: Sequence[Message]) -> str:
        """What follows a generation prompt, in a chat that goes on with these turns. The first is the assistant's."""
        first, *others = turns
        rendered = self.render([message("user", "?"), message("assistant", MARK), *others])
        return self._openings[False].finished + self.text.escape(text_of(first)) + rendered.partition(MARK)[2]

    @cached_property
    def _openings(self) -> dict[bool, Opening]:
        """With and without thinking."""
        return {thinking: self._opening(thinking) for thinking in (False, True)}

    def _opening(self, thinking: bool) -> Opening:
        if not self.text.has_chat:
            return Opening(finished=" ")
        asked = [message("user", _QUESTION)]
        try:
            prompted = self._apply(asked, None, thinking).partition(_QUESTION)[2]
            whole = self._apply([*asked, message("assistant", MARK)], None, thinking, prompting=False)
        except TemplateError:
            return Opening()
        finished, has_reply, _ = whole.partition(_QUESTION)[2].partition(MARK)
        if not has_reply:
            return Opening()
        shared = commonprefix([prompted, finished])  # noqa: RUF071 (these are texts, not paths)
        return Opening(shared, prompted.removeprefix(shared), finished.removeprefix(shared))

    def _version_shown(self, chat: Sequence[Message], tools: Tools) -> Version:
        """The version closest to the chat itself of which the template leaves nothing out."""
        *closer, plainest = versions(chat, tools)
        if not self.text.has_chat:
            return closer[-1]

        def render(chat: list[Message], tools: Tools) -> str:
            return self._apply(self._with_system_placed(chat), tools)

        version = next((version for version in closer if is_shown(version, render)), plainest)
        if version.as_text:
            warnings.warn(
                f"The model's chat template has no place for {version.as_text}, so they are written as plain text.",
                stacklevel=1,
            )
        return version

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item) for item in value]
        return self.text.escape(value) if isinstance(value, str) else value

    def _with_system_placed(self, chat: Sequence[Message]) -> list[Message]:
        if len(chat) < 2 or chat[0]["role"] != "system" or self._has_system_role:
            return list(chat)
        system, first, *rest = chat
        return [{**first, "content": f"{text_of(system)}\n\n{text_of(first)}"}, *rest]

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return MARK in self._apply([message("system", MARK), message("user", "?")])
        except TemplateError:
            return False

    def _apply(self, chat: list[Message], tools: Tools = None, thinking: bool = False, prompting: bool = True) -> str:
        tokenizer = self.text.tokenizer
        return tokenizer.apply_chat_template(
            chat,
            tools=tools,
            tokenize=False,
            add_generation_prompt=prompting,
            enable_thinking=thinking,
            chat_template=self._dated(tokenizer.get_chat_template(tools=tools)),
        )

    def _dated(self, template: str) -> str:
        """With `today` written in place of the clock. A template cannot be passed a function."""
        clock = r"""strftime_now\((["'])(.*?)\1\)"""
        return re.sub(clock, lambda call: json.dumps(self.today.strftime(call[2])), template)


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _plain_text(chat: Sequence[Message], labelled: bool) -> str:
    if labelled:
        return "".join(f"{turn['role'].capitalize()}: {text_of(turn)}\n\n" for turn in chat) + "Assistant:"
    return "".join((" " if turn["role"] == "assistant" else "\n\n") + text_of(turn) for turn in chat).lstrip()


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
