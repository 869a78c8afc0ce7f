"""Prompts: an instruction, worked examples and a query, as a chat or as plain text."""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Int
from jinja2 import TemplateError
from torch import Tensor

from mechuq.data import Example
from mechuq.data.limits import require_usable
from mechuq.errors import MechuqError, require_choice
from mechuq.text.tokens import Text

Message = dict[str, str]
SPANS = ("query", "context", "question", "prompt")
_MARK = "\U000ffffd"


@dataclass(frozen=True)
class PromptStyle:
    """The words around a question.

    Attributes:
        instruction: The system message. The default depends on whether there is a context.
        query: A format with `{question}`, and `{context}` if wanted. It serves the shots too.
        shots_in_system: Put the shots in the system message, as the DUD paper does, and not in turns of their own.
            The default follows the run's preset.
        thinking: Let the model reason before it answers, where its chat template has a switch for that.
        max_prompt_tokens: Cut the end off the context of a prompt that is longer, and flag it as `shortened`.
    """

    instruction: str | None = None
    query: str | None = None
    shots_in_system: bool | None = None
    thinking: bool = False
    max_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        try:
            fields = [
                name for _, name, _, _ in string.Formatter().parse(self.query or "{question}") if name is not None
            ]
        except ValueError:
            fields = []
        if sorted(fields) not in (["question"], ["context", "question"]):
            raise MechuqError("A query format needs {question} once, may have {context} once, and no other braces.")
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < 1:
            raise MechuqError(f"max_prompt_tokens must be at least 1, not {self.max_prompt_tokens}.")

    def instruction_for(self, example: Example) -> str:
        if self.instruction is not None:
            return self.instruction
        task = "Answer each question from its context." if example.context else "Answer each question."
        return f"{task} Give only the answer, in as few words as you can."

    def query_for(self, example: Example) -> str:
        default = "Context: {context}\n" * bool(example.context) + "Question: {question}\nAnswer:"
        return (self.query or default).format(context=example.context or "", question=example.question)


@dataclass(frozen=True)
class Prompt:
    """Token ids, and the positions of the context and the question among them."""

    ids: Int[Tensor, " pos"]
    context: range = range(0)
    question: range = range(0)
    shortened: bool = False

    @property
    def query_start(self) -> int:
        """What comes before this position is the same for every example of a run."""
        return min((span.start for span in (self.context, self.question) if span), default=0)

    def mask(self, span: str) -> Bool[Tensor, " pos"]:
        require_choice("noise span", span, SPANS)
        mask = torch.full(self.ids.shape, span == "prompt")
        for name, positions in (("context", self.context), ("question", self.question)):
            mask[positions.start : positions.stop] |= span in (name, "query")
        if not mask.any():
            raise MechuqError(f"This prompt has no {span} to put noise on: choose another span.")
        return mask


class Prompter:
    """Builds prompts for one model. `today` is pinned, since some chat templates write the date."""

    def __init__(
        self, text: Text, style: PromptStyle | None = None, shots: Sequence[Example] = (), today: date | None = None
    ) -> None:
        self.text, self.style, self.shots, self.today = text, style or PromptStyle(), shots, today or date.today()

    def prompt(self, example: Example) -> Prompt:
        require_usable(example, "The question")
        fitted = self.fitted(example)
        return replace(self._whole(fitted), shortened=fitted is not example)

    def fitted(self, example: Example) -> Example:
        """The example with as much of its context as `max_prompt_tokens` leaves room for."""
        most = self.style.max_prompt_tokens
        while most and (excess := len((prompt := self._whole(example)).ids) - most) > 0:
            context, tokens = example.context or "", len(prompt.context)
            if excess >= tokens or not (kept := context[: len(context) * (tokens - excess) // tokens]):
                raise MechuqError(
                    f"The prompt for {example.question!r:.60} has {len(prompt.ids) - tokens} tokens besides a context, "
                    f"so it cannot be shortened to {most}: use fewer shots, or a larger max_prompt_tokens."
                )
            example = replace(example, context=kept)
        return example

    def _whole(self, example: Example) -> Prompt:
        def render(version: Example) -> str:
            return self.render(self.messages(version), example.messages is not None, self.style.thinking)

        rendered = render(example)
        ids, offsets = self._encode(rendered)

        def tokens_of(marked: Example) -> range:
            """Find a text by where a mark in its place ends up, whatever the template does around it."""
            before, mark, after = render(marked).partition(_MARK)
            start, stop = len(before), len(rendered) - len(after)
            inside = [i for i, (first, last) in enumerate(offsets) if mark and first < stop and last > start]
            return range(inside[0], inside[-1] + 1) if inside else range(0)

        has_context = example.context and example.messages is None
        context = tokens_of(replace(example, context=_MARK)) if has_context else range(0)
        return Prompt(torch.tensor(ids), context, tokens_of(_with_marked_question(example)))

    def chat_ids(self, messages: Sequence[Message], reply: str = "") -> Int[Tensor, " pos"]:
        """Any chat, followed by the first words of the model's reply."""
        gap = " " if reply and not self.text.has_chat else ""
        return torch.tensor(self._encode(self.render(messages) + gap + reply)[0])

    def messages(self, example: Example) -> list[Message]:
        if example.messages is not None:
            return example.messages
        style = self.style
        instruction, turns = style.instruction_for(example), []
        if style.shots_in_system and self.shots:
            worked = [f"{style.query_for(shot)} {shot.references[0]}" for shot in self.shots]
            instruction = "\n\n".join([instruction, *worked, "Here is your question."])
        else:
            for shot in self.shots:
                turns += [message("user", style.query_for(shot)), message("assistant", shot.references[0])]
        system = [message("system", instruction)] if instruction else []
        return [*system, *turns, message("user", style.query_for(example))]

    def render(self, messages: Sequence[Message], labelled: bool = False, thinking: bool = False) -> str:
        """The text of a chat. For a base model, `labelled` writes out who speaks."""
        messages = [{**turn, "content": self.text.escape(turn["content"])} for turn in messages]
        if not self.text.has_chat:
            return _plain_text(messages, labelled)
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._has_system_role:
            system, first, *rest = messages
            messages = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        try:
            return self._apply_template(messages, thinking)
        except TemplateError as error:
            raise MechuqError(f"The model's chat template refuses this chat: {error}") from error

    def _apply_template(self, messages: Sequence[Message], thinking: bool = False) -> str:
        return self.text.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=thinking,
            chat_template=self._template,
        )

    @cached_property
    def _template(self) -> str:
        """The chat template, with `today` written in place of the clock. A template cannot be passed a function."""
        clock = r"""strftime_now\((["'])(.*?)\1\)"""
        return re.sub(
            clock, lambda call: json.dumps(self.today.strftime(call[2])), self.text.tokenizer.get_chat_template()
        )

    @cached_property
    def _has_system_role(self) -> bool:
        try:
            return _MARK in self._apply_template([message("system", _MARK), message("user", "?")])
        except TemplateError:
            return False

    def _encode(self, rendered: str) -> tuple[list[int], list[tuple[int, int]]]:
        ids, offsets = self.text.encode(rendered)
        if self.text.adds_bos and not self.text.has_chat:  # a chat template writes its own
            return [self.text.tokenizer.bos_token_id, *ids], [(0, 0), *offsets]
        return ids, offsets


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def lone_example(question: str | Sequence[Message], context: str | None = None, answer: str | None = None) -> Example:
    """An example from a question, or from a chat given in its place."""
    if isinstance(question, str):
        if not question.strip():
            raise MechuqError("The question is empty.")
        return Example("", question.strip(), (context or "").strip() or None, response=answer)
    chat: list[Any] = list(question) if isinstance(question, Sequence) else []
    well_formed = all(
        isinstance(turn, dict) and "role" in turn and isinstance(turn.get("content"), str) for turn in chat
    )
    asked = [turn["content"] for turn in chat if turn["role"] == "user"] if well_formed else []
    if not asked:
        raise MechuqError(
            "A question is a text, or a list of messages with a role and a content, one of them a user's."
        )
    if context:
        raise MechuqError("A chat is used verbatim, so put the context in one of its messages.")
    return Example("", asked[-1], messages=chat, response=answer)


def _with_marked_question(example: Example) -> Example:
    if example.messages is None:
        return replace(example, question=_MARK)
    chat = list(example.messages)
    last = max((index for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat) - 1)
    chat[last] = {**chat[last], "content": _MARK}
    return replace(example, messages=chat)


def _plain_text(messages: Sequence[Message], labelled: bool) -> str:
    if labelled:
        return "".join(f"{turn['role'].capitalize()}: {turn['content']}\n\n" for turn in messages) + "Assistant:"
    joined = "".join((" " if turn["role"] == "assistant" else "\n\n") + turn["content"] for turn in messages)
    return joined.lstrip()
