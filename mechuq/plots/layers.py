"""AUROC by layer and module (DUD, Figures 3 and 7 to 9)."""

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.plots.style import GREY, MODULE_COLOURS, MODULE_NAMES, SYMBOLS, band, styled
from mechuq.store import Run


def layer_auroc(run: Run, method: str | None = None) -> go.Figure:
    """How well each site's score alone finds wrong answers. The band is one standard deviation over the folds."""
    return draw(evaluation.layer_auroc(run, method))


def draw(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for symbol, (module, curve) in zip(SYMBOLS, table.groupby("module"), strict=False):
        colour = MODULE_COLOURS[module]
        figure.add_trace(band(curve["layer"], curve["auroc"], curve["spread"], colour, legendgroup=module))
        figure.add_scatter(
            x=curve["layer"],
            y=curve["auroc"],
            name=MODULE_NAMES[module],
            legendgroup=module,
            mode="lines+markers",
            line={"color": colour, "width": 1.6},
            marker={"size": 5, "symbol": symbol},
        )
    figure.add_hline(0.5, line={"color": GREY, "dash": "dash", "width": 1})
    return styled(figure, xaxis={"title": "Layer", "zeroline": False}, yaxis_title="AUROC")
