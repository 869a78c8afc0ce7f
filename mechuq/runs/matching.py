"""Matching a user's values to a run's answers by id, and refusing those that were made for other answers."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from mechuq.data import cells
from mechuq.data.columns import ROLES, folded, listing
from mechuq.data.sources import read_file
from mechuq.errors import MechuqError
from mechuq.runs.folder import Folder, Row

ById: TypeAlias = Mapping[Any, Any] | pd.Series | pd.DataFrame | str | Path


def read_table(path: str | Path, column: str, encoding: str = "utf-8-sig") -> pd.DataFrame:
    """A CSV, TSV, JSON, JSONL or Parquet file that has an `id` column and this one."""
    try:
        table = pd.DataFrame(read_file(Path(path).expanduser(), encoding, ["id", column]), dtype=object)
    except MechuqError as error:
        raise MechuqError(f"{path}: {error}") from error
    for name in ("id", column):
        _header(table, name, path)
    return table


def read_column(path: str | Path, column: str, encoding: str = "utf-8-sig") -> pd.Series:
    """One column of a file, by the file's `id` column."""
    table = read_table(path, column, encoding)
    return table.set_index(_header(table, "id"))[_header(table, column)]


def matched(folder: Folder, given: ById, column: str) -> dict[str, Any]:
    """The values for the run's ids. A table or a file has them in `column`, and may show the responses too."""
    rows = folder.answers()
    if isinstance(given, str | Path):
        given = read_table(given, column)
    if isinstance(given, pd.DataFrame):
        table = given.reset_index() if given.index.name not in (None, *given.columns) else given
        table = table.set_index(_header(table, "id"))
        values = table[_header(table, column)]
        _require_same_responses(folder, rows, table.loc[:, table.columns != values.name])
        given = values
    _require_known_ids(folder, [key for key, _ in _pairs(rows, given) if key], rows)
    return _by_id(rows, given)


def _header(table: pd.DataFrame, name: str, subject: object = "The table") -> Any:
    headers = [header for header in table if folded(header) == folded(name)]
    if len(headers) != 1:
        raise MechuqError(f"{subject} needs exactly one column named {name!r}: {listing(map(str, table))}.")
    return headers[0]


def _pairs(rows: Mapping[str, Row], values: Any) -> list[tuple[str, Any]]:
    defused = {f"'{key}": key for key in rows if f"'{key}" not in rows}  # as in the CSV files that mechuq writes
    texts = [(cells.text(key), None if pd.isna(value) is True else value) for key, value in values.items()]
    return [(defused.get(key, key), value) for key, value in texts]


def _by_id(rows: Mapping[str, Row], values: Any) -> dict[str, Any]:
    return {key: value for key, value in _pairs(rows, values) if key in rows}


def _require_known_ids(folder: Folder, given: list[str], rows: Mapping[str, Row]) -> None:
    ids = pd.Index(given)
    if ids.has_duplicates:
        raise MechuqError(f"The id {ids[ids.duplicated()][0]!r} is given more than once.")
    if rows.keys().isdisjoint(ids):
        raise MechuqError(f"None of the ids is in {folder.path}, whose own look like {min(rows, default='')!r}.")
    if unknown := [key for key in ids if key not in rows]:
        counted = f"{len(unknown)} of the {len(ids)} ids are not in {folder.path}"
        warnings.warn(f"{counted}, such as {unknown[0]!r}, and are left out.", stacklevel=4)


def _require_same_responses(folder: Folder, rows: Mapping[str, Row], table: pd.DataFrame) -> None:
    responses = [header for header in table if ROLES.get(folded(header)) == "response"]
    # `answer` is the response in the tables that mechuq writes, and the reference in most others.
    for header in responses or [header for header in table if folded(header) == "answer"]:
        shown = _by_id(rows, table[header])
        texts = {key: _plain(value) for key, value in shown.items() if _plain(value) and not rows[key]["error"]}
        if not responses and all(_is_reference(text, rows[key]) for key, text in texts.items()):
            continue
        if other := [key for key, text in texts.items() if not _is_answer(text, rows[key])]:
            key = other[0]
            raise MechuqError(
                f"These were made for other responses: the column {header!r} differs from {folder.path} in "
                f"{len(other)} of {len(texts)} rows, as {shown[key]!r:.60} does from "
                f"{rows[key]['answer']!r:.60} for the id {key!r}."
            )


def _is_answer(text: str, row: Row) -> bool:
    return any(text == _plain(own) or _is_same_number(text, own) for own in (row["answer"], row["response"]) if own)


def _is_reference(text: str, row: Row) -> bool:
    return bool(row.get("choices")) or any(_plain(reference) in text for reference in row["references"])


def _is_same_number(text: str, other: str) -> bool:
    """A spreadsheet saves 1.50 as 1.5."""
    try:
        return float(text) == float(other)
    except ValueError:
        return False


def _plain(value: Any) -> str:
    """Without what saving a table changes: spacing, the case of TRUE, and the apostrophe before a formula."""
    return "" if value is None else " ".join(str(value).split()).lstrip("'").casefold()
