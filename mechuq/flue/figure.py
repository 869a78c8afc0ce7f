"""The cosine map of the layers, with FLUE's block boxed (FLUE, Figure 2)."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from mechuq.drawing.look import COLOUR_BAR, Look, Style, colour_bar, layer_axis
from mechuq.drawing.panels import Panels


def similarity_figure(
    similarity: Float[np.ndarray, "layer layer"], block: Sequence[int], **style: Unpack[Style]
) -> go.Figure:
    """The cosine between each pair of layers, with a box around the `block` that FLUE mixes."""
    return similarity_map(similarity, block, Look.of(**style))


def similarity_map(similarity: Float[np.ndarray, "layer layer"], block: Sequence[int], look: Look) -> go.Figure:
    panels = Panels(look, [""], left=18, right=COLOUR_BAR)
    scale = {"colorscale": "Cividis", "zmin": min(0, similarity.min()), "zmax": 1, "colorbar": colour_bar("Cosine")}
    panels.add(0, type="heatmap", z=similarity, **scale)
    if block:
        low, high = min(block) - 0.5, max(block) + 0.5
        panels.shape(0, type="rect", x0=low, y0=low, x1=high, y1=high, line={"color": "black", "width": 2})
    panels.xs[0] = panels.ys[0] = layer_axis(len(similarity)) | {"showgrid": False}
    return panels.figure("Layer", "Layer", panels.panel_width)
