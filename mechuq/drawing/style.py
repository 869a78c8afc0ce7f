"""One look for every figure: readable at a paper's column width, in colours that colour-blind readers tell apart."""

import html
from collections.abc import Iterable
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

# Figures are drawn at their printed size, in pixels: a column of 3.25 inches, and type of 7.5 and 8.25 points.
PIXELS_PER_INCH = 96
COLUMN, GUTTER = 312, 24
SMALL, LARGE, LINE = 10, 11, 14
COLOUR_BAR = 72  # the margin that one needs
FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
INK, GREY, GRID = "#222222", "#777777", "#e8e8e8"
MODULE_COLOURS = {"attention": "#D1350F", "mlp": "#0072B2"}
MODULE_NAMES = {"attention": "Attention", "mlp": "MLP"}
# Okabe and Ito's colours, less the red and blue that stand for the modules. Symbols and dashes vary with them.
SERIES = ["#009E73", "#E69F00", "#000000", "#CC79A7", "#56B4E9", "#999999"]
SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "cross", "star"]
RIGHT, WRONG = SERIES[:2]

_AXIS = {
    "showline": True,
    "linecolor": INK,
    "ticks": "outside",
    "ticklen": 3,
    "tickfont": {"size": SMALL},
    "gridcolor": GRID,
    "zerolinecolor": "#bbbbbb",
    "zerolinewidth": 1,
    "automargin": True,
    "title": {"standoff": 4, "font": {"size": LARGE}},
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": FONT, "size": LARGE, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": SERIES,
        "margin": {"l": 10, "r": 14, "t": 28, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "font": {"size": SMALL}},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
)


def styled(figure: go.Figure, width: int = COLUMN, height: int = 240, **layout: Any) -> go.Figure:
    figure.update_annotations(font_size=LARGE, selector={"font": {"size": 16}})  # the titles of subplots
    return figure.update_layout(template=TEMPLATE, width=width, height=height, **layout)


def plain(text: object) -> str:
    """Text that plotly shows as it is, and takes for neither HTML, LaTeX nor a hover template."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "↵")


def all_plain(texts: Iterable[object]) -> list[str]:
    return [plain(text) for text in texts]


def series(index: int) -> dict[str, str]:
    """The colour and symbol of a marker."""
    return {"color": SERIES[index % len(SERIES)], "symbol": SYMBOLS[index % len(SYMBOLS)]}


def series_of(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """A marker for each name, to be the same in every panel."""
    return {name: series(index) for index, name in enumerate(dict.fromkeys(names))}


def curve(x: Any, y: Any, marker: dict[str, Any]) -> dict[str, Any]:
    line = {"color": marker["color"], "width": 1.3}
    return {"x": list(x), "y": list(y), "mode": "lines+markers", "line": line, "marker": {"size": 5} | marker}


def interval_band(x: Any, low: Any, high: Any, colour: str) -> dict[str, Any]:
    x, low, high = (np.asarray(values) for values in (x, low, high))
    outline = {"x": np.concatenate([x, x[::-1]]), "y": np.concatenate([high, low[::-1]])}
    fill = {"fill": "toself", "fillcolor": "rgba({}, {}, {}, 0.13)".format(*hex_to_rgb(colour))}
    return outline | fill | {"mode": "none", "hoverinfo": "skip", "showlegend": False}


def band(x: Any, middle: Any, spread: Any, colour: str, **options: Any) -> go.Scatter:
    middle, spread = np.asarray(middle), np.asarray(spread)
    return go.Scatter(**interval_band(x, middle - spread, middle + spread, colour), **options)


def layer_axis(layers: int) -> dict[str, Any]:
    step = next(step for step in (1, 2, 5, 10, 20, 50, layers) if layers <= 4 * step)
    return {"range": [-0.5, layers - 0.5], "tickmode": "linear", "dtick": step, "zeroline": False}


def whiskers(middle: Any, low: Any, high: Any) -> dict[str, Any]:
    middle, low, high = (np.asarray(values, dtype=float) for values in (middle, low, high))
    return {"array": high - middle, "arrayminus": middle - low, "thickness": 1, "width": 0}


def colour_bar(title: str) -> dict[str, Any]:
    named = {"text": title, "side": "right", "font": {"size": LARGE}}
    return {"title": named, "thickness": 9, "tickfont": {"size": SMALL}, "outlinewidth": 0}


def signed_colours(title: str, **bar: Any) -> dict[str, Any]:
    return {"colorscale": "PuOr_r", "cmid": 0, "colorbar": colour_bar(title) | bar}
