"""Examples: their type, the limits on their size, rows that cannot be read, and seeded samples of them."""

import hashlib
import json
import string
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mechuq.data.cells import as_json
from mechuq.data.chats import text_of
from mechuq.errors import MechuqError

TASKS = ("short", "choice", "reasoning", "sentence")
MOST_OPTIONS = len(string.ascii_uppercase)
KEPT_CHARACTERS = 200
# Past these limits, tokenising or labelling one example could take minutes and gigabytes.
MOST_CHARACTERS = 2_000_000
MOST_REFERENCE_CHARACTERS = 20_000  # ROUGE-L's table grows with its length times the answer's
MOST_LEVELS = 100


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


@dataclass(frozen=True)
class BadRecord:
    """A line or record that could not be read: why, the text to know it by, and its id if it has one."""

    error: str
    text: str
    id: str = ""

    def as_example(self, dataset: str, label_rule: str) -> Example:
        """An example that holds the error, and is small enough to store."""
        return Example(
            id=_storable(self.id) or text_key(self.text),
            question=_storable(self.text) or "(empty)",
            dataset=dataset,
            label_rule=label_rule,
            error=_storable(self.error, 5 * KEPT_CHARACTERS),
        )


def report_errors(examples: Sequence[Example]) -> None:
    """Refuse data of which more than half is bad, and warn of fewer bad rows."""
    errors = [example.error for example in examples if example.error]
    if 2 * len(errors) > len(examples):
        count = f" In all, {len(errors)} of the {len(examples)} rows are bad." if len(errors) > 1 else ""
        raise MechuqError(errors[0] + count)
    if errors:
        message = f"{len(errors)} of the {len(examples)} rows cannot be read, and will be skipped. {errors[0]}"
        warnings.warn(message, stacklevel=4)


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Say where a fault is, and turn a reader's stumble on a malformed record into a message."""
    try:
        yield
    except MechuqError as error:
        raise MechuqError(f"{subject} {str(error).removesuffix('.')}.") from error
    except KeyError as error:
        raise MechuqError(f"{subject} lacks the field {error}.") from error
    except (AttributeError, IndexError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise MechuqError(f"{subject} is malformed ({error}).") from error


def _storable(text: str, most: int = KEPT_CHARACTERS) -> str:
    return text[:most].encode(errors="replace").decode().strip()


def require_usable(example: Example, subject: str) -> None:
    """Refuse an example that is too large, or whose text could not be stored."""
    turns = [text_of(turn) for turn in example.messages or []] or [example.question]
    calls = [turn["tool_calls"] for turn in example.messages or [] if turn.get("tool_calls")]
    texts = [*turns, example.context or "", example.response or "", *example.references, example.id, example.group]
    texts += [*(example.choices or []), *(example.samples or []), *example.wrong_references, example.solution or ""]
    texts += [as_json(item) for item in [*calls, *(example.tools or [])]]
    if (size := sum(map(len, map(str, texts)))) > MOST_CHARACTERS:
        raise MechuqError(f"{subject} has {size:,} characters, and the limit is {MOST_CHARACTERS:,}.")
    if (size := max(map(len, example.references), default=0)) > MOST_REFERENCE_CHARACTERS:
        raise MechuqError(
            f"{subject} has a reference answer of {size:,} characters, and the limit is {MOST_REFERENCE_CHARACTERS:,}."
        )
    try:
        "".join(map(str, texts)).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        raise MechuqError(f"{subject} has half of a character, as where an emoji was cut in two: {near!a}.") from error


def require_shallow(record: Mapping[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MOST_LEVELS):
        inside = (value for item in level for value in (item.values() if isinstance(item, Mapping) else item))
        if not (level := [value for value in inside if isinstance(value, dict | list)]):
            return
    raise MechuqError(f"is nested too deeply: the limit is {MOST_LEVELS} levels")


def seed_for(seed: int, *names: str) -> int:
    """A 63-bit hash of a seed and some names, the same in every process and on every machine."""
    digest = hashlib.sha256(json.dumps([int(seed), *names]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def sample_order(examples: Iterable[Example], seed: int) -> list[Example]:
    """A seeded shuffle by id, whatever the file's order. Its first N are a sample that only grows when N grows."""
    return sorted(examples, key=lambda example: seed_for(seed, example.id))


def choose_shots(examples: Iterable[Example], count: int, seed: int, first: bool = False) -> list[Example]:
    """Worked examples for a prompt, each from a different group: a seeded choice, or the `first` in the file."""
    if count < 0:
        raise MechuqError(f"The number of shots must be 0 or more, not {count}.")
    candidates = [example for example in examples if example.answerable and example.references and not example.error]
    if not first:
        candidates.sort(key=lambda example: seed_for(seed, "shot", example.id))
    by_group: dict[str, Example] = {}
    for example in candidates:
        by_group.setdefault(example.group, example)
    if len(by_group) < count:
        raise MechuqError(
            f"{count} shots need as many questions with a reference answer, each from a different group, "
            f"but the data has {len(by_group)}: ask for fewer shots."
        )
    return list(by_group.values())[:count]
