"""From rows whose columns have their standard names to examples with unique ids."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from mechuq.data import cells
from mechuq.data.example import Example, text_key
from mechuq.errors import MechuqError

T = TypeVar("T")


def to_example(row: Mapping[str, Any], dataset: str, label_rule: str) -> Example:
    """The example in a row. Its id is empty if the row gives none."""

    def cell(role: str, read: Callable[[Any], T]) -> T:
        try:
            return read(row.get(role))
        except MechuqError as error:
            raise MechuqError(f"has a bad {role!r} value: {error}") from error

    messages = cell("messages", cells.chat)
    question = messages[-1]["content"].strip() if messages else cell("question", cells.text)
    if not question:
        raise MechuqError("has no question")
    correct = cell("correct", cells.truth)
    if correct is not None and "response" not in row:
        raise MechuqError("has a 'correct' label but no 'response' for it to describe ('answer' is the reference)")
    answerable = cell("answerable", cells.truth) is not False
    return Example(
        id=cell("id", cells.text),
        question=question,
        context=cell("context", cells.passage) or None,
        references=cell("answer", cells.answers) if answerable else [],
        group=cell("group", cells.text),
        response=cell("response", cells.text) if "response" in row else None,
        messages=messages,
        correct=correct,
        answerable=answerable,
        dataset=dataset,
        label_rule=label_rule,
    )


def with_unique_ids(examples: Sequence[Example]) -> list[Example]:
    """Give each example without an id one made from its content, so that ids survive a reordering of the file."""
    seen: Counter[str] = Counter()
    identified = []
    for example in examples:
        key = example.id or _content_key(example)
        seen[key] += 1
        if example.id and seen[key] > 1:
            raise MechuqError(f"The id {key!r} is used more than once: make the ids unique, or remove their column.")
        identified.append(replace(example, id=key if seen[key] == 1 else f"{key}-{seen[key]}"))
    return identified


def _content_key(example: Example) -> str:
    content = [example.question, example.context, sorted(example.references), example.response, example.messages]
    return text_key(json.dumps([*content, example.correct, example.group]))
