"""DUD's AUROC against the strength of its noise."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import curve, series_of, whiskers
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run


def noise_trial(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """With and without the division by the total effect, and for that effect alone. Bars are 95% intervals."""
    return draw(of_runs(run, evaluation.noise_trial), Look.of(**style))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    panels, markers = Panels(look, titles, narrowest=150), series_of(table["features"])
    for panel, part in enumerate(parts):
        # The levels stand at equal steps, since one of them may be 0.
        levels = sorted(part["noise_ratio"].unique())
        for index, (features, rows) in enumerate(part.groupby("features", sort=False)):
            steps = rows["noise_ratio"].map(levels.index) + 0.06 * (index - 1)
            bars = whiskers(rows["auroc"], rows["auroc_low"], rows["auroc_high"])
            panels.add(panel, features.capitalize(), **curve(steps, rows["auroc"], markers[features]), error_y=bars)
        panels.guide(panel, y0=0.5, y1=0.5)
        ticks = {"tickvals": list(range(len(levels))), "ticktext": [f"{level:.3g}" for level in levels]}
        panels.xs[panel] |= ticks | {"range": [-0.3, len(levels) - 0.7], "zeroline": False, "showgrid": False}
    panels.share_y([0.5, *table[["auroc", "auroc_low", "auroc_high"]].to_numpy().flat])
    return panels.figure("Noise, in multiples of the embeddings' spread", "AUROC")
