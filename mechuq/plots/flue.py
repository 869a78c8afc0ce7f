"""FLUE's figures of a run: the layers' similarity, token agreement, and sweeps (its Figures 2 to 4)."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, SERIES, Look, Style, curve, series
from mechuq.drawing.panels import Panels, padded
from mechuq.errors import MechuqError
from mechuq.evaluation.flue import LENGTH_NORMALISED, correlations, flue_method
from mechuq.flue.figure import similarity_map
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run

_POINTS = 500  # each takes 200 bytes of an SVG


def cosine_map(run: Run, method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The similarity from which the run chose its block. An adaptive block differs by token, so it has no box."""
    return draw_cosine(cosine_table(run, method), Look.of(**style))


def cosine_table(run: Run, method: str | None = None) -> pd.DataFrame:
    """A row per layer: its cosine with each layer, and whether it is in the block."""
    prepared = run.methods[flue_method(run, method)].prepared
    table = pd.DataFrame({"cosines": prepared["similarity"]})
    return table.assign(in_block=table.index.isin(prepared["layers"] or []))


def draw_cosine(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    return similarity_map(np.array(table["cosines"].tolist()), np.flatnonzero(table["in_block"]).tolist(), look)


def token_correlation(
    run: Run | Iterable[Run], method: str | None = None, other: str = LENGTH_NORMALISED, **style: Unpack[Style]
) -> go.Figure:
    """A point for each token, up to 500 of them. The correlations are over all."""
    return draw_agreement(of_runs(run, lambda one: agreement_table(one, method, other)), Look.of(**style))


def agreement_table(run: Run, method: str | None = None, other: str = LENGTH_NORMALISED) -> pd.DataFrame:
    """The points shown. Every row repeats what was measured on all tokens."""
    pairs = evaluation.token_pairs(run, method, other)
    if pairs.empty:
        raise MechuqError("No answer has a token.")
    shown = pairs.sample(min(len(pairs), _POINTS), random_state=0).astype("float32")
    return shown.assign(method=other, tokens=len(pairs), **correlations(pairs))


def draw_agreement(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    facts = "{0}\nPearson {1.pearson:.2f}, Spearman {1.spearman:.2f}, {1.tokens:,} tokens"
    panels = Panels(
        look, [facts.format(title, part.iloc[0]).strip() for title, part in zip(titles, parts, strict=True)]
    )
    marker = {"size": 3, "opacity": 0.4, "color": SERIES[0]}
    for panel, part in enumerate(parts):
        end = part[["flue", "other"]].max().min()
        panels.add(panel, x=part["other"], y=part["flue"], mode="markers", marker=marker)
        panels.guide(panel, x0=0, y0=0, x1=end, y1=end)
    panels.share_y([0, *table["flue"]])
    return panels.figure(f"{look.name(table['method'].iloc[0])} (nats)", "FLUE (nats)")


def sweeps(run: Run, method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """For the mean token uncertainty. Every swept block ends where the run's own does."""
    return draw_sweeps(evaluation.sweeps(run, method), Look.of(**style))


def draw_sweeps(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    panels = Panels(look, [""] * 4, narrowest=60, left=32, most_across=2)
    cells: list[tuple[str, str]] = []
    for index, (metric, scale) in enumerate({"auroc": table["auroc"], "ece": [0, *table["ece"]]}.items()):
        for parameter, rows in table.groupby("parameter"):
            panels.add(len(cells), **curve(rows["value"], rows[metric], series(index)))
            panels.ys[len(cells)] |= {"range": padded(scale, 0.1), "nticks": 5}
            panels.xs[len(cells)] |= {"tickmode": "linear", "dtick": 1 + (rows["value"].max() - 1) // 5}
            cells.append((f"Number of {parameter}", metric.upper()))
    x_titles, y_titles = zip(*cells, strict=True)
    return panels.figure(x_titles, y_titles, 85)
