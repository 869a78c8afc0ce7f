"""From JSON to its records, whichever way they are arranged."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mechuq.data.cells import is_list, parse_json
from mechuq.data.chats import is_chat
from mechuq.data.columns import KNOWN, SOURCE_NAMES, folded
from mechuq.data.example import MOST_LEVELS, BadRecord
from mechuq.errors import MechuqError


def read_json(text: str, named: Collection[str]) -> list[Any]:
    """One JSON document, or one a line whatever the suffix: HaluEval's `.json` is JSON Lines."""
    if not text.strip():
        return []
    document = _parsed(text, 1)
    if not isinstance(document, BadRecord):
        return records_of(document, named)
    lines = [_parsed(line, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if 2 * sum(isinstance(line, dict | list) for line in lines) >= len(lines):
        return lines
    bad_lines = [line for line in lines if isinstance(line, BadRecord)]
    raise MechuqError(bad_lines[0].error if bad_lines and "Extra data" in document.error else document.error)


def records_of(document: Any, named: Collection[str]) -> list[Any]:
    """A list, a lone record, columns, records by id, or the one list in a wrapper such as `{"data": [...]}`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) and not _is_one_exchange(document, named) else [document]
    match document:
        case {"eval": dict(), "samples": list(samples)}:  # Inspect
            return samples
        case {"testRunData": dict(run)}:  # DeepEval
            return records_of(run, named)
        case {"testCases": list(cases)}:
            return [*cases, *(document.get("conversationalTestCases") or [])]
        case {"columns": list(names), "data": [list(), *_] as rows}:  # pandas, with orient="split"
            return [dict(zip(map(str, names), row, strict=False)) if is_list(row) else row for row in rows]
    if _is_by_column(document, named):
        keys = dict.fromkeys(key for column in document.values() for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    if _is_lists(document, named):
        return _rows_of(document)
    if _is_by_id(document, named):
        return [record if _has(record, "id") else {"id": key, **record} for key, record in document.items()]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if not lists or _is_record(document, lists, named):
        return [document]
    if len(lists) > 1:
        raise MechuqError(f"The file holds several lists of records ({', '.join(lists)}): keep one in each file.")
    return document[lists[0]]


def _parsed(text: str, first_line: int) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        return BadRecord(f"Line {line} is not valid JSON ({error.msg}, column {error.colno}).", text)
    except RecursionError:
        return BadRecord(f"Line {first_line} is nested too deeply: the limit is {MOST_LEVELS} levels.", text)


def _has(keys: Iterable[str], *roles: str) -> bool:
    return any(KNOWN.get(folded(key)) in roles for key in keys)


def _has_known(record: Mapping[str, Any], named: Collection[str]) -> bool:
    return any(key in named or folded(key) in KNOWN or folded(key) in SOURCE_NAMES for key in record)


def _is_one_exchange(document: list[Any], named: Collection[str]) -> bool:
    """A log of one line, which is a request and its reply, or the turns of a chat."""
    match document:
        case [{"messages": _}, {"choices": _} | {"type": "message"} as reply, *_]:
            return "messages" not in reply
    return is_chat(document) and not _has(document[0], "question") and document[0].keys().isdisjoint(named)


def _is_record(document: dict[str, Any], lists: list[str], named: Collection[str]) -> bool:
    if any(key in named or folded(key) in ("question", "messages") or is_chat(document[key]) for key in document):
        return True
    return _has(document, "question", "response") and not any(
        _has(document[key][0], "question", "messages") or folded(key) == "questions" for key in lists
    )


def _is_by_column(document: dict[str, Any], named: Collection[str]) -> bool:
    """As pandas writes JSON by default: `{"question": {"0": ..., "1": ...}}`."""
    is_exchange = "request" in document and "request" not in named
    are_mappings = all(isinstance(column, dict) for column in document.values())
    return are_mappings and _has_known(document, named) and not is_exchange


def _is_lists(document: dict[str, Any], named: Collection[str]) -> bool:
    """As `Dataset.to_dict` gives them: `{"question": [...], "answer": [...]}`."""
    asked = [column for key, column in document.items() if _has([key], "question", "messages")]
    if all(map(is_list, document.values())):
        asked += [column for key, column in document.items() if key in named or folded(key) in SOURCE_NAMES]
    are_cells = [is_list(column) and not any(isinstance(cell, Mapping) for cell in column) for column in asked]
    return bool(asked) and all(are_cells)


def _rows_of(document: dict[str, Any]) -> list[Any]:
    columns = {name: column for name, column in document.items() if is_list(column)}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r:.60} has {len(column)}" for name, column in columns.items())
        raise MechuqError(f"The columns must be lists of one length, but {lengths}.")
    return [{**document, **dict(zip(columns, row, strict=True))} for row in zip(*columns.values(), strict=True)]


def _is_by_id(document: dict[str, Any], named: Collection[str]) -> bool:
    records = document.values()
    if not all(isinstance(record, dict) for record in records) or "request" in document:
        return False
    return any(_has_known(record, named) for record in records)
