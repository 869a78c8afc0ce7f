"""The reliability diagram."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.evaluation import held_out, metrics
from mechuq.evaluation.comparison import compared_rows
from mechuq.evaluation.heldout import labels
from mechuq.plots.ranking import leading_methods
from mechuq.plots.style import GREY, plain, series, styled
from mechuq.store import Run


def reliability(run: Run, methods: Iterable[str] | None = None) -> go.Figure:
    """Accuracy against 1 - risk in ten bins, for the best three methods by default. Larger points hold more answers."""
    return draw(numbers(run, methods))


def numbers(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    tables, judged = [], compared_rows(run)
    for method in leading_methods(run, methods, 3):
        risk, rows = held_out(run, method).risk, judged[method][0]
        tables.append(metrics.reliability(labels(run).wrong[rows], risk[rows]).assign(method=method))
    return pd.concat(tables, ignore_index=True)


def draw(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for index, (method, bins) in enumerate(table.groupby("method", sort=False)):
        figure.add_scatter(
            x=bins["confidence"],
            y=bins["accuracy"],
            name=plain(method),
            text=[f"n = {count}" for count in bins["n"]],
            mode="lines+markers",
            line={"width": 1, "color": series(index)["color"]},
            marker=series(index) | {"size": 4 + 14 * np.sqrt(bins["n"] / bins["n"].sum())},
        )
    figure.add_shape(type="line", x0=0, y0=0, x1=1, y1=1, line={"color": GREY, "dash": "dash", "width": 1})
    axis = {"range": [-0.03, 1.03], "zeroline": False}
    return styled(
        figure,
        height=360,
        showlegend=True,
        xaxis=axis | {"title": "Predicted chance of being right"},
        yaxis=axis | {"title": "Share that was right"},
    )
