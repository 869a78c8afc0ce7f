"""What a response should be supported by: an example's passages and tool results, as plain lines."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mechuq.data import Example
from mechuq.data.chats import text_of
from mechuq.data.written import is_list, unpacked
from mechuq.text.sentences import Span, sentence_offsets

LEAST_PASTED_WORDS, MOST_QUESTION_WORDS = 40, 200
_SPELT = {True: "yes", False: "no", None: "unknown"}


@dataclass(frozen=True)
class Source:
    """A text to check a response against, and the question that was asked about it. Either may be empty."""

    text: str
    question: str = ""

    @classmethod
    def of(cls, example: Example) -> "Source":
        """The context, and all that was said before the question, but for the assistant's own words.

        A prompt with neither a context nor a tool's result is its own source if it is long enough to hold a passage.
        """
        turns = [turn for turn in example.messages or [] if turn["role"] != "assistant"]
        said = [text for turn in turns if (text := text_of(turn).strip()) not in ("", example.question)]
        question, context = example.question, example.context or ""
        if context:  # it may also have been pasted into the prompt
            question, *said = (text.replace(context, "").strip() for text in (question, *said))
        if not (context or any(turn["role"] == "tool" for turn in turns)):
            if len(" ".join([*said, question]).split()) < LEAST_PASTED_WORDS:
                return cls("", question)
            if len(question.split()) >= LEAST_PASTED_WORDS:
                said, question = [*said, question], ""
        if len(question.split()) > MOST_QUESTION_WORDS:
            said, question = [*said, question], ""
        return cls("\n\n".join(plain_lines(text) for text in [*said, context] if text), question)

    @cached_property
    def sentences(self) -> list[Span]:
        return sentence_offsets(self.text)

    def without(self, sentence: int) -> "Source":
        start, end = self.sentences[sentence]
        return Source(self.text[:start] + self.text[end:].lstrip(), self.question)


def plain_lines(text: str) -> str:
    """JSON as a line for each value, which a small model reads better, and which can stand alone as evidence."""
    value = unpacked(text, strict=False)
    return "\n".join(_lines(value, [])) or text if isinstance(value, Mapping) or is_list(value) else text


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
