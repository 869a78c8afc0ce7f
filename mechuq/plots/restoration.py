"""Restoration curves of right and wrong answers (DUD, Figures 2 and 6)."""

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.errors import require_choice
from mechuq.evaluation.profiles import dud_method
from mechuq.plots.style import GREY, MODULE_COLOURS, MODULE_NAMES, band, styled
from mechuq.store import Run


def restoration_curves(run: Run, method: str | None = None, statistic: str = "mean") -> go.Figure:
    """The "mean" score at each layer with its standard error, or the "median". The inset enlarges the middle."""
    require_choice("statistic", statistic, ("mean", "median"))
    return draw(numbers(run, method), statistic)


def numbers(run: Run, method: str | None = None) -> pd.DataFrame:
    is_gradient = run.methods[dud_method(run, method)].kind == "dud_gradient"
    quantity = "Change in log-probability" if is_gradient else "Restoration score"
    return evaluation.restoration_curves(run, method).assign(quantity=quantity)


def draw(table: pd.DataFrame, statistic: str = "mean") -> go.Figure:
    figure, top_layer = go.Figure(), int(table["layer"].max())
    first, last = round(0.2 * top_layer), round(0.7 * top_layer)
    for (module, answers), curve in table.groupby(["module", "answers"]):
        colour = MODULE_COLOURS[module]
        name = f"{MODULE_NAMES[module]}, {answers}"
        line = {"color": colour, "width": 1.8, "dash": "dot" if answers == "wrong" else "solid"}
        common = {"mode": "lines", "line": line, "name": name, "legendgroup": name}
        if statistic == "mean":
            figure.add_trace(band(curve["layer"], curve["mean"], curve["error"], colour, legendgroup=name))
        figure.add_scatter(x=curve["layer"], y=curve[statistic], **common)
        middle = curve[curve["layer"].between(first, last)]
        figure.add_scatter(x=middle["layer"], y=middle[statistic], xaxis="x2", yaxis="y2", showlegend=False, **common)

    # The inset takes the upper right, so the axis leaves that corner free of curves.
    error = table["error"] * (statistic == "mean")
    low, high = (table[statistic] - error).min(), (table[statistic] + error).max()
    under_inset = (table[statistic] + error)[table["layer"] >= 0.35 * top_layer].max()
    top = max(high, low + (under_inset - low) / 0.54)
    margin = 0.03 * (top - low) or 1
    inset = {"mirror": True, "linecolor": GREY, "tickfont": {"size": 11}, "nticks": 4, "showgrid": False, "ticklen": 2}
    return styled(
        figure,
        height=360,
        legend={"tracegroupgap": 0},
        xaxis={"title": "Layer", "range": [0, top_layer], "showgrid": False},
        yaxis={"title": table["quantity"].iloc[0], "range": [low - margin, top + margin], "showgrid": False},
        xaxis2={"domain": [0.5, 0.99], "anchor": "y2", **inset},
        yaxis2={"domain": [0.66, 0.99], "anchor": "x2", **inset},
    )
