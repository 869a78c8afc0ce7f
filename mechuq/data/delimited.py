"""CSV and TSV as people save them: any usual separator, empty rows, a title above the header."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from typing import Any

from mechuq.data.columns import ROLES, folded, listing, refuse_repeats
from mechuq.data.limits import MOST_CHARACTERS
from mechuq.errors import MechuqError

SEPARATORS = ",\t;|"
HEADER_WITHIN = 20  # rows that are not empty
DPR_COLUMNS = ["question", "dpr_aliases"]


def read_delimited(text: str, usual_separator: str, named: Collection[str]) -> list[dict[str, str]]:
    """The rows under the header, which is the early row with the most known (or `named`) column names."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    tops = {
        separator: list(islice(_rows(text, separator), HEADER_WITHIN)) for separator in [usual_separator, *SEPARATORS]
    }
    if not tops[usual_separator]:
        return []
    if tops["\t"] and all(_is_dpr(row) for _, row in tops["\t"]):
        return _records(text, "\t", 0, DPR_COLUMNS)

    known = {*ROLES, *map(folded, named)}
    candidates = [(separator, line, row) for separator, top in tops.items() for line, row in top]
    separator, line, header = max(candidates, key=lambda found: len(known.intersection(map(folded, found[2]))))
    if known.isdisjoint(map(folded, header)):
        widest = max((top[0][1] for top in tops.values() if top), key=len)
        raise MechuqError(
            f"No header names a question column, so add one or name it with the columns option: {listing(widest)}."
        )
    refuse_repeats(header)
    return _records(text, separator, line, header)


def _is_dpr(row: list[str]) -> bool:
    """DPR's files have no header: a question, then a Python list of aliases."""
    return len(row) == 2 and row[1].startswith(("['", '["'))


def _records(text: str, separator: str, header_line: int, header: list[str]) -> list[dict[str, str]]:
    width = max(place for place, name in enumerate(header, 1) if name)
    records = []
    for line, row in _all_rows(text, separator):
        # Files joined end to end repeat the header, with its byte order mark.
        if line <= header_line or [row[0].lstrip("\ufeff").strip('"'), *row[1:]] == header:
            continue
        if any(row[width:]):
            raise MechuqError(
                f"Line {line} has more cells than the header has names: "
                f"put double quotes around any text that contains {separator!r}."
            )
        records.append({name: cell for name, cell in zip_longest(header, row, fillvalue="") if name})
    return records


def _all_rows(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Spreadsheets quote the cells of a TSV. Scripts do not, and their cells may begin with a quote."""
    try:
        return list(_rows(text, separator, strict=True))
    except MechuqError:
        rows = list(_rows(text, separator, quoting=csv.QUOTE_NONE)) if separator == "\t" else []
        if not rows or any('""' in cell for _, row in rows for cell in row):  # which only quoting would write
            raise
        return rows


def _rows(text: str, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise MechuqError(
                f"Line {line} has a double quote that does not close, or a cell that is too long: "
                f"the limit is {MOST_CHARACTERS:,} characters."
            ) from error
        raise MechuqError(
            f"Line {line} has a double quote that does not close at the end of its cell: "
            'put quotes around the whole cell, and write "" for each quote inside it.'
        ) from error
