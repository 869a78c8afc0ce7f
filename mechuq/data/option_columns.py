"""Options that have a column each, such as A, B, C and D."""

from collections.abc import Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

from mechuq.data import cells
from mechuq.data.columns import folded, spellings_of
from mechuq.data.layouts import Record
from mechuq.data.options import names_an_option
from mechuq.errors import MechuqError

OPTION_PREFIXES = ["option", "choice", "answer", ""]
OPTION_SUFFIXES = [ascii_lowercase, [str(number) for number in range(26)], [str(number) for number in range(1, 27)]]


def find_option_columns(free: Sequence[str]) -> list[list[str]]:
    """A run of two columns or more, such as A, B, C or option_1, option_2."""
    for prefix in OPTION_PREFIXES:
        # answer_1 and answer_2 are more often two references.
        for suffixes in OPTION_SUFFIXES[:1] if prefix in ("answer", "") else OPTION_SUFFIXES:
            run = []
            for suffix in suffixes:
                if not (spellings := spellings_of(free, [prefix + suffix])):
                    break
                run.append(spellings)
            if len(run) > 1:
                return run
    return []


def are_options(records: Sequence[Record], option_columns: Sequence[Sequence[str]], answer: Sequence[str]) -> bool:
    """Columns a and b may be anything, so the answers must name them."""
    if folded(option_columns[0][0]).startswith(("option", "choice")):
        return True
    named = []
    for record in records:
        with suppress(MechuqError):
            options = [cells.text(value_of(record, spellings)) for spellings in option_columns]
            if any(options) and not cells.is_blank(value_of(record, answer)):
                named.append(names_an_option(value_of(record, answer), options))
    return 2 * sum(named) >= len(named) if named else len(option_columns) > 2


def value_of(record: Record, spellings: Sequence[str]) -> Any:
    """A record's cell in a column, however it spells the name."""
    return next((record[column] for column in spellings if column in record), None)
