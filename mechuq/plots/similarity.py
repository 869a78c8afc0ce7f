"""The cosine map of the layers, with FLUE's block boxed (FLUE, Figure 2)."""

from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.evaluation.flue import flue_method
from mechuq.flue.figure import similarity_map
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
    return similarity_map(np.array(table["cosines"].tolist()), np.flatnonzero(table["in_block"]).tolist(), look)
