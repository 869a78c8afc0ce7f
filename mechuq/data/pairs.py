"""Tables of clean and corrupted prompts, with the names of columns that EAP-IG's tasks have."""

from collections.abc import Mapping, Sequence
from typing import Any

from mechuq.data import cells
from mechuq.data.columns import ambiguous, folded, no_column
from mechuq.data.example import BadRecord
from mechuq.data.sources import read_records
from mechuq.errors import MechuqError, require_choice

# Ids come before texts, since a table that has both may give the text without its space.
_USUAL: dict[str, Sequence[Sequence[str]]] = {
    "clean": [("clean", "clean_prompt")],
    "corrupt": [("corrupted", "corrupt", "corrupted_prompt", "corrupt_prompt")],
    "right": [("correct_idx", "clean_answer_idx", "answers_idx", "country_idx"), ("right", "correct")],
    "wrong": [
        ("incorrect_idx", "corrupted_answer_idx", "corrupted_answers_idx", "corrupted_country_idx"),
        ("wrong", "incorrect"),
    ],
}


def read_pair_columns(source: Any, named: Mapping[str, str]) -> dict[str, list[Any]]:
    """The "clean" and "corrupt" prompts, with the "right" and "wrong" answers if the table has them."""
    for role in named:
        require_choice("column", role, _USUAL)
    wanted = {role: [(named[role],)] if role in named else usual for role, usual in _USUAL.items()}
    known = [name for usual in wanted.values() for alike in usual for name in alike]
    _, records = read_records(source, None, "utf-8-sig", known, keep_spaces=True)
    for record in records:
        if not isinstance(record, Mapping):
            raise MechuqError(
                record.error if isinstance(record, BadRecord) else f"{record!r:.60} is not a table's row."
            )
    records = [record for record in records if not all(map(cells.is_blank, record.values()))]
    names = list(dict.fromkeys(name for record in records for name in record))
    columns = {role: column for role, usual in wanted.items() if (column := _column(role, usual, names))}
    if "wrong" not in columns and "right" not in named:  # greater-than's lone `correct_idx` is a year, and no token
        columns.pop("right", None)
    for role in ["clean", "corrupt", *named, *(["right"] if "wrong" in columns else [])]:
        if role not in columns:
            raise no_column(f"No column is known to be the {role} one", names)
    return {
        role: [_cell(record.get(column), role, column, row) for row, record in enumerate(records, 1)]
        for role, column in columns.items()
    }


def _column(role: str, usual: Sequence[Sequence[str]], names: Sequence[str]) -> str | None:
    for alike in usual:
        if len(found := [name for name in names if folded(name) in map(folded, alike)]) > 1:
            raise ambiguous(f"{role} text", found, names)
        if found:
            return found[0]
    return None


def _cell(value: Any, role: str, column: str, row: int) -> Any:
    """Texts keep their spaces, which are part of their tokens. A number is an id only in a column that says so."""
    if cells.is_blank(value):
        raise MechuqError(f"Pair {row} has nothing in the column {column!r}.")
    if role in ("clean", "corrupt"):
        return value
    if not folded(column).endswith(("idx", "id", "ids")):
        return value if isinstance(value, str) else cells.text(value)
    listed = cells.unpacked(value)
    try:
        return {int(one) for one in listed} if cells.is_list(listed) else int(float(value))
    except ValueError as error:
        raise MechuqError(f"Pair {row} has {value!r:.60} in the column {column!r}, which is for token ids.") from error
