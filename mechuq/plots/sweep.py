"""AUROC and ECE against FLUE's numbers of layers and samples (FLUE, Figure 4)."""

from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels, padded
from mechuq.drawing.style import curve, series
from mechuq.runs import Run


def sweeps(run: Run, method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """For the mean token uncertainty. Every swept block ends where the run's own does."""
    return draw(evaluation.sweeps(run, method), Look.of(**style))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    panels = Panels(look, [""] * 4, narrowest=60, left=32, most_across=2)
    cells: list[tuple[str, str]] = []
    for index, (metric, scale) in enumerate({"auroc": table["auroc"], "ece": [0, *table["ece"]]}.items()):
        for parameter, rows in table.groupby("parameter"):
            panels.add(len(cells), **curve(rows["value"], rows[metric], series(index)))
            panels.ys[len(cells)] |= {"range": padded(scale, 0.1), "nticks": 5}
            panels.xs[len(cells)] |= {"tickmode": "linear", "dtick": 1 + (rows["value"].max() - 1) // 5}
            cells.append((f"Number of {parameter}", metric.upper()))
    x_titles, y_titles = zip(*cells, strict=True)
    return panels.figure(x_titles, y_titles, 85)
