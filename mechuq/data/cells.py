"""From what a cell holds to a text, a list of answers, a truth value or a chat."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mechuq.errors import MechuqError

_TRUTH = dict.fromkeys(["true", "yes", "y", "1", "1.0", "correct", "right"], True) | dict.fromkeys(
    ["false", "no", "n", "0", "0.0", "incorrect", "wrong"], False
)
_OPENS_A_LIST = re.compile(r"""\[\s*(["'{].*)?\]|\{\s*["']text["'].*\}""", re.DOTALL)


def parse_json(source: str) -> Any:
    """JSON whose numbers stay as they were written, so that 1.10 is not 1.1."""
    return json.loads(source, parse_float=str, parse_int=str)


def text(value: Any) -> str:
    """A single value as text with no white space around it. A missing value is empty."""
    if isinstance(value, str):
        return value.strip()
    if is_list(value) or isinstance(value, Mapping | bytes):
        raise MechuqError(f"expected text but found {value!r:.60}")
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of whole numbers beside a gap
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def texts(values: Iterable[Any]) -> list[str]:
    """The distinct texts that are not empty, in order."""
    return list(dict.fromkeys(filter(None, map(text, values))))


def passage(value: Any) -> str:
    """A context, which may come as a list of passages."""
    return "\n".join(texts(value)) if is_list(value) else text(value)


def answers(value: Any) -> list[str]:
    """One answer, a list of them, SQuAD's `{"text": ...}`, or any of these written out in a cell."""
    return texts(_flattened(_unpacked(value)))


def truth(value: Any) -> bool | None:
    """True, false, or None for an empty cell."""
    word = text(value).casefold()
    if word and word not in _TRUTH:
        raise MechuqError(f"expected true or false (or 1 or 0) but found {value!r:.60}")
    return _TRUTH.get(word)


def chat(value: Any) -> list[dict[str, str]] | None:
    """Chat messages, with their content untouched."""
    turns = _unpacked(value)
    if not (len(turns) if is_list(turns) else text(turns)):
        return None
    if not is_list(turns) or not all(_is_message(turn) for turn in turns):
        raise MechuqError("expected a list of messages, each with a role and a text as its content")
    messages = [{"role": turn["role"].strip().lower(), "content": turn["content"]} for turn in turns]
    if messages[-1]["role"] != "user":
        raise MechuqError("the chat must end with the user's message (an answer to score belongs in 'response')")
    return messages


def is_list(value: Any) -> bool:
    """A list, a tuple, or the array that pandas makes of one."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _is_message(turn: Any) -> bool:
    return isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in ("role", "content"))


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, Mapping) and "text" in value:
        return _flattened(value["text"])
    return [leaf for item in value for leaf in _flattened(item)] if is_list(value) else [value]


def _unpacked(value: Any) -> Any:
    """The list that a cell spells out in JSON or Python. Any other value is returned as it is."""
    if not isinstance(value, str) or not _OPENS_A_LIST.fullmatch(value.strip()):
        return value
    with suppress(ValueError):
        return parse_json(value)
    # NumPy prints ['a' 'b'], which Python would read as ['ab'].
    with_commas = re.sub(r"""(?<=['"}])\s+(?=['"{])""", ", ", value.strip())
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(with_commas)
    raise MechuqError(f'{value!r:.60} looks like a list but is not written as one, such as ["a", "b"]')
