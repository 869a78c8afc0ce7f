"""AUROC by layer and module (DUD, Figures 3 and 7 to 9)."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import MODULE_COLOURS, MODULE_NAMES, SYMBOLS, curve, interval_band, layer_axis
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run


def layer_auroc(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """How well each site's score alone finds wrong answers. The band is one standard deviation over the folds."""
    return draw(of_runs(run, lambda one: evaluation.layer_auroc(one, method)), Look.of(**style))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    table = table.assign(low=table["auroc"] - table["spread"], high=table["auroc"] + table["spread"])
    titles, parts = by_run(table, look)
    panels = Panels(look, titles)
    for panel, part in enumerate(parts):
        for symbol, (module, rows) in zip(SYMBOLS, part.groupby("module"), strict=False):
            marker = {"color": MODULE_COLOURS[module], "symbol": symbol, "size": 3}
            panels.add(panel, **interval_band(rows["layer"], rows["low"], rows["high"], MODULE_COLOURS[module]))
            panels.add(panel, MODULE_NAMES[module], **curve(rows["layer"], rows["auroc"], marker))
        panels.guide(panel, y0=0.5, y1=0.5)
        panels.xs[panel] |= layer_axis(part["layer"].max() + 1)
    panels.share_y([0.5, *table["low"], *table["high"]])
    return panels.figure("Layer", "AUROC")
