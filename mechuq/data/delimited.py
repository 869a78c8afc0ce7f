"""CSV and TSV as people save them: any usual separator, quoted or not, with empty rows."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from mechuq.data.tables import HEADER_WITHIN, Header, Row, find_header, records_under, require_header
from mechuq.errors import MechuqError

SEPARATORS = ",\t;|"


def read_delimited(text: str, usual_separator: str, named: Collection[str]) -> list[Any]:
    """The rows under the header, split at the separator that gives the header with the most known names."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tops = {
        separator: list(islice(_rows(text, separator), HEADER_WITHIN)) for separator in [usual_separator, *SEPARATORS]
    }
    if not tops[usual_separator]:
        return []
    headers = {separator: find_header(top, named) for separator, top in tops.items()}
    separator = max(headers, key=lambda separator: (headers[separator].known, len(headers[separator].names) > 1))
    header = headers[separator]
    widest = max((top[0].cells for top in tops.values() if top), key=len)
    require_header(header, widest)
    return records_under(header, _all_rows(text, separator, header), separator)


def _all_rows(text: str, separator: str, header: Header) -> list[Row]:
    """Spreadsheets quote the cells of a TSV. Scripts do not, and their cells may begin or end with a quote."""
    may_be_unquoted = separator == "\t" and '""' not in text  # which only quoting would write
    try:
        rows = list(_rows(text, separator, strict=True))
        for row in rows:
            if row.line > header.line and _has_stray_quote(row, separator, len(header.names)):
                raise MechuqError(_open_quote(row.line))
        if not (may_be_unquoted and any(row.error for row in rows)):
            return rows
    except MechuqError:
        if not may_be_unquoted:
            raise
    return list(_rows(text, separator, quoting=csv.QUOTE_NONE))


def _has_stray_quote(row: Row, separator: str, width: int) -> bool:
    """Whether a quote ran on to a later one, and so took in other cells or rows."""
    if row.error or not any(separator in cell for cell in row.cells):
        return False
    lines = [line for line in separator.join(row.cells).split("\n") if line.strip()]
    is_short = len(row.cells) < width
    are_whole_rows = len(lines) > 1 and all(line.count(separator) == width - 1 for line in lines)
    # Texts often hold commas, and seldom tabs.
    return (is_short or are_whole_rows) if separator == "\t" else (is_short and are_whole_rows)


def _rows(text: str, separator: str, **dialect: Any) -> Iterator[Row]:
    """The rows that are not empty. A fault of quoting spoils one row, unless it runs over several lines."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)
    while (start := reader.line_num) < len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            if reader.line_num > start + 1 or lines[start].count('"') % 2:
                raise MechuqError(_open_quote(start + 1)) from error
            yield Row(start + 1, [lines[start]], _open_quote(start + 1))
        else:
            if any(cell.strip() for cell in cells):
                yield Row(start + 1, cells)


def _open_quote(line: int) -> str:
    return (
        f"Line {line} has a double quote that does not close at the end of its cell: "
        'put quotes around the whole cell, and write "" for each quote inside it.'
    )
