"""Giving a finished figure other type or another height, so that no figure's own layout has to know of either."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from mechuq.errors import MechuqError

_IN_PIXELS = ("standoff", "xshift", "yshift")
_LEAST_PANEL = 30  # pixels


def enlarged(figure: go.Figure, scale: float) -> go.Figure:
    """With all its type, and the room around it, so many times as large. Its width and height are left."""

    def walk(value: Any, key: str = "", within: str = "") -> Any:
        if isinstance(value, dict):
            found = {own: walk(inner, own, key) for own, inner in value.items()}
            return found | ({"len": scale * found["len"]} if found.get("lenmode") == "pixels" else {})
        if isinstance(value, list | tuple):
            return [walk(inner, key, within) for inner in value]
        is_length = key in _IN_PIXELS or within in ("margin", "pad") or (key == "size" and within.endswith("font"))
        return scale * value if is_length else value

    return go.Figure([walk(trace.to_plotly_json()) for trace in figure.data], walk(figure.layout.to_plotly_json()))


def margin(figure: go.Figure, side: str) -> float:
    own = figure.layout.margin[side]
    return figure.layout.template.layout.margin[side] if own is None else own


def stretched(figure: go.Figure, height: int) -> go.Figure:
    """At another height. Only the panels change, since what lies between and around them is text."""
    old = figure.layout.height - margin(figure, "t") - margin(figure, "b")
    domains = [axis.domain or (0, 1) for axis in figure.select_yaxes()] or [(0, 1)]
    edges = np.unique([-1, 0, 1, 2, *np.ravel(domains)])
    sizes = old * np.diff(edges)
    is_panel = [any(low < middle < high for low, high in domains) for middle in (edges[:-1] + edges[1:]) / 2]
    factor = 1 + (height - figure.layout.height) / sizes[is_panel].sum()
    if factor < 1 and factor * old * min(high - low for low, high in domains) < _LEAST_PANEL:
        raise MechuqError("That height leaves no room for the figure's panels beside its text: choose a larger one.")
    ends = np.cumsum([-old, *np.where(is_panel, factor * sizes, sizes)]) / (old + height - figure.layout.height)

    def moved(y: Any) -> Any:
        return np.interp(y, edges, ends).round(6).tolist()

    for axis in figure.select_yaxes(lambda axis: bool(axis.domain)):
        axis.domain = moved(axis.domain)
    for note in figure.select_annotations({"yref": "paper"}):
        note.y = moved(note.y)
    for part in (figure.layout[name] for name in figure.layout.to_plotly_json()):
        if isinstance(part, go.layout.Legend) and part.y is not None:
            part.y = moved(part.y)
        bar = part.colorbar if isinstance(part, go.layout.Coloraxis) else None
        if bar and bar.yanchor == "bottom" and bar.lenmode != "pixels" and None not in (bar.y, bar.len):
            bar.y, bar.len = moved(bar.y), moved(bar.y + bar.len) - moved(bar.y)
    return figure.update_layout(height=height)
