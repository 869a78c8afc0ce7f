"""AUROC against the number of labels."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import INK, curve, interval_band, series_of
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run


def learning_curves(
    run: Run | Iterable[Run], methods: Sequence[str] | None = None, **style: Unpack[Style]
) -> go.Figure:
    """A panel for each run. The dashed line is `sequence_probability`, which needs no label. The first method's band
    is its 95% interval."""
    return draw(of_runs(run, lambda one: evaluation.learning_curves(one, methods)), Look.of(**style))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    trained = table[table["labels"] > 0]
    panels, markers = Panels(look, titles), series_of(trained["method"])
    doubling = [25 * 2**step for step in range(20)]
    axis = panels.log_axis(trained["labels"], doubling if trained["labels"].min() == 25 else trained["labels"].unique())
    shown = [0.5, *table["auroc"]]
    for panel, part in enumerate(parts):
        for index, (method, rows) in enumerate(part[part["labels"] > 0].groupby("method", sort=False)):
            if index == 0:
                ends = rows["auroc_low"], rows["auroc_high"]
                panels.add(panel, **interval_band(rows["labels"], *ends, markers[method]["color"]))
                shown += [*ends[0], *ends[1]]
            panels.add(panel, look.name(method), **curve(rows["labels"], rows["auroc"], markers[method]))
        for flat in part[part["labels"] == 0].itertuples():
            across, line = [10**end for end in axis["range"]], {"color": INK, "dash": "4px,3px", "width": 1.2}
            panels.add(panel, look.name(flat.method), x=across, y=[flat.auroc] * 2, mode="lines", line=line)
        panels.xs[panel] |= axis
    panels.share_y(shown)
    return panels.figure("Training labels", "AUROC")
