"""The reliability diagram."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import curve, series_of
from mechuq.evaluation import held_out, metrics
from mechuq.evaluation.comparison import compared_rows
from mechuq.evaluation.heldout import labels
from mechuq.plots.ranking import leading_methods
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run


def reliability(run: Run | Iterable[Run], methods: Iterable[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """Accuracy against 1 - risk in ten bins, for the best three methods by default. Larger points hold more answers."""
    chosen = None if methods is None else list(methods)
    return draw(of_runs(run, lambda one: numbers(one, chosen)), Look.of(**style))


def numbers(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    tables, judged = [], compared_rows(run)
    for method in leading_methods(run, methods, 3):
        risk, rows = held_out(run, method).risk, judged[method][0]
        tables.append(metrics.reliability(labels(run).wrong[rows], risk[rows]).assign(method=method))
    return pd.concat(tables, ignore_index=True)


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    panels, markers = Panels(look, titles), series_of(table["method"])
    for panel, part in enumerate(parts):
        for method, bins in part.groupby("method", sort=False):
            marker = markers[method] | {"size": 3 + 10 * np.sqrt(bins["n"] / bins["n"].sum())}
            counts = [f"n = {count}" for count in bins["n"]]
            panels.add(panel, look.name(method), **curve(bins["confidence"], bins["accuracy"], marker), text=counts)
        panels.guide(panel, x0=0, y0=0, x1=1, y1=1)
        panels.xs[panel] |= {"range": [-0.05, 1.05], "zeroline": False}
    panels.share_y([0, 1], zeroline=False)
    return panels.figure("Predicted chance of being right", "Share that was right")
