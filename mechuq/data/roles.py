"""Which column plays which role: by a known layout, by its name, or by what it holds."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from numbers import Number
from string import digits
from typing import Any

from mechuq.data import cells
from mechuq.data import columns as names
from mechuq.data.cells import are_spans, is_list, unpacked
from mechuq.data.choices import are_options, find_option_columns, is_by_letter
from mechuq.data.columns import KNOWN, Record, ambiguous, fold_keys, folded, listing, no_column, spellings_of, value_of
from mechuq.data.example import blaming
from mechuq.errors import MechuqError

# Columns that a user may add to a public dataset's records.
ADDED_ROLES = ["response", "correct", "group", "choices", "samples", "templated", "spans"]
RIGHT_OPTION_NAMES = ["answer_idx", "answer_index", "answer_letter", "correct_option", "correct_choice", "label"]
_MOST_WORDS_OF_A_NAME = 3
_FILE_OR_ADDRESS = re.compile(
    r"(\w+://|[a-z]:\\|[.~]?/\w+/)\S+|[^\n]{1,100}\.(pdf|txt|md|docx?|html?|csv|jsonl?|xlsx|pptx)(#\S*)?", re.IGNORECASE
)
_LOOKS_GENERATED = re.compile(
    r"output|response|^pred|generat|completion|reply|summary|answer|^result|hypothesis|candidate|^assistant|^modelout|"
    r"^(llm|bot|(chat)?gpt|claude|gemini|llama|mistral|qwen)"
)
_LOOKS_GOLD = re.compile(r"gold|reference|expected|correct|true|truth|ideal|target|alias")
_LOOKS_NEEDED = re.compile(
    r"^[a-d]$|^ans$|^docs?$|^ctxs?$|^refs?$|^labels?$|^outputs?$|^support|^instruction$|option|choice|candidate|"
    r"distractor|^ending|passage|context|document|evidence|paragraph|snippet|chunk|retriev|knowledge|article|"
    r"answer|(?<!p)reference|gold|truth|target|solution|expected|ideal|alias|response"
)
_IS_ABOUT_ONE = re.compile(
    r"[\W_](ids?|hash|url|type|start|count|length|tokens|time|format|score|"
    r"precision|recall|relevancy|relevance|correctness|similarity)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    """The shape of a dataset's or a tool's records. Keys are folded, and several are joined by spaces.

    Attributes:
        name: The dataset's. If it is empty, the data is named after its file.
        keys: Those that its records have.
        read: Turns one record into a row with the columns of a user's own table.
        columns: For each part, the keys from which `read` takes it.
        fits: A further test of the records, where other data could have those keys too.
        gives_context: Whether a question comes with its passage by default.
        label_rule: The rule that suits it.
        task: The kind of answer that it asks for.
        repeats: Whether a question may be there twice, to be read once.
        spare: Keys that look like options, passages or references, but are known to be none.
        is_open: Whether other columns are read as in a user's own table.
        gives_way: Whether naming one of its `columns` makes it a user's own table.
    """

    name: str
    keys: str = ""
    read: Callable[[Record], Record] = lambda record: {}
    columns: Mapping[str, str] = field(default_factory=dict)
    fits: Callable[[Sequence[Record]], bool] = lambda records: True
    gives_context: bool = True
    label_rule: str = "match"
    task: str = "short"
    repeats: bool = False
    spare: str = ""
    is_open: bool = False
    gives_way: bool = False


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

    def unread(self) -> list[str]:
        """The columns that play no role."""
        read = {column for columns in self.used().values() for column in columns}
        return [column for column in self.found if column not in read]


def find_layout(layouts: Sequence[Layout], records: Sequence[Record], named_roles: Collection[str]) -> Layout:
    """The first layout that fits the records, for which the user has named the columns of some roles."""
    records = [fold_keys(record) for record in records]
    for layout in layouts:
        if layout.gives_way and not layout.columns.keys().isdisjoint(named_roles):
            continue
        keys = set(layout.keys.split())
        if most([record.keys() >= keys for record in records]):
            with blaming("The data"):
                if layout.fits(sorted(records, key=lambda record: not record.keys() >= keys)):
                    return layout
    return Layout("", is_open=True)


def most(found: Sequence[Any]) -> bool:
    """Whether at least half are true. A few bad records do not hide a layout."""
    return any(found) and 2 * sum(map(bool, found)) >= len(found)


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
    open_roles = [
        role for role in (names.USUAL_NAMES if layout.is_open else ADDED_ROLES) if role not in [*given, *dropped]
    ]
    for name in named.values():
        if not spellings_of(found, [name]):
            raise MechuqError(f"There is no column {name!r}: {listing(found)}.")
    picked = names.assign_roles(free, named, open_roles)
    if "messages" not in picked and "system" not in named:  # a lone question gets the run's instruction
        picked.pop("system", None)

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


def response_column(roles: Roles, records: Sequence[Record]) -> dict[str, str]:
    """In data to check that has no usual column of responses, the one that holds them, as the columns option."""
    filled = {column: values for column in roles.unread() if (values := _cells(column, records))}
    usual = [column for column in filled if folded(column) in names.RESPONSE_NAMES]
    if not usual:
        return {}
    are_words = any(map(_has_words, filled[usual[0]]))  # then a column of numbers holds scores, and not responses
    candidates = [
        column
        for column, values in filled.items()
        if column in usual or (_may_be_a_response(column) and (any(map(_has_words, values)) or not are_words))
    ]
    if len(candidates) > 1:
        raise ambiguous("response", candidates, roles.found)
    return {"response": candidates[0]}


def source_column(roles: Roles, records: Sequence[Record], are_chats: bool) -> dict[str, str]:
    """In data to check, the column of sources if it has no usual name, as the columns option."""
    unread = [column for column in roles.unread() if _cells(column, records)]
    if taken := roles.used().get("context"):
        alike = [column for column in unread if KNOWN.get(folded(column).rstrip(digits)) == "context"]
        if "context" in roles.picked and (rivals := [column for column in alike if _may_play(column, records)]):
            raise ambiguous("context", [*taken, *rivals], roles.found)
        if "context" in roles.picked and _holds_names(taken[0], records, 0):
            raise _only_names(taken[0], records, roles)
        return {}
    # Beside a chat, `text` is that chat in a model's format, with its answer.
    wanted = {*names.SOURCE_NAMES, *map(folded, names.DOCUMENT_NAMES)} - {*(names.ANY_TEXT_NAMES if are_chats else ())}
    candidates = [column for column in unread if folded(column) in wanted]
    texts = [column for column in candidates if not _holds_names(column, records, _MOST_WORDS_OF_A_NAME)]
    if len(texts) > 1 or (len(candidates) > 1 and any(folded(column) in names.ANY_TEXT_NAMES for column in texts)):
        raise ambiguous("context", candidates, roles.found)
    if candidates and not texts and not are_chats:
        raise _only_names(candidates[0], records, roles)
    return {"context": texts[0]} if texts else {}


def _only_names(column: str, records: Sequence[Record], roles: Roles) -> MechuqError:
    fault = f"The column {column!r} holds names such as {_cells(column, records)[0]!r:.60}"
    return no_column(f"{fault}, and no usual column holds the context", roles.found)


def warn_of_ignored(roles: Roles, records: Sequence[Record]) -> None:
    """Warn of the columns that are not read though they look like options, passages or references."""
    used = {folded(column) for columns in roles.used().values() for column in columns}
    known = {*used, *roles.layout.spare.split(), *(name for name, role in KNOWN.items() if role in roles.dropped)}
    needed = [
        repr(column)
        for column in roles.found
        if folded(column) not in known
        and _LOOKS_NEEDED.search(folded(column))
        and not _IS_ABOUT_ONE.search(str(column))
        and _cells(column, records)
    ]
    if needed:
        warnings.warn(
            f"Not read: {', '.join(needed[:20])}. If a column holds options, passages, references or responses, "
            "name it as choices, context, answer or response with the columns option.",
            stacklevel=3,
        )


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
        stacklevel=4,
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
    if role in ("context", "system"):
        if not _cells(column, records):
            return False
        if role == "system":  # which may also say who wrote the answer
            return not _holds_names(column, records, _MOST_WORDS_OF_A_NAME)
        return folded(column) not in map(folded, names.DOCUMENT_NAMES) or not _holds_names(column, records, 1)
    if role in ("samples", "tools"):
        return any(map(is_list, values))
    return role != "choices" or not any(isinstance(value, Mapping) and not is_by_letter(value) for value in values)


def _may_be_a_response(column: str) -> bool:
    name = folded(column)
    is_reference = KNOWN.get(name) == "answer" or _LOOKS_GOLD.search(name)
    return bool(_LOOKS_GENERATED.search(name)) and not is_reference and not _IS_ABOUT_ONE.search(str(column))


def _cells(column: str, records: Sequence[Record]) -> list[Any]:
    """The first cells of a column that are not blank."""
    return list(islice(filterfalse(cells.is_blank, (record.get(column) for record in records)), cells.LOOKED_AT))


def _has_words(cell: Any) -> bool:
    return not isinstance(cell, Number) and not re.fullmatch(r"[-+\d.e]+|true|false", str(cell), re.IGNORECASE)


def _holds_names(column: str, records: Sequence[Record], most_words: int) -> bool:
    """Whether most cells are files' names, addresses, ids or titles, as opposed to text."""

    def is_name(line: str) -> bool:
        is_short = len(line.split()) <= most_words and re.fullmatch(r"[\w/#:. -]*\w", line, re.ASCII)
        return bool(is_short or _FILE_OR_ADDRESS.fullmatch(line))

    are_names = []
    for cell in _cells(column, records):
        with suppress(MechuqError):  # the row gets its error later
            if lines := cells.passage(cell).splitlines():
                are_names.append(all(map(is_name, lines)))
    return 2 * sum(are_names) > len(are_names)
