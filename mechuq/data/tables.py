"""From the rows of a CSV or a sheet to records: finding the header, or knowing a file that has none."""

from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile, zip_longest
from typing import Any, NamedTuple

from mechuq.data.columns import KNOWN, ROLES, folded, listing, refuse_repeats
from mechuq.data.faults import BadRecord
from mechuq.errors import MechuqError

HEADER_WITHIN = 20  # rows that are not empty
TITLE_LINES = 4
DPR_COLUMNS = ["question", "dpr_aliases"]
MMLU_COLUMNS = ["question", "A", "B", "C", "D", "right letter"]


class Row(NamedTuple):
    """A row that is not empty, with the line on which it starts, and why it could not be split if it could not."""

    line: int
    cells: list[str]
    error: str = ""


class Header(NamedTuple):
    """The columns' names, the line after which the records start, and how many of the names are known."""

    line: int
    names: list[str]
    known: int

    @property
    def width(self) -> int:
        """The number of columns up to the last that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name)


def find_header(rows: Sequence[Row], named: Collection[str]) -> Header:
    """The row, among a table's first ones, that has the most known (or `named`) column names."""
    top = [Row(row.line, [cell.strip() for cell in row.cells]) for row in rows[:HEADER_WITHIN]]
    if top and all(_is_dpr(row.cells) for row in top):
        return Header(0, DPR_COLUMNS, len(DPR_COLUMNS))
    untitled = list(dropwhile(lambda row: len(_filled(row.cells)) < 3, top))
    if untitled and _is_mmlu(untitled):
        return Header(untitled[0].line - 1, MMLU_COLUMNS, len(MMLU_COLUMNS))
    known = {*KNOWN, *map(folded, named)}
    candidates = [Header(row.line, row.cells, len(known.intersection(map(folded, row.cells)))) for row in top]
    best = max(candidates, key=lambda header: header.known, default=Header(0, [], 0))
    return _under_title(best, candidates, named)


def require_header(header: Header, first_row: Iterable[str]) -> None:
    if not header.known:
        raise MechuqError(
            f"No header names a question column, so add one or name it with the columns option: {listing(first_row)}."
        )
    refuse_repeats(header.names)


def records_under(header: Header, rows: Iterable[Row], separator: str = ",") -> list[Any]:
    """A record for each row, or a `BadRecord`."""
    names, width = header.names, header.width
    records: list[Any] = []
    for line, cells, error in rows:
        # Files joined end to end repeat the header, with its byte order mark.
        if line <= header.line or [cells[0].strip('\ufeff" '), *map(str.strip, cells[1:])] == names:
            continue
        if cells == ["```"]:  # the end of a table copied from a chat
            continue
        if _filled(cells[width:]):
            error = (
                f"Line {line} has more cells than the header has names: "
                f"put double quotes around any text that contains {separator!r}."
            )
        if error:
            records.append(BadRecord(error, " ".join(cells)))
        else:
            records.append({name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name})
    return records


def _under_title(header: Header, candidates: Sequence[Header], named: Collection[str]) -> Header:
    """A lone cell such as "Questions" is a title if another header follows before any question does."""
    if len(_filled(header.names)) != 1:
        return header
    questions = {*map(folded, named), *(name for name, role in ROLES.items() if role == "question")}
    for later in candidates[candidates.index(header) + 1 :][:TITLE_LINES]:
        if later.names == header.names or any(name.endswith("?") for name in later.names):
            break
        if not questions.isdisjoint(map(folded, later.names)):
            return later
    return header


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_dpr(cells: list[str]) -> bool:
    """DPR's files have no header: a question, then a Python list of aliases."""
    return len(cells) == 2 and cells[1].startswith(("['", '["'))


def _is_mmlu(top: Sequence[Row]) -> bool:
    """MMLU's files have none either: a question, four options and a letter."""
    fits = [len(cells) >= 6 and cells[5].upper() in list("ABCD") and not _filled(cells[6:]) for _, cells, _ in top]
    is_header = top[0].cells[2:6] == list("ABCD") or KNOWN.get(folded(top[0].cells[0])) == "question"
    return fits[0] and not is_header and 2 * sum(fits) >= len(fits)
