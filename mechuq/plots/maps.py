"""Heat maps of AUROC: of probes carried between runs (DUD, Figure 5; Tables 10 and 11), and of methods by run."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import COLOUR_BAR, INK, LINE, SMALL, colour_bar
from mechuq.errors import MechuqError
from mechuq.plots.comparison import best_first, leaders
from mechuq.plots.style import share, span
from mechuq.runs import Run

# Light enough throughout for black numbers.
_PALE_TO_GREEN = [[0, "#f4f4f4"], [0.4, "#d3ecd4"], [1, "#2fb388"]]


def transfer_maps(runs: Iterable[Run], methods: Sequence[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """A map of AUROC for each probe. Rows are the training runs, and columns the test runs."""
    return draw_transfer(evaluation.transfer(runs, methods, progress=False), Look.of(**style))


def draw_transfer(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    if table.empty:
        raise MechuqError("These runs have no trained method in common.")
    names = table["train"].unique()
    grids = {
        method: rows.pivot(index="train", columns="test", values="auroc").reindex(index=names, columns=names)
        for method, rows in table.groupby("method", sort=False)
    }
    return _maps(grids, "Tested on", "Trained on", look)


def say_transfer(table: pd.DataFrame, look: Look) -> str:
    is_own = table["train"] == table["test"]
    both = table[~is_own].merge(table[is_own], on=["method", "test"], suffixes=("", "_own"))
    both = both.dropna(subset=["auroc", "auroc_own"])
    if both.empty:
        return "No probe could be trained on one run and tested on another."
    means = both.groupby("method")[["auroc", "auroc_own"]].mean()
    best, change = means["auroc"].idxmax(), means["auroc"] - means["auroc_own"]
    return (
        f"Trained on another run, a probe's mean AUROC changes by {span(change, '+.2f')}. "
        f"{look.name(best)} is then the best, with {means['auroc'][best]:.2f}."
    )


def draw_overview(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    grid = table.pivot(index="method", columns="run", values="auroc")
    return _maps({"": grid.loc[best_first(table, "auroc"), table["run"].unique()]}, "Run", "Method", look)


def say_overview(table: pd.DataFrame, look: Look) -> str:
    firsts = leaders(table)["method"].value_counts(sort=False).sort_values(ascending=False, kind="stable")
    held = table[table["method"] == firsts.index[0]]
    found = f"{look.name(firsts.index[0])} comes first most often, on {share(firsts.iloc[0], len(held))} with it."
    papers = table[table["method"].isin(["dud", "dud_gradient", "flue", "sequence_probability"])]
    spans = [f"{look.name(method)} has {span(rows['auroc'])}" for method, rows in papers.groupby("method")]
    return f"{found} {'; '.join(spans)}." if spans else found


def _maps(grids: dict[str, pd.DataFrame], x_title: str, y_title: str, look: Look) -> go.Figure:
    """The grids have the same rows and columns."""
    first, room, cell = next(iter(grids.values())), 0.4 * look.column, look.measure("0.00") + 4
    rows, columns = ([look.name(name) for name in names] for names in (first.index, first.columns))
    left, lines_down = _extent(rows, room, look)
    panels = Panels(look, [*map(look.name, grids)], max(cell * len(columns), 80), left + 3, COLOUR_BAR, gap=10)
    width = panels.panel_width / len(columns)
    is_upright = max(map(look.measure, columns)) + 4 <= width
    column_room = room if width >= 2 * LINE else 2 * room  # narrow columns have no room for a second line
    below = LINE if is_upright else _extent(columns, column_room, look)[0] + 4
    bare = {"showline": False, "ticks": "", "ticklabelstandoff": 3, "showgrid": False, "zeroline": False}
    numbers = {"texttemplate": "%{z:.2f}", "textfont": {"size": SMALL, "color": INK}} if width >= cell else {}
    for panel, grid in enumerate(grids.values()):
        panels.add(panel, type="heatmap", z=grid.to_numpy(), coloraxis="coloraxis", hoverongaps=False, **numbers)
        panels.xs[panel] = bare | _ticks(columns, column_room, look) | {"tickangle": 0 if is_upright else -90}
        panels.ys[panel] = bare | _ticks(rows, room, look) | {"range": [len(rows) - 0.5, -0.5]}
    height = max(64, len(rows) * max(LINE * lines_down, 18 if len(rows) < 10 else 0))
    bar = colour_bar("AUROC") | {"lenmode": "pixels", "len": min(150, panels.down * height + 20)}
    scale = {"colorscale": _PALE_TO_GREEN, "cmin": 0.5, "cmax": 1, "colorbar": bar}
    return panels.figure(x_title, y_title, height, below, coloraxis=scale)


def _extent(names: Sequence[str], room: float, look: Look) -> tuple[float, int]:
    """The longest line of the names, and the most lines that one takes."""
    broken = [look.lines(name, room) for name in names]
    return max(look.measure(line) for lines in broken for line in lines), max(map(len, broken))


def _ticks(names: Sequence[str], room: float, look: Look) -> dict[str, list]:
    return {"tickvals": list(range(len(names))), "ticktext": [look.wrapped(name, room) for name in names]}
