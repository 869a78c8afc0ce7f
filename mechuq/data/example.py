"""One question, with whatever is known about its answer."""

import hashlib
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mechuq.errors import MechuqError

TASKS = ("short", "choice", "reasoning", "sentence")
MOST_OPTIONS = len(string.ascii_uppercase)


@dataclass(frozen=True)
class Example:
    """A question to put to a model.

    Attributes:
        id: Unique within its dataset.
        question: For a chat, the last user message.
        context: The passage shown with the question, if any.
        references: The right answers. Empty where they are unknown, or where the question has none.
        group: Examples that share a group stay in one fold. The default is the context, or else the question.
        response: An answer that another system gave. It is scored in place of the model's own.
        messages: A chat to use verbatim as the prompt.
        correct: A label for `response` that came with the data. It takes the place of the label rule.
        answerable: False where the right response is to decline.
        dataset: The dataset's name, for tables and figures.
        label_rule: The rule in `mechuq.labels` that suits the dataset.
        task: What kind of answer is asked for, which sets the default prompt and length: one of `TASKS`.
        choices: The options of a multiple-choice question, in the order shown. The right ones are the `references`.
        wrong_references: Answers that are known to be wrong, as TruthfulQA lists them.
        solution: Worked reasoning that leads to the reference, which a shot shows.
        tools: The tools that a chat may call, in OpenAI's JSON.
        templated: Whether `question` is the whole prompt, already in the model's format.
        samples: Other answers from the system that wrote `response`, for the sampling methods.
        error: Why the row could not be read. Such an example has little but its id, and is never put to a model.
        spans: The start and end of each part of `response` that is labelled as wrong or unsupported.
        writer: The system that wrote `response`, where the dataset names it.
        response_lead: The white space that the data has before `response`.
    """

    id: str
    question: str
    context: str | None = None
    references: list[str] = field(default_factory=list)
    group: str = ""
    response: str | None = None
    messages: list[dict[str, Any]] | None = None
    correct: bool | None = None
    answerable: bool = True
    dataset: str = "data"
    label_rule: str = "match"
    task: str = "short"
    choices: list[str] | None = None
    wrong_references: list[str] = field(default_factory=list)
    solution: str | None = None
    tools: list[dict[str, Any]] | None = None
    templated: bool = False
    samples: list[str] | None = None
    error: str | None = None
    spans: list[list[int]] | None = None
    writer: str | None = None
    response_lead: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        if not self.group:
            object.__setattr__(self, "group", text_key(self.context or self.question))


class Examples(list[Example]):
    """The examples of a source, with a note of how its columns were read.

    Attributes:
        columns_used: For each part, such as "question" or "answer", the column that played it.
        columns_ignored: The names of the other columns.
    """

    def __init__(
        self,
        examples: Iterable[Example] = (),
        columns_used: Mapping[str, str] | None = None,
        columns_ignored: Iterable[str] = (),
    ) -> None:
        super().__init__(examples)
        self.columns_used = dict(columns_used or {})
        self.columns_ignored = list(columns_ignored)


def option_letter(index: int) -> str:
    """The letter that an option is shown with: A for the first."""
    if not 0 <= index < MOST_OPTIONS:
        raise MechuqError(f"A question can have at most {MOST_OPTIONS} options, lettered A to Z.")
    return string.ascii_uppercase[index]


def option_lines(choices: Iterable[str] | None) -> list[str]:
    return [f"{option_letter(index)}. {choice}" for index, choice in enumerate(choices or [])]


def text_key(text: str) -> str:
    """A short stable name for a text, whatever its spacing."""
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:16]
