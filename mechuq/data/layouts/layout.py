"""What a known layout is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mechuq.data.columns import folded

Record = Mapping[str, Any]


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


def fold_keys(record: Record) -> Record:
    """The same record, spelt alike whether it came from the official file or from the hub."""
    return {folded(key): value for key, value in record.items()}


def most(found: Sequence[Any]) -> bool:
    """Whether at least half are true. A few bad records do not hide a layout."""
    return any(found) and 2 * sum(map(bool, found)) >= len(found)
