"""AUROC and ECE against FLUE's numbers of layers and samples (FLUE, Figure 4)."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq import evaluation
from mechuq.plots.style import series, styled
from mechuq.store import Run


def sweeps(run: Run, method: str | None = None) -> go.Figure:
    """For the mean token uncertainty. Every swept block ends where the run's own does."""
    return draw(evaluation.sweeps(run, method))


def draw(table: pd.DataFrame) -> go.Figure:
    figure = make_subplots(2, 2, shared_xaxes=True, shared_yaxes=True, horizontal_spacing=0.05, vertical_spacing=0.06)
    for column, (parameter, curve) in enumerate(table.groupby("parameter"), 1):
        for row, metric in enumerate(("auroc", "ece"), 1):
            look = {"marker": series(row - 1), "line_color": series(row - 1)["color"], "mode": "lines+markers"}
            figure.add_scatter(x=curve["value"], y=curve[metric], name=metric.upper(), row=row, col=column, **look)
            figure.update_yaxes(title=metric.upper(), row=row, col=1)
        figure.update_xaxes(title=f"Number of {parameter}", row=2, col=column)
    figure.update_yaxes(rangemode="tozero", row=2)
    return styled(figure, height=340, showlegend=False)
