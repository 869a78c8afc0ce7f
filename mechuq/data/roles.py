"""How a table's columns are read: those of its layout, those that are found by name, and those left over."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mechuq.data import cells
from mechuq.data.columns import KNOWN, USUAL_NAMES, assign_roles, folded, listing, spellings_of
from mechuq.data.layouts import Layout, Record, fold_keys
from mechuq.data.option_columns import are_options, find_option_columns, value_of
from mechuq.data.options import is_by_letter
from mechuq.data.spans import are_spans
from mechuq.data.written import is_list, unpacked
from mechuq.errors import MechuqError

# Columns that a user may add to a public dataset's records.
ADDED_ROLES = ["response", "correct", "group", "choices", "samples", "templated", "spans"]
RIGHT_OPTION_NAMES = ["answer_idx", "answer_index", "answer_letter", "correct_option", "correct_choice", "label"]


class NoQuestionError(MechuqError):
    """No column holds the questions. `check` can do without them, given a source."""


@dataclass(frozen=True)
class Roles:
    """Which columns play which part.

    Attributes:
        layout: Reads the parts that no column is picked for.
        found: All the columns.
        picked: For each role, the spellings of its column.
        option_columns: The spellings of each column that holds one option, as A, B, C and D do.
        dropped: The roles that the user wants no column for.
    """

    layout: Layout
    found: list[str]
    picked: dict[str, list[str]]
    option_columns: list[list[str]]
    dropped: list[str]

    def row(self, record: Record) -> dict[str, Any]:
        """The record's value for each role that it has a column for."""
        row = dict(self.layout.read(fold_keys(record)))
        for role, spellings in self.picked.items():
            present = [column for column in spellings if column in record]
            if len(present) > 1:
                raise MechuqError(f"has the {role} in both {present[0]!r} and {present[1]!r}: name one with columns")
            if present:
                value = record[present[0]]
                is_joined = role == "answer" and folded(present[0]) == "correctanswers"
                row[role] = cells.joined_answers(value) if is_joined else value
        if self.option_columns:
            row["choices"] = [value_of(record, spellings) for spellings in self.option_columns]
        return {role: value for role, value in row.items() if role not in self.dropped}

    def used(self) -> dict[str, list[str]]:
        """For each role, the columns that it is read from."""
        used = _layout_columns(self.layout, self.found) | self.picked
        if self.option_columns:
            used["choices"] = [column for spellings in self.option_columns for column in spellings]
        return {role: columns for role, columns in used.items() if role not in self.dropped}


def find_roles(records: Sequence[Record], layout: Layout, named: Mapping[str, str]) -> Roles:
    """The parts of the records' columns. `named` has the user's column for a role, or "" for none."""
    found = list(dict.fromkeys(column for record in records for column in record))
    if not layout.name and not named.keys() & {"answer", "response"}:
        named = {**_ragas(found), **named}
    dropped = [role for role, name in named.items() if not name]
    named = {role: name for role, name in named.items() if name}
    given = _layout_columns(layout, found)
    taken = {column for columns in given.values() for column in columns}
    asked = set(map(folded, named.values()))
    free = [
        column for column in found if folded(column) in asked or (column not in taken and _may_play(column, records))
    ]
    open_roles = [role for role in (USUAL_NAMES if layout.is_open else ADDED_ROLES) if role not in [*given, *dropped]]
    for name in named.values():
        if not spellings_of(found, [name]):
            raise MechuqError(f"There is no column {name!r}: {listing(found)}.")
    picked = assign_roles(free, named, open_roles)
    if not {"question", "messages"} & {*picked, *given}:
        raise NoQuestionError(f"There is no question column, so name it with the columns option: {listing(found)}.")

    has_references = "answer" in picked or "answer" in given
    if has_references and "spans" not in named and [*map(folded, picked.get("spans", []))][:1] == ["spans"]:
        del picked["spans"]  # as in extractive QA, they may say where the right answer is
    free = [column for column in free if not any(column in spellings for spellings in picked.values())]
    option_columns = find_option_columns(free) if "choices" in open_roles and "choices" not in picked else []
    with_options = dict(picked)
    if (option_columns or "choices" in picked) and "answer" in open_roles and "answer" not in picked:
        # With no response for it to describe, "correct" is the right option.
        right = spellings_of(free, RIGHT_OPTION_NAMES) or (
            [] if "response" in picked else with_options.pop("correct", [])
        )
        with_options |= {"answer": right} if right else {}
    if option_columns and not are_options(records, option_columns, with_options.get("answer", [])):
        return Roles(layout, found, picked, [], dropped)
    return Roles(layout, found, with_options, option_columns, dropped)


def _layout_columns(layout: Layout, found: Sequence[str]) -> dict[str, list[str]]:
    columns = {
        role: [column for key in keys.split() for column in spellings_of(found, [key])]
        for role, keys in layout.columns.items()
    }
    return {role: spellings for role, spellings in columns.items() if spellings}


def _ragas(found: Sequence[str]) -> dict[str, str]:
    """Before version 0.2, RAGAS called the response `answer` and the reference `ground_truth`."""
    response, reference = spellings_of(found, ["answer"]), spellings_of(found, ["ground_truth", "ground_truths"])
    has_response = any(KNOWN.get(folded(column)) == "response" for column in found)
    if has_response or not response or not spellings_of(found, ["contexts", "retrieved_contexts"]):
        return {}
    if reference:
        return {"response": response[0], "answer": reference[0]}
    warnings.warn(
        f"The column {response[0]!r} is read as the reference. If it holds the response, as in older RAGAS tables, "
        "name it as response with the columns option.",
        stacklevel=5,
    )
    return {}


def _may_play(column: str, records: Sequence[Record]) -> bool:
    """A column of counts may be called `samples`, and one of a server's settings `options`."""
    role = KNOWN.get(folded(column))
    values = (unpacked(record.get(column), strict=False) for record in records)
    if role == "spans":
        return any(are_spans(record.get(column)) for record in records)
    if role == "writer":  # too common a word to take unasked
        return False
    if role in ("samples", "tools"):
        return any(map(is_list, values))
    return role != "choices" or not any(isinstance(value, Mapping) and not is_by_letter(value) for value in values)
