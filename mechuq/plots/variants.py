"""Figures of DUD's variants: each beside the paper's picture, and AUROC against the strength of the noise."""

from collections.abc import Iterable
from typing import NamedTuple, Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, GREY, RIGHT, Look, Style, curve, series_of, whiskers
from mechuq.drawing.panels import SHADE, Panels, padded
from mechuq.evaluation.dud import GRADIENTS
from mechuq.evaluation.variants import TOTAL_EFFECT
from mechuq.plots.style import Rows, between, of_runs, share
from mechuq.runs import Run


class _Feature(NamedTuple):
    """A part of the paper's picture, and the values that agree with it. An open end is None."""

    column: str
    title: str
    unit: str
    low: float | None
    high: float | None
    needs_scores: bool = False


# The ranges of AUROC are those of the paper's Table 5, and of its Tables 1 and 9.
_PICTURE = [
    _Feature("negative_share", "Negative scores", "Share of all scores", 0.5, None),
    _Feature("early_valley", "Attention's early valley", "Early minus middle layers", None, 0, needs_scores=True),
    _Feature("late_valley", "The MLP's late valley", "Late minus middle layers", None, 0, needs_scores=True),
    _Feature("gap", "Wrong against right", "Wrong minus right, in score", None, 0, needs_scores=True),
    _Feature("best_auroc", "The best single site", "AUROC", 0.6, 0.86),
    _Feature("auroc", "The probe", "AUROC", 0.79, 0.95),
]


def dud_variants(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """A row for each DUD, and a panel for each part of the paper's picture, which is shaded. Bars are 95% intervals.

    The gradients give no scores, so they have no point for the valleys and the gap.
    """
    return draw_variants(of_runs(run, evaluation.dud_variants), Look.of(**style))


def draw_variants(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    table = table.assign(row=_row_names(table, look))
    order, exact = table["row"].tolist(), table[~table["kind"].isin(GRADIENTS)]
    features = [one for one in _PICTURE if len(exact) or not one.needs_scores]
    panels = Rows(look, [one.title for one in features], order, [order] * len(features), 125, 29, gap=22, most_across=3)
    key = {"color": RIGHT, "opacity": 2 * SHADE, "symbol": "square", "size": 11}
    panels.add(0, "The paper's picture", x=[None], y=[None], mode="markers", marker=key)
    for panel, feature in enumerate(features):
        shown = exact if feature.needs_scores else table
        columns = list(table.filter([feature.column, f"{feature.column}_low", f"{feature.column}_high"]))
        values = [*shown[columns].to_numpy().flat, *(end for end in (feature.low, feature.high) if end is not None)]
        if feature.column == "best_auroc":
            for index, row in enumerate(table.itertuples()):
                stretch = {"x": [row.chance_low, row.chance_high], "y": [panels.middle(panel, order[index])] * 2}
                line = {"color": GREY, "width": 7}
                panels.add(panel, "The best site by chance (95%)", **stretch, mode="lines", line=line, opacity=0.4)
            values += [*table["chance_low"], *table["chance_high"]]
        if feature.unit == "AUROC":
            panels.guide(panel, x0=0.5, x1=0.5)
            values.append(0.5)
        panels.points(panel, shown, ["row", *columns])
        left, right = panels.xs[panel]["range"] = padded(values, 0.08)
        panels.shade(
            panel,
            RIGHT,
            x0=left if feature.low is None else feature.low,
            x1=right if feature.high is None else feature.high,
        )
    return panels.drawn([one.unit for one in features], "Variant")


def _row_names(table: pd.DataFrame, look: Look) -> pd.Series:
    """What each variant does, unless the user has named it. Its own name follows where two would read alike."""
    described = table["kind"].map(look.name) + "\nnoise " + table["noise_ratio"].map("{:.3g}".format)
    names = (described + " on the " + table["span"]).mask(
        table["method"].isin(look.names), table["method"].map(look.name)
    )
    if "run" in table and table["run"].nunique() > 1:
        names = table["run"].map(look.name) + "\n" + names
    return names.mask(names.duplicated(keep=False), names + " (" + table["method"] + ")")


def say_variants(table: pd.DataFrame, look: Look) -> str:
    sentences = []
    for way, rows in table.groupby("direction", sort=False):
        sentences.append(
            f"When a module is {'restored' if way == 'restore' else 'noised'}, "
            f"{between(rows['negative_share'], '.0%')} of the scores are negative, "
            f"and the probe's AUROC is {between(rows['auroc'])}."
        )
    if len(scores := table[~table["kind"].isin(GRADIENTS)]):  # as in the figure
        valleys, deeper = (
            share(agrees.sum(), len(scores), "exact variant" if len(scores) < len(table) else "variant")
            for agrees in ((scores["early_valley_high"] < 0) & (scores["late_valley_high"] < 0), scores["gap_high"] < 0)
        )
        sentences.append(f"Both valleys are clear in {valleys}, and wrong answers lie clearly deeper in {deeper}.")
    telling = share((table["best_auroc"] > table["chance_high"]).sum(), len(table), "variant")
    return " ".join([*sentences, f"The best single site beats chance in {telling}."])


def noise_trial(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """With and without the division by the total effect, and for that effect alone. Bars are 95% intervals."""
    return draw_noise(of_runs(run, evaluation.noise_trial), Look.of(**style))


def draw_noise(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    """A panel for each run, kind of DUD and span. Older tables have one for each run, and do not name it."""
    keys = table.reindex(columns=["run", "kind", "span"]).astype(object).fillna("")
    trials = list(table.groupby([keys[name] for name in keys], sort=False))
    titles = [
        f"{look.name(run)}\n{kind and f'{look.name(kind)}, on the {span}'}".strip() for (run, kind, span), _ in trials
    ]
    panels, markers = Panels(look, titles, narrowest=120), series_of(table["features"])
    for panel, (_, part) in enumerate(trials):
        # The levels stand at equal steps, since one of them may be 0.
        levels = sorted(part["noise_ratio"].unique())
        for index, (features, rows) in enumerate(part.groupby("features", sort=False)):
            steps = rows["noise_ratio"].map(levels.index) + 0.06 * (index - 1)
            bars = whiskers(rows["auroc"], rows["auroc_low"], rows["auroc_high"])
            panels.add(panel, features.capitalize(), **curve(steps, rows["auroc"], markers[features]), error_y=bars)
        panels.guide(panel, y0=0.5, y1=0.5)
        ticks = {"tickvals": list(range(len(levels))), "ticktext": [f"{level:.3g}" for level in levels]}
        panels.xs[panel] |= ticks | {"range": [-0.3, len(levels) - 0.7], "zeroline": False, "showgrid": False}
    panels.share_y([0.5, *table[["auroc", "auroc_low", "auroc_high"]].to_numpy().flat])
    return panels.figure("Noise / embeddings' spread", "AUROC")


def say_noise(table: pd.DataFrame, look: Look) -> str:
    effect, others = (table[(table["features"] == TOTAL_EFFECT) == is_alone] for is_alone in (True, False))
    own = others.drop_duplicates(["run", "method"])
    found = f"Over these strengths of noise, the AUROC of DUD's probe is {between(own['auroc'])}."
    if len(undivided := others[~others.index.isin(own.index)]):
        found += f" Without the division by the total effect it is {between(undivided['auroc'])}."
    return f"{found} That of the total effect alone, which needs no patching, is {between(effect['auroc'])}."
