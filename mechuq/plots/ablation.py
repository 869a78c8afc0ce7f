"""What the DUD probe loses without a module or a third of the layers (DUD, Table 3)."""

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.plots.style import INK, MODULE_COLOURS, styled, whiskers
from mechuq.store import Run

_COLOURS = {"attention only": MODULE_COLOURS["attention"], "MLP only": MODULE_COLOURS["mlp"]}


def ablations(run: Run, method: str | None = None) -> go.Figure:
    """The paired change in AUROC, with its 95% interval."""
    return draw(evaluation.ablations(run, method, progress=False))


def draw(table: pd.DataFrame) -> go.Figure:
    whole, table = table["auroc"].iloc[0], table.iloc[1:]
    points = go.Scatter(
        x=table["change"],
        y=table["features"],
        mode="markers",
        marker={"size": 8, "color": [_COLOURS.get(name, INK) for name in table["features"]]},
        error_x=whiskers(table["change"], table["low"], table["high"]) | {"color": INK},
    )
    title = f"Change from an AUROC of {whole:.3f}"
    return styled(go.Figure(points), height=220, xaxis_title=title, yaxis={"autorange": "reversed"})
