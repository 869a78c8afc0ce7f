"""The figures of one answer: its tokens' uncertainty, and the cosine map of the layers (FLUE, Figure 2)."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from mechuq.drawing.look import COLOUR_BAR, LINE, SERIES, Look, Style, all_plain, colour_bar, layer_axis
from mechuq.drawing.panels import Panels, padded

_MEASURE_NAMES = {
    "mean_entropy": "Mean entropy",
    "total_entropy": "Total entropy",
    "mutual_information": "Mutual information",
    "surprisal": "Surprisal",
}
_MARGINS, _LONGEST_TOKEN = 70, 80  # pixels


def token_figure(
    tokens: Sequence[str], measures: Mapping[str, Float[np.ndarray, " token"]], source: str, **style: Unpack[Style]
) -> go.Figure:
    """A bar for each token and measure. An answer that is too long for one line goes on in the next."""
    look = Look.of(**style)
    across = max(1, min(len(tokens), int((look.page - _MARGINS) // LINE)))
    starts = range(0, max(1, len(tokens)), across)
    panels = Panels(look, [""] * len(starts), narrowest=across * LINE, most_across=1)
    shown = [token.strip(" ") or "␣" for token in tokens]
    for panel, start in enumerate(starts):
        own = range(start, min(start + across, len(tokens)))
        for (name, values), colour in zip(measures.items(), SERIES, strict=False):
            bars = {
                "x": list(own),
                "y": values[own],
                "marker_color": colour,
                "hovertext": all_plain(shown[start:][:across]),
            }
            panels.add(panel, _MEASURE_NAMES[name] if len(measures) > 1 else None, type="bar", **bars)
        ticks = {"tickvals": list(own), "ticktext": [look.cut(shown[at], _LONGEST_TOKEN) for at in own]}
        panels.xs[panel] = {"range": [start - 0.5, start + across - 0.5], "tickangle": -90, "showgrid": False} | ticks
    panels.share_y([0], range=[0, padded([0, *np.concatenate([*measures.values()])])[1]])
    below = min(_LONGEST_TOKEN, max(map(look.measure, shown), default=0))
    figure = panels.figure("", "Nats", 110, below, barmode="group")
    what = _MEASURE_NAMES[next(iter(measures))] if len(measures) == 1 else "Uncertainty"
    return look.headed(figure, f"{what} of each token", f"From {source}")


def similarity_figure(
    similarity: Float[np.ndarray, "layer layer"], block: Sequence[int], **style: Unpack[Style]
) -> go.Figure:
    """The cosine between each pair of layers, with a box around the `block` that FLUE mixes."""
    look = Look.of(**style)
    panels = Panels(look, [""], left=18, right=COLOUR_BAR)
    scale = {"colorscale": "Cividis", "zmin": min(0, similarity.min()), "zmax": 1, "colorbar": colour_bar("Cosine")}
    panels.add(0, type="heatmap", z=similarity, **scale)
    add_boxes(panels, 0, block, width=2)
    panels.xs[0] = panels.ys[0] = layer_axis(len(similarity)) | {"showgrid": False}
    holds = "The box holds" if len(stretches(block)) == 1 else "The boxes hold"
    boxed = f"{holds} {name_layers(block)}" if len(block) > 1 else ""
    return look.headed(panels.figure("Layer", "Layer", panels.panel_width), "Cosine between the layers' states", boxed)


def stretches(block: Sequence[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive layers. A user's own block may have gaps."""
    firsts, lasts = (sorted({*block} - {layer + step for layer in block}) for step in (1, -1))
    return list(zip(firsts, lasts, strict=True))


def add_boxes(panels: Panels, panel: int, block: Sequence[int], **line: object) -> None:
    for first, last in stretches(block):
        low, high = first - 0.5, last + 0.5
        panels.shape(panel, type="rect", x0=low, y0=low, x1=high, y1=high, line={"color": "black"} | line)


def name_layers(block: Sequence[int]) -> str:
    """Such as "layers 23 to 30" or "layers 4, 9 to 11"."""
    named = (f"{first} to {last}" if last > first else str(first) for first, last in stretches(block))
    return f"layer{'s' * (len(block) > 1)} {', '.join(named)}"
