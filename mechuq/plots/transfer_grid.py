"""Train on one dataset, test on another (DUD, Figure 5; Tables 10 and 11)."""

from collections.abc import Iterable, Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq import evaluation
from mechuq.errors import MechuqError
from mechuq.plots.style import COLUMN, PAGE, all_plain, styled
from mechuq.store import Run


def transfer_maps(runs: Iterable[Run], methods: Sequence[str] | None = None) -> go.Figure:
    """A map of AUROC for each probe. Rows are the training runs, and columns the test runs."""
    return draw(evaluation.transfer(runs, methods, progress=False))


def draw(table: pd.DataFrame) -> go.Figure:
    if table.empty:
        raise MechuqError("These runs have no trained method in common.")
    names, probes = table["train"].unique(), table["method"].unique()
    across = min(len(probes), 4 if len(names) <= 3 else 3)
    down = -(-len(probes) // across)
    height = 130 + down * (30 + 42 * len(names))
    figure = make_subplots(
        down, across, subplot_titles=all_plain(probes), horizontal_spacing=0.03, vertical_spacing=40 / height
    )
    for index, method in enumerate(probes):
        grid = table[table["method"] == method].pivot(index="train", columns="test", values="auroc").loc[names, names]
        cells = go.Heatmap(
            z=grid, x=all_plain(names), y=all_plain(names), texttemplate="%{z:.2f}", coloraxis="coloraxis"
        )
        place = {"row": 1 + index // across, "col": 1 + index % across}
        first, lowest = index % across == 0, index + across >= len(probes)
        figure.add_trace(cells, **place)
        figure.update_xaxes(title="Tested on" * lowest, showticklabels=lowest, **place)
        figure.update_yaxes(title="Trained on" * first, showticklabels=first, autorange="reversed", **place)
    bare = {"type": "category", "showline": False, "ticks": "", "showgrid": False}
    figure.update_xaxes(**bare).update_yaxes(**bare)
    scale = {"colorscale": "Cividis", "cmin": 0.4, "cmax": 1, "colorbar": {"title": "AUROC", "thickness": 12}}
    return styled(figure, COLUMN if across == 1 else PAGE, height, coloraxis=scale)
