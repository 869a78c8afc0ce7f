"""Restoration curves of right and wrong answers (DUD, Figures 2 and 6)."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels, padded
from mechuq.drawing.style import MODULE_COLOURS, MODULE_NAMES, interval_band, layer_axis
from mechuq.errors import require_choice
from mechuq.evaluation.dud import dud_method
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run

_ESTIMATE = "Change in log-probability"


def restoration_curves(
    run: Run | Iterable[Run], method: str | None = None, statistic: str = "mean", **style: Unpack[Style]
) -> go.Figure:
    """The "mean" score at each layer with its standard error, or the "median".

    Layer 0's MLP gives back most of what the noise took, so it does not set the scale, and its value is written over
    the panel. The same goes for the first tenth of the layers in the gradient's estimates.
    """
    require_choice("statistic", statistic, ("mean", "median"))
    return draw(of_runs(run, lambda one: numbers(one, method)), statistic, Look.of(**style))


def numbers(run: Run, method: str | None = None) -> pd.DataFrame:
    stored = run.methods[dud_method(run, method)]
    quantity = _ESTIMATE if stored.kind == "dud_gradient" else "Restoration score"
    ratio = float(stored.prepared["noise_ratio"])
    return evaluation.restoration_curves(run, method).assign(quantity=quantity, noise_ratio=ratio)


def draw(table: pd.DataFrame, statistic: str = "mean", look: Look = DEFAULT) -> go.Figure:
    error = table["error"] if statistic == "mean" else 0
    table = table.assign(value=table[statistic], low=table[statistic] - error, high=table[statistic] + error)
    scale = [0, *table.loc[~_is_outsized(table), ["low", "high"]].to_numpy().flat]
    titles, parts = by_run(table, look)
    titles = [f"{title}\n{_off_scale(part, *padded(scale))}".strip() for title, part in zip(titles, parts, strict=True)]
    panels = Panels(look, titles, left=32)
    for panel, part in enumerate(parts):
        for (module, answers), rows in part.groupby(["module", "answers"]):
            colour = MODULE_COLOURS[module]
            if statistic == "mean":
                panels.add(panel, **interval_band(rows["layer"], rows["low"], rows["high"], colour))
            line = {"color": colour, "width": 1.3, "dash": "2px,2px" if answers == "wrong" else "solid"}
            name = MODULE_NAMES[module] + ("" if answers == "all" else f", {answers}")
            panels.add(panel, name, x=rows["layer"], y=rows["value"], mode="lines", line=line)
        panels.xs[panel] |= layer_axis(part["layer"].max() + 1) | {"showgrid": False}
    panels.share_y(scale, showgrid=False)
    return panels.figure("Layer", " or ".join(table["quantity"].unique()), max(140, min(240, 0.7 * panels.panel_width)))


def _is_outsized(table: pd.DataFrame) -> pd.Series:
    is_early_estimate = (table["quantity"] == _ESTIMATE) & (table["layer"] < table["layer"].max() // 10)
    return is_early_estimate | ((table["module"] == "mlp") & (table["layer"] == 0))


def _off_scale(table: pd.DataFrame, low: float, high: float) -> str:
    outside = table[~table["value"].between(low, high)]
    if outside.empty:
        return ""
    is_mlp = ((outside["module"] == "mlp") & (outside["layer"] == 0)).all()
    furthest = max(outside["value"], key=abs)
    return f"{'MLP 0 reaches' if is_mlp else 'Early layers reach'} {furthest:.2f}"
