"""Error rates and confidence by quadrant (DUD, Figure 4)."""

from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import GREY, LINE, RIGHT, SMALL, WRONG
from mechuq.evaluation.dud import by_quadrant
from mechuq.runs import Run


def quadrants(run: Run, method: str | None = None, layer: int | None = None, **style: Unpack[Style]) -> go.Figure:
    """Above, the error rate where neither module, one, or both deviate. Below, the confidence of those answers."""
    return draw(evaluation.quadrants(run, method, layer), Look.of(**style))


def draw(examples: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    summary, panels = by_quadrant(examples), Panels(look, ["", ""], most_across=1)
    places = {quadrant: place for place, quadrant in enumerate(summary["quadrant"])}
    rates = {"texttemplate": "%{y:.0%}", "textposition": "outside", "textfont": {"size": SMALL}, "cliponaxis": False}
    panels.add(0, type="bar", x=list(places.values()), y=summary["error_rate"], marker={"color": GREY}, **rates)
    for name, colour, rows in (("Right", RIGHT, ~examples["wrong"]), ("Wrong", WRONG, examples["wrong"])):
        x, y = [places[quadrant] for quadrant in examples["quadrant"][rows]], examples["confidence"][rows]
        panels.add(1, name, type="box", x=x, y=y, marker={"color": colour, "size": 2.5}, line={"width": 1})
    names = [quadrant.replace(" ", "<br>") for quadrant in places]
    counted = [f"{row.quadrant[:2]}<br>n={row.n}" for row in summary.itertuples()]
    for axis, texts in zip(panels.xs, (names, counted), strict=True):
        axis |= {"tickvals": list(places.values()), "ticktext": texts, "range": [-0.5, 3.5], "zeroline": False}
        axis |= {"showgrid": False}
    panels.ys[0] |= {"tickformat": ".0%", "range": [0, 1.2], "tickvals": [0, 0.5, 1]}
    panels.ys[1] |= {"range": [0, 1.02], "tickvals": [0, 0.5, 1]}
    x_titles = [f"Modules that deviate at layer {examples['layer'].iloc[0]}", "Quadrant"]
    return panels.figure(x_titles, ["Error rate", "Confidence"], 85, below=2 * LINE, boxmode="group")
