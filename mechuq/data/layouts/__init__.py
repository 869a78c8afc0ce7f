"""The layouts of public datasets and of other tools' logs."""

from collections.abc import Collection, Sequence

from mechuq.data.faults import blaming
from mechuq.data.layouts import harness, logs, long_answers, questions, tasks
from mechuq.data.layouts.layout import Layout, Record, fold_keys, most

LAYOUTS = [*long_answers.LAYOUTS, *harness.LAYOUTS, *logs.LAYOUTS, *questions.LAYOUTS, *tasks.LAYOUTS]
OWN_TABLE = Layout("", is_open=True)

__all__ = ["LAYOUTS", "OWN_TABLE", "Layout", "Record", "find_layout", "fold_keys"]


def find_layout(records: Sequence[Record], named_roles: Collection[str]) -> Layout:
    """The layout of records with folded keys, for which the user has named the columns of some roles."""
    for layout in LAYOUTS:
        if layout.gives_way and not layout.columns.keys().isdisjoint(named_roles):
            continue
        keys = set(layout.keys.split())
        if most([record.keys() >= keys for record in records]):
            whole_first = sorted(records, key=lambda record: not record.keys() >= keys)
            with blaming("The data"):
                if layout.fits(whole_first):
                    return layout
    return OWN_TABLE
