"""How large an example may be. Past these limits, tokenising or labelling one could take minutes and gigabytes."""

import json
from collections.abc import Mapping
from typing import Any

from mechuq.data.chats import text_of
from mechuq.data.example import Example
from mechuq.errors import MechuqError

MOST_CHARACTERS = 2_000_000
MOST_REFERENCE_CHARACTERS = 20_000  # ROUGE-L's table grows with its length times the answer's
MOST_LEVELS = 100


def require_usable(example: Example, subject: str) -> None:
    """Refuse an example that is too large, or whose text could not be stored."""
    turns = [text_of(turn) for turn in example.messages or []] or [example.question]
    calls = [turn["tool_calls"] for turn in example.messages or [] if turn.get("tool_calls")]
    texts = [*turns, example.context or "", example.response or "", *example.references, example.id, example.group]
    texts += [*(example.choices or []), *(example.samples or []), *example.wrong_references, example.solution or ""]
    texts += [json.dumps(item, ensure_ascii=False, default=str) for item in [*calls, *(example.tools or [])]]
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
