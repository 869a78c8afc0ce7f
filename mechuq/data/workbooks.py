"""Excel's workbooks, with each cell as the text that it stands for."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection
from typing import IO, Any

from mechuq.data.tables import Row, find_header, records_under, require_header
from mechuq.errors import MechuqError


def read_workbook(file: IO[bytes], named: Collection[str]) -> list[Any]:
    """The records of the first sheet among those whose header has the most known names."""
    sheets = _sheets(file)
    if not sheets:
        return []
    headers = {title: find_header(rows, named) for title, rows in sheets.items()}
    title = max(headers, key=lambda title: headers[title].known)
    require_header(headers[title], sheets[title][0].cells)
    if others := [repr(other) for other in sheets if other != title and headers[other].known]:
        warnings.warn(f"Only the sheet {title!r} is read, and not {', '.join(others)}.", stacklevel=5)
    # A cell beside the table is a note, where in a CSV it would be a text that was split.
    width = headers[title].width
    return records_under(headers[title], [Row(row.line, row.cells[:width]) for row in sheets[title]])


def _sheets(file: IO[bytes]) -> dict[str, list[Row]]:
    """The rows that are not empty, of each sheet that has some."""
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(file, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise MechuqError("The file is not an Excel workbook, or is damaged or locked by a password.") from error
    sheets = {}
    for sheet in workbook.worksheets:
        rows = [Row(line, [_shown(cell) for cell in cells]) for line, cells in enumerate(sheet.iter_rows(), 1)]
        if filled := [row for row in rows if any(map(str.strip, row.cells))]:
            sheets[sheet.title] = filled
    return sheets


def _shown(cell: Any) -> str:
    """Excel stores 10% as 0.1, 0042 as 42, and a date as a time of day."""
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None:
            return ""
        case bool(value):
            return str(value).lower()
        case int(value) | float(value) if cell.number_format.endswith("%"):
            return f"{100 * value:.12g}%"
        case int(value) if re.fullmatch("0+", cell.number_format):
            return str(value).zfill(len(cell.number_format))
        case float(value):
            return f"{value:.15g}"
        case datetime.datetime() as moment:
            return moment.isoformat(" ").removesuffix(" 00:00:00")
    return unescape(str(cell.value)).replace("\r\n", "\n")
