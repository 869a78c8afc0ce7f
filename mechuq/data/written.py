"""Values that are written out as text: JSON, and the lists that Python, NumPy and pandas print in a cell."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mechuq.errors import MechuqError

_OPENS_A_LIST = re.compile(r"""\[\s*((["'{]|np\.str_\().*)?\]|\{\s*["']text["'].*\}""", re.DOTALL)
_MAY_BE_A_LIST = re.compile(r"""\[(\s*(-?\d|\[|None|nan|null|np\.)).*\]|\(["'][^,]*,.*\)|\{\s*["'].*\}""", re.DOTALL)
_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d*)?"
_NUMBERS = re.compile(rf"\[\s*{_NUMBER}(?:(?:,\s*|\s+){_NUMBER})*\s*\]")
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")""", re.DOTALL)


class Numeral(str):
    """A JSON number as it was written, so that 1.10 is not 1.1."""

    __slots__ = ()


def parse_json(source: str) -> Any:
    """JSON whose numbers stay as they were written."""
    return json.loads(source, parse_float=Numeral, parse_int=Numeral)


def plain(value: Any) -> Any:
    """Nested data as `json.loads` would give it: numbers as numbers, and arrays as lists."""
    if isinstance(value, Numeral):
        return json.loads(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if is_list(value):
        return [plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def is_list(value: Any) -> bool:
    """A list, a tuple, or the array that pandas makes of one."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def unpacked(value: Any, strict: bool = True) -> Any:
    """The list or mapping that a cell spells out. Any other value is returned as it is.

    If `strict`, a text that opens as a list of texts does, but is none, is refused.
    """
    if not isinstance(value, str):
        return value
    cell = value.strip()
    if _NUMBERS.fullmatch(cell):
        return [Numeral(number.removesuffix(".")) for number in re.findall(_NUMBER, cell)]
    is_meant = _OPENS_A_LIST.fullmatch(cell)
    if not is_meant and not (_MAY_BE_A_LIST.fullmatch(cell) and _QUOTED.search(cell)):
        return value
    with suppress(ValueError):
        return parse_json(cell)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return ast.literal_eval(_as_python(cell))
    if is_meant and strict:
        raise MechuqError(f'{value!r:.60} looks like a list but is not written as one, such as ["a", "b"]')
    return value


def _as_python(cell: str) -> str:
    """Undo NumPy's way of printing, which has no commas, and leave what is inside quotes alone."""
    pieces = _QUOTED.split(cell)
    for place in range(0, len(pieces), 2):
        between = re.sub(r"\b(array|np\.\w+)\(", "(", re.sub(r"\s+", " ", pieces[place]))
        between = re.sub(r",\s*dtype=\w+", "", between)
        between = re.sub(r"\b(nan|null)\b", "None", between)
        pieces[place] = re.sub(r"(^|[}\]]|None)\s+(?=$|[{\[]|None)", r"\1, ", between)
    return "".join(pieces)
