"""From a file to its records."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mechuq.data.cells import parse_json
from mechuq.data.columns import ROLES, folded, refuse_repeats
from mechuq.data.delimited import read_delimited
from mechuq.data.limits import MOST_LEVELS
from mechuq.errors import MechuqError, require_choice

JSON_SUFFIXES = [".json", ".jsonl", ".ndjson"]
SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": "\t"}


def read_file(path: Path, encoding: str, named: Collection[str]) -> list[Any]:
    """A file's records. `named` are the columns that the user asked for, which help to find the header."""
    suffix = path.suffix.lower()
    require_choice("file type", suffix, [*SEPARATOR_BY_SUFFIX, *JSON_SUFFIXES, ".parquet"])
    if suffix == ".parquet":
        return _read_parquet(path)
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError as error:
        raise MechuqError(
            f"The file is not {encoding.removesuffix('-sig')} text: save it as UTF-8, or give the encoding option "
            "(Windows often writes cp1252 or utf-16)."
        ) from error
    except LookupError as error:
        raise MechuqError(f"Unknown encoding {encoding!r}: usual ones are utf-8, cp1252 and utf-16.") from error
    except OSError as error:
        raise MechuqError(f"The file cannot be read ({error.strerror}).") from error
    if suffix in JSON_SUFFIXES:
        return _read_json(text, named)
    return read_delimited(text, SEPARATOR_BY_SUFFIX[suffix], named)


def _read_parquet(path: Path) -> list[Any]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise MechuqError("The file is not Parquet, or is damaged or cut short.") from error
    refuse_repeats(table.column_names)
    return table.to_pylist()


def _read_json(text: str, named: Collection[str]) -> list[Any]:
    """One JSON document, or one a line whatever the suffix: HaluEval's `.json` is JSON Lines."""
    lines_before = 0
    try:
        try:
            return _unwrapped(parse_json(text), named) if text.strip() else []
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
        records = []
        for line in text.split("\n"):
            if line.strip():
                records.append(parse_json(line))
            lines_before += 1
        return records
    except json.JSONDecodeError as error:
        raise MechuqError(
            f"Line {lines_before + error.lineno} is not valid JSON ({error.msg}, column {error.colno})."
        ) from error
    except RecursionError as error:
        raise MechuqError(f"The JSON is nested too deeply: the limit is {MOST_LEVELS} levels.") from error


def _unwrapped(document: Any, named: Collection[str]) -> list[Any]:
    """The records of a document: a list, a lone record, or the one list in a wrapper such as `{"data": [...]}`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if _is_by_column(document, named):
        rows = dict.fromkeys(row for column in document.values() for row in column)
        return [{name: column.get(row) for name, column in document.items()} for row in rows]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    is_record = any(
        key in named or ROLES.get(folded(key)) == "messages" or folded(key) == "question" for key in document
    )
    if is_record or not lists:
        return [document]
    if len(lists) > 1:
        raise MechuqError(f"The file holds several lists of records ({', '.join(lists)}): keep one in each file.")
    return document[lists[0]]


def _is_by_column(document: dict[str, Any], named: Collection[str]) -> bool:
    """As pandas writes JSON by default: `{"question": {"0": ..., "1": ...}}`."""
    is_known = any(key in named or folded(key) in ROLES for key in document)
    return is_known and all(isinstance(column, dict) for column in document.values())
