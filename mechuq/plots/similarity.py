"""The cosine map of the layers, with FLUE's block boxed (FLUE, Figure 2)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from mechuq.evaluation.tokens import flue_method
from mechuq.plots.style import styled
from mechuq.store import Run


def cosine_map(run: Run, method: str | None = None) -> go.Figure:
    """The similarity from which the run chose its block. An adaptive block differs by token, so it has no box."""
    return draw(numbers(run, method))


def numbers(run: Run, method: str | None = None) -> pd.DataFrame:
    """A row per layer: its cosine with each layer, and whether it is in the block."""
    prepared = run.methods[flue_method(run, method)].prepared
    table = pd.DataFrame({"cosines": prepared["similarity"]})
    return table.assign(in_block=table.index.isin(prepared["layers"] or []))


def draw(table: pd.DataFrame) -> go.Figure:
    return similarity_figure(np.array(table["cosines"].tolist()), np.flatnonzero(table["in_block"]).tolist())


def similarity_figure(similarity: Float[np.ndarray, "layer layer"], block: Sequence[int]) -> go.Figure:
    bar = {"title": "Cosine", "thickness": 12}
    figure = go.Figure(
        go.Heatmap(z=similarity, colorscale="Cividis", zmin=min(0, similarity.min()), zmax=1, colorbar=bar)
    )
    if block:
        low, high = min(block) - 0.5, max(block) + 0.5
        figure.add_shape(type="rect", x0=low, y0=low, x1=high, y1=high, line={"color": "black", "width": 2.5})
    axis = {"title": "Layer", "showgrid": False, "zeroline": False, "constrain": "domain"}
    return styled(figure, height=360, xaxis=axis, yaxis=axis | {"scaleanchor": "x"})
