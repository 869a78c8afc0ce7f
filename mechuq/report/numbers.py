"""All that a report shows, as tables with a column `run`. They hold no text of a dataset, so they can be published."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd


@dataclass(frozen=True)
class Numbers:
    """A table for each kind of analysis. Where a run can have several of a kind, the column `of` names the method."""

    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable[tuple[str, pd.DataFrame]]) -> "Numbers":
        """From pairs of a kind and some of its rows."""
        by_kind: dict[str, list[pd.DataFrame]] = {}
        for kind, table in parts:
            if len(table):
                by_kind.setdefault(kind, []).append(table)
        return cls({kind: pd.concat(by_kind[kind], ignore_index=True) for kind in sorted(by_kind)})

    @property
    def runs(self) -> list[str]:
        return self.table("runs")["run"].tolist()

    def table(self, kind: str, runs: Iterable[str] | None = None) -> pd.DataFrame:
        """Without rows, if no run has that analysis."""
        table = self.tables.get(kind, pd.DataFrame({"run": []}))
        return table if runs is None else table[table["run"].isin(list(runs))].reset_index(drop=True)

    def of_run(self, kind: str, run: str) -> dict[str, pd.DataFrame]:
        """By method, or under "" where the kind has none."""
        table = self.table(kind, [run]).drop(columns="run")
        if "of" not in table:
            return {"": table} if len(table) else {}
        return {of: rows.drop(columns="of").reset_index(drop=True) for of, rows in table.groupby("of", sort=False)}

    def ordered(self, runs: Sequence[str]) -> "Numbers":
        """These runs alone, in this order, which then does not depend on when each was measured."""
        place = {name: index for index, name in enumerate(runs)}

        def in_order(table: pd.DataFrame) -> pd.DataFrame:
            keys = [name for name in ("train", "run") if name in table]
            kept = table[table[keys].isin(place.keys()).all(axis=1)]
            return kept.sort_values(keys, key=lambda names: names.map(place), kind="stable")

        return Numbers.of((kind, in_order(table)) for kind, table in self.tables.items())
