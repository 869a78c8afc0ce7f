"""From a CSV, a TSV or an Excel workbook to its records, as people save them: with titles, and any separator.

The separator may be a comma, tab, semicolon or bar. Empty rows and up to 19 title rows above the header are skipped. A
TSV may have no quoting at all, unless a cell has a line break: lines that look like one broken row are refused.

Of a workbook, the sheet that holds a table is read, or else the one that `split` (`--split`) names. A formula gives its
saved value, and is refused without one. A percentage gives `10%`, a date `1969-07-20`, and an error such as `#N/A` an
empty cell. A cell that is merged over rows belongs to each.
"""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import dropwhile, islice, zip_longest
from typing import IO, Any, NamedTuple

from mechuq.data.columns import KNOWN, RESPONSE_NAMES, ROLES, SOURCE_NAMES, folded, no_column, refuse_repeats
from mechuq.data.example import BadRecord
from mechuq.errors import MechuqError, require_choice

SEPARATORS = ",\t;|"
_FENCE = ["```"]  # the end of a table copied from a chat
_UNSAVED = "(a formula with no saved value)"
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
    """The columns' names, the line after which the records start, and how many names are usual, and less so."""

    line: int
    names: list[str]
    known: tuple[int, int]

    @property
    def width(self) -> int:
        """The number of columns up to the last that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name)


def read_delimited(text: str, usual_separator: str, named: Collection[str], keep_spaces: bool = False) -> list[Any]:
    """The rows under the header, split at the separator that gives the header with the most known names.

    With `keep_spaces`, a space after a separator belongs to its cell, unless the header has such spaces too.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    tops = {
        separator: list(islice(_rows(text, separator), HEADER_WITHIN)) for separator in [usual_separator, *SEPARATORS]
    }
    if not tops[usual_separator]:
        return []
    headers = {separator: _find_header(top, named) for separator, top in tops.items()}
    separator = max(headers, key=lambda separator: (headers[separator].known, len(headers[separator].names) > 1))
    header = headers[separator]
    widest = max((top[0].cells for top in tops.values() if top), key=len)
    _require_header(header, widest)
    skips_spaces = not keep_spaces or f"{separator} " in io.StringIO(text).readlines()[header.line - 1]
    rows = _all_rows(text, separator, header, skipinitialspace=skips_spaces)
    _refuse_broken_rows([row for row in rows if row.line > header.line and row.cells != _FENCE], header, separator)
    return _records_under(header, rows, separator)


def read_workbook(file: IO[bytes], named: Collection[str], title: str | None) -> list[Any]:
    """The records of the sheet with that title, or else of the only one that holds a table."""
    sheets = _sheets(file)
    if not sheets:
        return []
    headers = {title: _find_header(rows, named) for title, rows in sheets.items()}
    if title is None:
        tables = [title for title, rows in sheets.items() if rows[-1].line > headers[title].line]
        title = max(tables or sheets, key=lambda title: headers[title].known)
        least = min(headers[title].known, (0, 2))  # a sheet of notes may have a lone heading such as "Summary"
        if any(least) and len(tables := [repr(table) for table in tables if headers[table].known >= least]) > 1:
            raise MechuqError(
                f"The sheets {' and '.join(tables)} each hold a table: name one with the split option, or keep one."
            )
    require_choice("sheet", title, sheets)
    _require_header(headers[title], sheets[title][0].cells)
    header, known = headers[title], {*KNOWN, *RESPONSE_NAMES, *SOURCE_NAMES, *map(folded, named)}
    for line, cells, _ in sheets[title]:
        if any(cell == _UNSAVED and folded(name) in known for name, cell in zip(header.names, cells, strict=False)):
            raise MechuqError(f"Row {line} has a formula with no saved value: open the workbook and save it again.")
    # A cell beside the table is a note, where in a CSV it would be a text that was split.
    return _records_under(header, [Row(row.line, row.cells[: header.width]) for row in sheets[title]])


def _all_rows(text: str, separator: str, header: Header, **dialect: Any) -> list[Row]:
    """Spreadsheets quote the cells of a TSV. Scripts do not, and their cells may begin or end with a quote."""
    may_be_unquoted = separator == "\t" and '""' not in text  # which only quoting would write
    try:
        rows = list(_rows(text, separator, strict=True, **dialect))
        for row in rows:
            if row.line > header.line and _has_stray_quote(row, separator, len(header.names)):
                raise MechuqError(_open_quote(row.line))
        if not (may_be_unquoted and any(row.error for row in rows)):
            return rows
    except MechuqError:
        if not may_be_unquoted:
            raise
    return list(_rows(text, separator, quoting=csv.QUOTE_NONE, **dialect))


def _refuse_broken_rows(rows: Sequence[Row], header: Header, separator: str) -> None:
    """A line break in a cell without quotes leaves neighbouring lines that have one row's separators between them."""
    roles = [KNOWN.get(folded(name)) for name in header.names]
    has_only_short_texts = roles[0] == "question" and not {"context", "response"} & {*roles}
    if header.width == 1 or any("\n" in cell for row in rows for cell in row.cells):  # then such cells have quotes
        return
    missing, start = 0, 0  # the separators that the row from line `start` still lacks
    for place, (line, cells, error) in enumerate(rows):
        count = len(cells) - 1
        if error or (not count and has_only_short_texts and cells[0].rstrip().endswith("?")):
            missing = 0  # a question may come without its answer
        elif (missing and count == missing) or (place and not count and len(rows[place - 1].cells) >= header.width):
            raise MechuqError(
                f"Lines {start} to {line} look like one row with a line break in a cell: put double quotes around "
                f"such a cell, or give every row its {header.width - 1} {separator!r}."
            )
        elif count < missing:
            missing -= count
        else:
            missing, start = max(header.width - 1 - count, 0), line


def _has_stray_quote(row: Row, separator: str, width: int) -> bool:
    """Whether a quote ran on to a later one, and so took in other cells or rows."""
    if row.error or not any(separator in cell for cell in row.cells):
        return False
    lines = [line for line in separator.join(row.cells).split("\n") if line.strip()]
    is_short = len(row.cells) < width
    are_whole_rows = len(lines) > 1 and all(line.count(separator) == width - 1 for line in lines)
    # Texts often hold commas, and seldom tabs.
    return (is_short or are_whole_rows) if separator == "\t" else (is_short and are_whole_rows)


def _rows(text: str, separator: str, skipinitialspace: bool = True, **dialect: Any) -> Iterator[Row]:
    """The rows that are not empty. A fault of quoting spoils one row, unless it runs over several lines."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skipinitialspace, **dialect)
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


def _sheets(file: IO[bytes]) -> dict[str, list[Row]]:
    """The rows that are not empty, of each sheet that has some."""
    import openpyxl

    try:
        workbook, formulas = (openpyxl.load_workbook(file, data_only=is_shown) for is_shown in (True, False))
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise MechuqError("The file is not an Excel workbook, or is damaged or locked by a password.") from error
    sheets = {}
    for sheet in workbook.worksheets:
        pairs = zip(sheet.iter_rows(), formulas[sheet.title].iter_rows(), strict=True)
        shown = {line: [*map(_shown, *pair)] for line, pair in enumerate(pairs, 1)}
        rows = {line: cells for line, cells in shown.items() if _filled(cells)}
        for merged in sheet.merged_cells.ranges:  # only its first cell holds the value
            for line in rows.keys() & range(merged.min_row + 1, merged.max_row + 1):
                rows[line][merged.min_col - 1] = shown[merged.min_row][merged.min_col - 1]
        if rows:
            sheets[sheet.title] = [Row(*row) for row in rows.items()]
    return sheets


def _shown(cell: Any, written: Any) -> str:
    """Excel stores 10% as 0.1, 0042 as 42, and a date as a time of day."""
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None if written.data_type == "f" and cell.data_type == "n":  # a script wrote it, and nothing computed it
            return _UNSAVED
        case value if value is None or cell.data_type == "e":  # such as the #N/A of a lookup that found nothing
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


def _find_header(rows: Sequence[Row], named: Collection[str]) -> Header:
    """The row, among a table's first ones, that has the most known (or `named`) column names."""
    top = [Row(row.line, [cell.strip() for cell in row.cells]) for row in rows[:HEADER_WITHIN]]
    if top and all(_is_dpr(row.cells) for row in top):
        return Header(0, DPR_COLUMNS, (len(DPR_COLUMNS), 0))
    untitled = list(dropwhile(lambda row: len(_filled(row.cells)) < 3, top))
    if untitled and _is_mmlu(untitled):
        return Header(untitled[0].line - 1, MMLU_COLUMNS, (len(MMLU_COLUMNS), 0))
    usual, vague = {*KNOWN, *map(folded, named)}, {*RESPONSE_NAMES, *SOURCE_NAMES}
    candidates = []
    for line, cells, _ in top:
        names = {*map(folded, cells)}
        candidates.append(Header(line, cells, (len(names & usual), len(names & vague))))
    best = max(candidates, key=lambda header: header.known, default=Header(0, [], (0, 0)))
    return _under_title(best, candidates, named)


def _require_header(header: Header, first_row: Iterable[str]) -> None:
    if not any(header.known):
        raise no_column("No header names a question column", first_row)
    refuse_repeats(header.names)


def _records_under(header: Header, rows: Iterable[Row], separator: str = ",") -> list[Any]:
    """A record for each row, or a `BadRecord`."""
    names, width = header.names, header.width
    records: list[Any] = []
    for line, cells, error in rows:
        # Files joined end to end repeat the header, with its byte order mark, and so do cells that are merged with it.
        repeated = [name == cell.strip('\ufeff" ') for name, cell in zip_longest(names, cells, fillvalue="") if name]
        if line <= header.line or 2 * sum(repeated) > len(repeated) or cells == _FENCE:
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
