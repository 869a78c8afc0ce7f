"""Rejection curves."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import GREY, series_of
from mechuq.evaluation import metrics
from mechuq.evaluation.comparison import compared_rows
from mechuq.evaluation.heldout import labels, raw_scores
from mechuq.plots.ranking import leading_methods
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run

_POINTS = 200


def rejection_curves(
    run: Run | Iterable[Run], methods: Iterable[str] | None = None, **style: Unpack[Style]
) -> go.Figure:
    """The accuracy of the answers kept, as those with the highest scores are rejected. By default the best four."""
    chosen = None if methods is None else list(methods)
    return draw(of_runs(run, lambda one: numbers(one, chosen)), Look.of(**style))


def numbers(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    chosen = leading_methods(run, methods, 4)
    scores, judged = [raw_scores(run, method) for method in chosen], compared_rows(run)
    rows = np.all([judged[method][0] for method in chosen], axis=0)
    curves = [
        metrics.rejection_curve(labels(run).wrong[rows], score[rows]).assign(method=method)
        for method, score in zip(chosen, scores, strict=True)
    ]
    return pd.concat([curve.iloc[:: 1 + rows.sum() // _POINTS] for curve in curves], ignore_index=True)


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    panels, markers = Panels(look, titles), series_of(table["method"])
    colours = [marker["color"] for marker in markers.values()]
    for panel, part in enumerate(parts):
        for method, rows in part.groupby("method", sort=False):
            is_reused = colours.index(markers[method]["color"]) < list(markers).index(method)
            line = {"color": markers[method]["color"], "width": 1.3, "dash": "6px,2px" if is_reused else "solid"}
            panels.add(panel, look.name(method), x=rows["rejected"], y=rows["accuracy"], mode="lines", line=line)
    for panel, part in enumerate(parts):
        rows = part.drop_duplicates("rejected")
        for column, name, dash in (("oracle", "Best possible", "1px,2px"), ("random", "Random", "4px,3px")):
            line = {"color": GREY, "dash": dash, "width": 1}
            panels.add(panel, name, x=rows["rejected"], y=rows[column], mode="lines", line=line)
        panels.xs[panel] |= {"range": [0, 1]}
    panels.share_y([1, *table["accuracy"], *table["random"]], zeroline=False)
    return panels.figure("Share of answers rejected", "Accuracy of the rest")
