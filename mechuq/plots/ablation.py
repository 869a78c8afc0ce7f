"""What the DUD probe loses without a module or a third of the layers (DUD, Table 3)."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import padded
from mechuq.drawing.style import INK, MODULE_COLOURS
from mechuq.plots.style import Rows, by_run, of_runs
from mechuq.runs import Run

_COLOURS = {"attention only": MODULE_COLOURS["attention"], "MLP only": MODULE_COLOURS["mlp"]}


def ablations(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The paired change in AUROC, with its 95% interval."""
    return draw(of_runs(run, lambda one: evaluation.ablations(one, method, progress=False)), Look.of(**style))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    order = table["features"].unique().tolist()[1:]
    panels = Rows(look, titles, order, [order] * len(parts), pitch=15)
    for panel, part in enumerate(parts):
        for colour, rows in part.iloc[1:].groupby(part["features"].map(_COLOURS).fillna(INK)):
            panels.points(panel, rows, ["features", "change", "low", "high"], colour)
        panels.guide(panel, x0=0, x1=0)
        panels.xs[panel]["range"] = padded(table[["change", "low", "high"]])
    return panels.drawn([f"Change from an AUROC of {part['auroc'].iloc[0]:.2f}" for part in parts], "Features")
