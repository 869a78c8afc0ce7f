"""Rejection curves."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.evaluation import metrics
from mechuq.evaluation.comparison import compared_rows
from mechuq.evaluation.heldout import labels, raw_scores
from mechuq.plots.ranking import leading_methods
from mechuq.plots.style import GREY, plain, series, styled
from mechuq.store import Run

_POINTS = 200


def rejection_curves(run: Run, methods: Iterable[str] | None = None) -> go.Figure:
    """The accuracy of the answers kept, as those with the highest scores are rejected. By default the best four."""
    return draw(numbers(run, methods))


def numbers(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    chosen = leading_methods(run, methods, 4)
    scores, judged = [raw_scores(run, method) for method in chosen], compared_rows(run)
    rows = np.all([judged[method][0] for method in chosen], axis=0)
    curves = [
        metrics.rejection_curve(labels(run).wrong[rows], score[rows]).assign(method=method)
        for method, score in zip(chosen, scores, strict=True)
    ]
    return pd.concat([curve.iloc[:: 1 + rows.sum() // _POINTS] for curve in curves], ignore_index=True)


def draw(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for index, (method, curve) in enumerate(table.groupby("method", sort=False)):
        line = {"color": series(index)["color"], "width": 1.8}
        figure.add_scatter(x=curve["rejected"], y=curve["accuracy"], name=plain(method), mode="lines", line=line)
    for name, dash in (("oracle", "dot"), ("random", "dash")):
        line = {"color": GREY, "dash": dash, "width": 1}
        figure.add_scatter(x=curve["rejected"], y=curve[name], name=name, mode="lines", line=line)
    return styled(
        figure,
        height=360,
        xaxis={"title": "Share of answers rejected", "range": [0, 1]},
        yaxis={"title": "Accuracy of the rest", "range": [0, 1.02]},
    )
