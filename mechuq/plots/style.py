"""What the figures of runs share: a panel for each run, a named row for each method, and phrases for captions.

A figure of your own gets the same look from `styled`, `plain` and `SERIES`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import INK, SERIES, SMALL, Look, all_plain, plain, styled, whiskers
from mechuq.drawing.panels import Panels
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.runs import Run

__all__ = ["SERIES", "Rows", "between", "by_run", "listed", "of_runs", "plain", "share", "styled"]

_LEAST_HEIGHT = 44  # for the title of the rows


def of_runs(runs: Run | Iterable[Run], numbers: Callable[[Run], pd.DataFrame]) -> pd.DataFrame:
    """One run's numbers, or those of several with a column `run`, by which they are drawn as panels."""
    found = as_runs(runs)
    if len(found) == 1:
        return numbers(found[0])
    named = zip(found, run_names(found), strict=True)
    return pd.concat([numbers(run).assign(run=name) for run, name in named], ignore_index=True)


def by_run(table: pd.DataFrame, look: Look) -> tuple[list[str], list[pd.DataFrame]]:
    """The title and the rows of each panel."""
    if "run" not in table:
        return [""], [table]
    groups = list(table.groupby("run", sort=False))
    return [look.name(name) for name, _ in groups], [rows for _, rows in groups]


def by_run_and_method(table: pd.DataFrame, look: Look) -> tuple[list[str], list[pd.DataFrame]]:
    """As `by_run`, for a table that may name the method that it is `of`, and each run's `model`."""
    if "of" not in table:
        return by_run(table, look)
    groups = list(table.groupby(["run", "of"], sort=False))
    return [f"{run_name(rows, look)}: {look.name(of)}" for (_, of), rows in groups], [rows for _, rows in groups]


def run_name(rows: pd.DataFrame, look: Look) -> str:
    """With the size of its `model`, or else that model's name, if the rows have one and the name does not say it."""
    name = look.name(rows["run"].iloc[0])
    model = rows["model"].iloc[0].rpartition("/")[2] if "model" in rows else ""
    size = found[0] if (found := re.search(r"\b\d+(\.\d+)?[MB]\b", model, re.IGNORECASE)) else model
    return name if size in name else f"{name}, {size}"


class Rows(Panels):
    """Panels with a named row for each method or run, in which a value is a point with its interval.

    `order` has every row from the top down, and `present` each panel's own. A line of panels shares its rows.
    """

    def __init__(
        self,
        look: Look,
        titles: Sequence[str],
        order: Sequence[str],
        present: Sequence[Iterable[str]],
        narrowest: float = 95,
        pitch: float = 12,
        **options: Any,
    ) -> None:
        room = 0.4 * look.column
        broken = {
            row: [line for part in look.name(row).split("\n") for line in look.lines(part, room)] for row in order
        }
        widest = max(look.measure(line) for lines in broken.values() for line in lines)
        super().__init__(look, titles, narrowest, widest, **options)
        self._middles: list[dict[str, float]] = []
        self._heights: list[float] = []
        for line in self.lines:
            wanted = {row for panel in line for row in present[panel]}
            rows = [row for row in order if row in wanted]
            sizes = np.array([max(pitch, 1.3 * SMALL * len(broken[row]) - 1) for row in rows])
            self._heights.append(max(sizes.sum() + 4, _LEAST_HEIGHT))
            middles = (sizes.cumsum() - sizes / 2 + 2) * self._heights[-1] / (sizes.sum() + 4)
            for panel in line:
                self._middles.append(dict(zip(rows, middles, strict=True)))
                texts = ["<br>".join(all_plain(broken[row])) for row in rows]
                self.ys[panel] = {"tickvals": middles, "ticktext": texts, "range": [self._heights[-1], 0]}
                self.ys[panel] |= {"zeroline": False}
                self.xs[panel] = {"zeroline": False, "showgrid": False}

    def points(
        self,
        panel: int,
        table: pd.DataFrame,
        columns: Sequence[str],
        colour: str = INK,
        symbol: str = "circle",
        shift: float = 0,
        **trace: Any,
    ) -> None:
        """`columns` name the row, the value, and any ends of its interval. Points from a `subset` are hollow."""
        rows, values, *ends = (table[name] for name in columns)
        hollow = table["subset"] if "subset" in table else np.zeros(len(table), bool)
        self.add(
            panel,
            x=values.tolist(),
            y=[self._middles[panel][row] + shift for row in rows],
            text=all_plain(self.look.name(row).replace("\n", " ") for row in rows),
            hovertemplate="%{text}: %{x:.3f}<extra></extra>",
            mode="markers",
            marker={"size": 5.5, "symbol": symbol, "color": np.where(hollow, "white", colour).tolist()}
            | {"line": {"color": colour, "width": 1}},
            error_x=whiskers(values, *ends) | {"color": colour} if ends else None,
            **trace,
        )

    def middle(self, panel: int, row: str) -> float:
        return self._middles[panel][row]

    def key(self, name: str, colour: str, symbol: str = "circle") -> None:
        """An entry of the legend alone."""
        self.add(0, name, x=[None], y=[None], mode="markers", marker={"size": 7, "color": colour, "symbol": symbol})

    def drawn(self, x_title: str | Sequence[str], y_title: str) -> go.Figure:
        return self.figure(x_title, y_title, self._heights)


def between(values: pd.Series, form: str = ".2f") -> str:
    """Such as "between 0.61 and 0.78", or the one number that they all have."""
    low, high = (format(end, form).replace("-", "−") for end in (values.min(), values.max()))
    return low if low == high else f"between {low} and {high}"


def share(count: int, total: int, things: str = "run") -> str:
    """Such as "2 of the 7 runs", "all 7 runs" or "neither run"."""
    if total == 1:
        return f"the one {things}" if count else f"no {things}"
    if total == 2 and count != 1:
        return f"both {things}s" if count else f"neither {things}"
    return f"all {total} {things}s" if count == total else f"{count or 'none'} of the {total} {things}s"


def joined(phrases: Iterable[str]) -> str:
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def listed(names: Iterable[str], look: Look) -> str:
    return joined(in_a_sentence(name, look) for name in names)


def in_a_sentence(name: str, look: Look) -> str:
    """Such as "TriviaQA (1.7B)", since a comma would read as the end of the name."""
    first, _, rest = look.name(name).partition(", ")
    return f"{first} ({rest})" if rest else first
