"""The cosine map of the layers, with FLUE's block boxed (FLUE, Figure 2)."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import COLOUR_BAR, colour_bar, layer_axis
from mechuq.evaluation.tokens import flue_method
from mechuq.runs import Run


def cosine_map(run: Run, method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The similarity from which the run chose its block. An adaptive block differs by token, so it has no box."""
    return draw(numbers(run, method), Look.of(**style))


def numbers(run: Run, method: str | None = None) -> pd.DataFrame:
    """A row per layer: its cosine with each layer, and whether it is in the block."""
    prepared = run.methods[flue_method(run, method)].prepared
    table = pd.DataFrame({"cosines": prepared["similarity"]})
    return table.assign(in_block=table.index.isin(prepared["layers"] or []))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    return _map(np.array(table["cosines"].tolist()), np.flatnonzero(table["in_block"]).tolist(), look)


def similarity_figure(
    similarity: Float[np.ndarray, "layer layer"], block: Sequence[int], **style: Unpack[Style]
) -> go.Figure:
    return _map(similarity, block, Look.of(**style))


def _map(similarity: Float[np.ndarray, "layer layer"], block: Sequence[int], look: Look) -> go.Figure:
    panels = Panels(look, [""], left=18, right=COLOUR_BAR)
    scale = {"colorscale": "Cividis", "zmin": min(0, similarity.min()), "zmax": 1, "colorbar": colour_bar("Cosine")}
    panels.add(0, type="heatmap", z=similarity, **scale)
    if block:
        low, high = min(block) - 0.5, max(block) + 0.5
        panels.shape(0, type="rect", x0=low, y0=low, x1=high, y1=high, line={"color": "black", "width": 2})
    panels.xs[0] = panels.ys[0] = layer_axis(len(similarity)) | {"showgrid": False}
    return panels.figure("Layer", "Layer", panels.panel_width)
