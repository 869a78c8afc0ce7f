"""What a response should be supported by: an example's passages and tool results, as plain lines."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mechuq.data import Example
from mechuq.data.cells import is_list, unpacked
from mechuq.data.chats import LEAST_PASTED_WORDS, text_of
from mechuq.data.segmenting import Span, sentence_offsets

MOST_QUESTION_WORDS = 200
_LEAST_PASTED_CHARACTERS = 20
_SPELT = {True: "yes", False: "no", None: "unknown"}


@dataclass(frozen=True)
class Source:
    """A text to check a response against, and the question that was asked about it. Either may be empty."""

    text: str
    question: str = ""
    is_the_prompt: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, example: Example) -> "Source":
        """The context, the tools' results, and what else was said before the answer, but for the assistant's words.

        A prompt with neither a context nor a tool's result is its own source if it is long enough to hold a passage.
        """
        chat = example.messages or []
        said = [text for turn in chat for text in _said(turn) if text not in ("", example.question)]
        question, context = example.question, example.context or ""
        if context == question or len(context) > _LEAST_PASTED_CHARACTERS:  # it may also be pasted in the prompt
            question, *said = (text.replace(context, "").strip() for text in (question, *said))
        is_the_prompt = not (context or any(turn["role"] == "tool" for turn in chat))
        if is_the_prompt and len(" ".join([*said, question]).split()) < LEAST_PASTED_WORDS:
            return cls("", question)
        if len(question.split()) >= (LEAST_PASTED_WORDS if is_the_prompt else MOST_QUESTION_WORDS):
            said, question = [*said, question], ""
        return cls("\n\n".join(plain_lines(text) for text in [*said, context] if text), question, is_the_prompt)

    @cached_property
    def sentences(self) -> list[Span]:
        return sentence_offsets(self.text)

    def without(self, sentence: int) -> "Source":
        start, end = self.sentences[sentence]
        return Source(self.text[:start] + self.text[end:].lstrip(), self.question)


def _said(turn: Mapping[str, Any]) -> list[str]:
    """A call's arguments say what its result is about."""
    if turn["role"] == "assistant":
        calls = (call["function"] for call in turn.get("tool_calls") or [])
        return [json.dumps({call["name"]: call["arguments"]}, default=str) for call in calls if call.get("arguments")]
    text = text_of(turn).strip()
    return ["No result." if turn["role"] == "tool" and not text else text]


def plain_lines(text: str) -> str:
    """JSON as a line for each value, which a small model reads better, and which can stand alone as evidence."""
    value = unpacked(text, strict=False)
    if isinstance(value, Mapping) or is_list(value):
        return "\n".join(_lines(value, [])).encode(errors="replace").decode() or text  # JSON can hold half an emoji
    if "\n" not in text:
        return text
    return "\n".join(plain_lines(line) if line.startswith("{") else line for line in text.split("\n"))


def _lines(value: Any, path: Sequence[str]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _lines(item, [*path, re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})|_", " ", str(key))])
    elif is_list(value) and any(isinstance(item, Mapping) or is_list(item) for item in value):
        *above, name = path or ["item"]
        for number, item in enumerate(value, 1):
            yield from _lines(item, [*above, f"{name} {number}"])
    else:
        said = ", ".join(map(_spelt, value if is_list(value) else [value])) or "none"
        yield f"{', '.join(path)}: {said}" if path else said


def _spelt(value: Any) -> str:
    return _SPELT[value] if value is None or isinstance(value, bool) else str(value)
