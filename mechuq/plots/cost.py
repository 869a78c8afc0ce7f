"""Time against AUROC (FLUE, Table 3)."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.errors import MechuqError
from mechuq.evaluation import evaluate
from mechuq.plots.style import GREY, INK, SERIES, all_plain, plain, styled
from mechuq.store import Run

_LINE = 15  # pixels that a label needs


def cost_against_auroc(run: Run) -> go.Figure:
    """Each method's seconds per answer, with all the shared work that it needs. A hollow point is from a subset."""
    return draw(evaluate(run, progress=False))


def draw(table: pd.DataFrame) -> go.Figure:
    table = table.dropna(subset=["auroc", "seconds_per_answer"]).sort_values("auroc")
    if table.empty:
        raise MechuqError("No method has both an AUROC and a measured time.")
    seconds = table["seconds_per_answer"]
    marker = {"size": 8, "color": SERIES[0], "symbol": np.where(table["subset"], "circle-open", "circle")}
    figure = go.Figure(
        go.Scatter(x=seconds, y=table["auroc"], text=all_plain(table["method"]), mode="markers", marker=marker)
    )

    # Many methods cost nearly the same, so the names stand in a column, each tied to its point.
    low, high = table["auroc"].min() - 0.02, table["auroc"].max() + 0.02
    heights = np.linspace(low, high, 2 * len(table) + 1)[1::2]
    left, right = seconds.min() / 1.4, seconds.max() * 1.4
    for row, height in zip(table.itertuples(), heights, strict=True):
        tie = {"x": [row.seconds_per_answer, right / 1.2, right], "y": [row.auroc, row.auroc, height]}
        figure.add_scatter(**tie, mode="lines", line={"color": GREY, "width": 0.4}, hoverinfo="skip")
        font = {"size": 12, "color": INK}
        figure.add_annotation(
            x=1, xref="paper", xanchor="left", y=height, text=plain(row.method), showarrow=False, font=font
        )
    ticks = [step * 10.0**power for power in range(-4, 4) for step in (1, 2, 5)]
    return styled(
        figure,
        height=max(260, 80 + _LINE * len(table)),
        showlegend=False,
        margin_r=min(220, 10 + 6.5 * table["method"].str.len().max()),
        xaxis={
            "title": "Seconds per answer",
            "type": "log",
            "range": np.log10([left, right]),
            "tickvals": ticks,
            "tickformat": "~g",
        },
        yaxis={"title": "AUROC", "range": [low, high], "showgrid": False},
    )
