"""Error rates and confidence by quadrant (DUD, Figure 4)."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq import evaluation
from mechuq.evaluation.profiles import by_quadrant
from mechuq.plots.style import GREY, RIGHT, WRONG, styled
from mechuq.store import Run


def quadrants(run: Run, method: str | None = None, layer: int | None = None) -> go.Figure:
    """Above, the error rate where neither module, one, or both deviate. Below, the confidence of those answers."""
    return draw(evaluation.quadrants(run, method, layer))


def draw(examples: pd.DataFrame) -> go.Figure:
    summary = by_quadrant(examples)
    names = {row.quadrant: f"{row.quadrant}<br>n = {row.n}" for row in summary.itertuples()}
    figure = make_subplots(rows=2, shared_xaxes=True, vertical_spacing=0.05)
    figure.add_bar(
        x=list(names.values()),
        y=summary["error_rate"],
        name="Error rate",
        marker_color=GREY,
        texttemplate="%{y:.0%}",
        textposition="outside",
        showlegend=False,
    )
    for name, colour, rows in (("Right", RIGHT, ~examples["wrong"]), ("Wrong", WRONG, examples["wrong"])):
        x, y = [names[quadrant] for quadrant in examples["quadrant"][rows]], examples["confidence"][rows]
        figure.add_box(x=x, y=y, name=name, marker={"color": colour, "size": 3}, line_width=1.4, row=2, col=1)
    figure.update_xaxes(categoryorder="array", categoryarray=list(names.values()), range=[-0.5, 3.5], tickangle=0)
    return styled(
        figure,
        height=400,
        boxmode="group",
        yaxis={"title": "Error rate", "tickformat": ".0%", "range": [0, 1.18], "tickvals": [0, 0.5, 1]},
        yaxis2={"title": "Confidence", "range": [0, 1.02]},
        xaxis2_title=f"Modules that deviate at layer {examples['layer'].iloc[0]}",
    )
