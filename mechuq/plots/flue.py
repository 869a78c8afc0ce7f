"""FLUE's figures of a run: the layers' similarity, token agreement, and sweeps (its Figures 2 to 4)."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import COLOUR_BAR, DEFAULT, SERIES, Look, Style, colour_bar, curve, layer_axis, series
from mechuq.drawing.panels import Panels, padded
from mechuq.errors import MechuqError
from mechuq.evaluation.flue import LENGTH_NORMALISED, correlations
from mechuq.flue.figure import add_boxes, name_layers, stretches
from mechuq.plots.style import by_run, in_a_sentence, joined, of_runs, run_name
from mechuq.runs import Run

_POINTS = 500  # each takes 200 bytes of an SVG
_LENSES = {"named_raw": ("Raw", series(2), "◆"), "named_tuned": ("Tuned", series(0), "●")}


def cosine_map(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The similarity from which the run chose its block, beside how often each layer names the model's token.

    A dashed box is the block of `flue_tuned`. An adaptive block differs by token, so it has no box.
    """
    return draw_cosine(of_runs(run, lambda one: evaluation.layer_similarity(one, method)), Look.of(**style))


def draw_cosine(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    """A run that did not count the tokens named has its map alone, and comes last, so that no row parts a pair."""
    pairs: list[tuple[str, pd.DataFrame, pd.DataFrame | None]] = []
    maps = []
    for part in by_run(table, look)[1]:
        name = run_name(part, look) if "run" in part else ""
        named = part.filter(list(_LENSES)).dropna(axis=1, how="all")  # a saved lens may have only some layers
        if named.empty:
            maps.append((name, part, None))
        else:
            pairs += [(name, part, named), (name, part, None)]
    views = [*pairs, *maps]
    across = 3 if len(views) == 3 else 2
    panels = Panels(look, [view[0] for view in views], 130, 30, COLOUR_BAR, 58, most_across=across, own_y=True)
    for panel, (_, part, named) in enumerate(views):
        blocks = {dash: _block(part, column) for column, dash in (("in_block", "solid"), ("in_tuned_block", "3px,2px"))}
        panels.xs[panel] = layer_axis(len(part)) | {"showgrid": False}
        if named is None:
            panels.add(panel, type="heatmap", z=np.array(part["cosines"].tolist()), coloraxis="coloraxis")
            panels.ys[panel] = panels.xs[panel]
            for dash, block in blocks.items():
                add_boxes(panels, panel, block, width=1.5, dash=dash)
        else:
            for column in named:
                panels.add(panel, **curve(range(len(part)), named[column], _LENSES[column][1] | {"size": 3.5}))
            panels.key_over(
                panel, {name: (marker["color"], sign) for name, marker, sign in (_LENSES[one] for one in named)}
            )
            panels.ys[panel] = {"range": [-0.03, 1.03], "tickformat": ".0%", "dtick": 0.25, "zeroline": False}
            for first, last in stretches(blocks["solid"]):
                panels.shade(panel, x0=first - 0.5, x1=last + 0.5)
    side, least = min(panels.panel_width, 240), min(0, *(min(row) for row in table["cosines"]))
    bar = colour_bar("Cosine") | {"lenmode": "pixels", "len": side + 20}
    scale = {"colorscale": "Cividis", "cmin": least, "cmax": 1, "colorbar": bar}
    y_titles = ["Layer" if named is None else "Tokens named" for *_, named in views]
    return panels.figure("Layer", y_titles, side, coloraxis=scale)


def _block(layers: pd.DataFrame, column: str) -> list[int]:
    """Older tables have no column for the tuned block, or an empty one."""
    return np.flatnonzero(layers[column].eq(True)).tolist() if column in layers else []


def say_cosine(table: pd.DataFrame, look: Look) -> str:
    sentences = []
    for _, part in table.groupby("run", sort=False):
        if block := _block(part, "in_block"):
            run = in_a_sentence(run_name(part, look), look)
            sentences.append(f"On {run}, FLUE mixes {name_layers(block)} of {len(part)}.")
            named = part.iloc[block].filter(list(_LENSES)).dropna(axis=1).mean()
            shares = [
                f"{mean:.0%} of the time through the {_LENSES[name][0].lower()} lens" for name, mean in named.items()
            ]
            sentences += [f"A layer of that block names the model's token {joined(shares)}."] if shares else []
        sentences += ["The dashed box is the block of tuned FLUE."] if _block(part, "in_tuned_block") else []
    return " ".join(dict.fromkeys(sentences))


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
