"""Paired differences in AUROC: one method's lead over the others, and what DUD and FLUE add to the likelihoods."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import padded
from mechuq.drawing.style import GREY, RIGHT, WRONG
from mechuq.plots.style import Rows, by_run, of_runs
from mechuq.runs import Run

_SIDES = {1: ("Above 0", RIGHT, "diamond"), 0: ("Can't tell", GREY, "circle"), -1: ("Below 0", WRONG, "square")}


def leads(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The AUROC of `combined`, or of another method, minus each rival's, with its 95% interval."""
    return draw_leads(of_runs(run, lambda one: evaluation.leads(one, method)), Look.of(**style))


def added_value(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """The change in AUROC when DUD's or FLUE's features join the likelihoods, with its 95% interval."""
    return draw_added(of_runs(run, evaluation.added_value), Look.of(**style))


def draw_leads(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    order = table.groupby("other")["difference"].mean().sort_values(kind="stable").index.tolist()
    panels = _differences(look, titles, parts, "other", order)
    return panels.drawn([f"{look.name(part['method'].iloc[0])}'s lead in AUROC" for part in parts], "Rival")


def draw_added(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    """One run has a row for each method. Several have a panel for each method, and a row each."""
    if "run" not in table:
        panels = _differences(look, [""], [table], "method", table["method"].tolist())
        return panels.drawn("AUROC added to the likelihoods", "Features")
    methods, parts = zip(*table.groupby("method", sort=False), strict=True)
    panels = _differences(look, [*map(look.name, methods)], parts, "run", table["run"].unique().tolist())
    return panels.drawn("AUROC added", "Run")


def _differences(look: Look, titles: list[str], parts: Sequence[pd.DataFrame], row: str, order: list[str]) -> Rows:
    panels = Rows(look, titles, order, [part[row] for part in parts])
    scale = padded([0, *pd.concat(parts)[["difference", "low", "high"]].to_numpy().flat])
    for name, colour, symbol in _SIDES.values():
        panels.key(name, colour, symbol)
    for panel, part in enumerate(parts):
        for side, rows in part.groupby(np.select([part["low"] > 0, part["high"] < 0], [1, -1], 0)):
            panels.points(panel, rows, [row, "difference", "low", "high"], *_SIDES[side][1:])
        panels.guide(panel, x0=0, x1=0)
        panels.xs[panel]["range"] = scale
    return panels
