"""Labelled spans: the characters of a response that are wrong, or that its source does not support."""

import re
from collections.abc import Mapping
from typing import Any

from mechuq.data import cells
from mechuq.data.written import Numeral, is_list, unpacked
from mechuq.errors import MechuqError

_PAIRS = re.compile(r"\s*\[(\s*[(\[]-?\d+,\s*-?\d+[)\]]\s*,)*\s*[(\[]-?\d+,\s*-?\d+[)\]]\s*\]\s*")
_FORMS = 'a list such as [{"start": 0, "end": 5}], [[0, 5]] or ["the words"]'


def read_spans(value: Any, response: str) -> list[list[int]] | None:
    """The start and end of each span in `response.strip()`, from those in the response as it was given.

    A blank cell is no label, and an empty list says that nothing is wrong.
    """
    if not is_list(value) and cells.is_blank(value):
        return None
    listed = _listed(value)
    if not is_list(listed):
        raise MechuqError(f"expected {_FORMS} but found {value!r:.60}")
    lead, length = len(response) - len(response.lstrip()), len(response.strip())
    spans = [[min(max(edge - lead, 0), length) for edge in _span(item, response)] for item in listed]
    return sorted(span for span in spans if span[0] < span[1])


def are_spans(value: Any) -> bool:
    """Whether a cell has the form of spans. A tracing tool's column of that name holds other records."""
    listed = _listed(value)
    return is_list(listed) and not any(
        isinstance(item, Mapping) and not item.keys() & {"start", "text"} for item in listed
    )


def _listed(value: Any) -> Any:
    """A cell may spell out JSON, or what Python prints, with pairs in parentheses."""
    if isinstance(value, str) and _PAIRS.fullmatch(value):
        return re.findall(r"(-?\d+),\s*(-?\d+)", value)
    return unpacked(value, strict=False)


def _span(item: Any, response: str) -> tuple[int, int]:
    if isinstance(item, str) and not isinstance(item, Numeral):
        return _place_of(item, response)
    if is_list(item) and len(item) == 2:
        item = {"start": item[0], "end": item[1]}
    if not isinstance(item, Mapping) or not (item.keys() >= {"start", "end"} or "text" in item):
        raise MechuqError(f"expected {_FORMS} but found {item!r:.60} in it")
    if item.get("start") is None and isinstance(item.get("text"), str):
        return _place_of(item["text"], response)
    edges = [cells.text(item.get(key)).removesuffix(".0") for key in ("start", "end")]
    if not all(edge.isdecimal() for edge in edges) or not int(edges[0]) <= int(edges[1]) <= len(response):
        raise MechuqError(f"the span from {edges[0]:.20} to {edges[1]:.20} is not within {len(response)} characters")
    start, end = map(int, edges)
    if item.get("text") is not None and str(item["text"]).strip() != response[start:end].strip():
        raise MechuqError(
            f"characters {start} to {end} of the response are {response[start:end]!r:.60}, not {item['text']!r:.60} "
            "(offsets count Unicode characters from 0, and the end is not included)"
        )
    return start, end


def _place_of(words: str, response: str) -> tuple[int, int]:
    if (count := response.count(words)) != 1:
        raise MechuqError(f"{words!r:.60} occurs {count} times in the response, and not once: give its start and end")
    return response.index(words), response.index(words) + len(words)
