"""Figures of paired differences: a method's leads, added features, more labels, and the papers' claims."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, GREY, INK, NEGATIVE, RIGHT, Look, Style, curve, interval_band, series_of
from mechuq.drawing.panels import Panels, padded
from mechuq.errors import MechuqError
from mechuq.evaluation.paper_claims import FAILS, HOLDS, OPEN, PAPERS_RULE, all_claims
from mechuq.plots.style import Rows, between, by_run, joined, listed, of_runs, share
from mechuq.runs import Run

_SIDES = {1: ("Above 0", RIGHT, "diamond"), 0: ("Can't tell", GREY, "circle"), -1: ("Below 0", NEGATIVE, "square")}
_VERDICTS = {HOLDS: (RIGHT, "diamond"), OPEN: (GREY, "circle"), FAILS: (NEGATIVE, "square")}
_APART = 3.5  # pixels from the middle of a run's row to each of its two labels


def leads(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The AUROC of `combined`, or of another method, minus each rival's, with its 95% interval."""
    return draw_leads(of_runs(run, lambda one: evaluation.leads(one, method)), Look.of(**style))


def draw_leads(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    order = table.groupby("other")["difference"].mean().sort_values(kind="stable").index.tolist()
    panels = _differences(look, titles, parts, "other", order)
    return panels.drawn([f"{look.name(part['method'].iloc[0])}'s lead in AUROC" for part in parts], "Rival")


def say_leads(table: pd.DataFrame, look: Look) -> str:
    by_run = table.groupby("run", sort=False)
    ahead, behind = (by_run["low"].min(skipna=False) > 0), (by_run["high"].min() < 0)
    return (
        f"{listed(table['method'].unique(), look)} is clearly ahead of every other method on "
        f"{share(ahead.sum(), len(ahead))}, and clearly behind some method on {share(behind.sum(), len(behind))}. "
        f"Its lead over the strongest rival is {between(by_run['difference'].min(), '.3f')}."
    )


def added_value(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """The change in AUROC when DUD's or FLUE's features join the likelihoods, with its 95% interval."""
    return draw_added(of_runs(run, evaluation.added_value), Look.of(**style))


def draw_added(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    """One run has a row for each method. Several have a panel for each method, and a row each."""
    if "run" not in table:
        panels = _differences(look, [""], [table], "method", table["method"].tolist())
        return panels.drawn("AUROC added to the likelihoods", "Features")
    methods, parts = zip(*table.groupby("method", sort=False), strict=True)
    panels = _differences(look, [*map(look.name, methods)], parts, "run", table["run"].unique().tolist())
    return panels.drawn("AUROC added", "Run")


def say_added(table: pd.DataFrame, look: Look) -> str:
    if (clear := table[table["low"] > 0]).empty:
        return "No method's features clearly add to what the token likelihoods know."
    methods = clear.groupby("method", sort=False)["run"]
    sentences = [
        f"{look.name(method)} clearly adds to the likelihoods on {listed(runs, look)}." for method, runs in methods
    ]
    rest = ", and no other gain is clear" * (len(clear) < len(table))
    return " ".join([*sentences, f"The largest of these gains is {clear['difference'].max():.3f}{rest}."])


def _differences(look: Look, titles: list[str], parts: Sequence[pd.DataFrame], row: str, order: list[str]) -> Rows:
    panels = Rows(look, titles, order, [part[row] for part in parts])
    scale = padded([0, *pd.concat(parts)[["difference", "low", "high"]].to_numpy().flat])
    for name, colour, symbol in _SIDES.values():
        panels.key(name, colour, symbol)
    for panel, part in enumerate(parts):
        for side, rows in part.groupby(np.select([part["low"] > 0, part["high"] < 0], [1, -1], 0)):
            panels.points(panel, rows, [row, "difference", "low", "high"], *_SIDES[side][1:])
        panels.guide(panel, x0=0, x1=0)
        panels.xs[panel]["range"] = scale
    return panels


def learning_curves(
    run: Run | Iterable[Run], methods: Sequence[str] | None = None, **style: Unpack[Style]
) -> go.Figure:
    """A panel for each run. The dashed line is `sequence_probability`, which needs no label. The first method's band
    is its 95% interval."""
    return draw_learning(of_runs(run, lambda one: evaluation.learning_curves(one, methods)), Look.of(**style))


def draw_learning(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    trained = table[table["labels"] > 0]
    panels, markers = Panels(look, titles), series_of(trained["method"])
    doubling = [25 * 2**step for step in range(20)]
    axis = panels.log_axis(trained["labels"], doubling if trained["labels"].min() == 25 else trained["labels"].unique())
    shown = [0.5, *table["auroc"]]
    for panel, part in enumerate(parts):
        for index, (method, rows) in enumerate(part[part["labels"] > 0].groupby("method", sort=False)):
            if index == 0:
                ends = rows["auroc_low"], rows["auroc_high"]
                panels.add(panel, **interval_band(rows["labels"], *ends, markers[method]["color"]))
                shown += [*ends[0], *ends[1]]
            panels.add(panel, look.name(method), **curve(rows["labels"], rows["auroc"], markers[method]))
        for flat in part[part["labels"] == 0].itertuples():
            across, line = [10**end for end in axis["range"]], {"color": INK, "dash": "4px,3px", "width": 1.2}
            panels.add(panel, look.name(flat.method), x=across, y=[flat.auroc] * 2, mode="lines", line=line)
        panels.xs[panel] |= axis
    panels.share_y(shown)
    return panels.figure("Training labels", "AUROC")


def say_learning(table: pd.DataFrame, look: Look) -> str:
    curves = table[table["labels"] > 0].groupby(["method", "run"], sort=False)
    last = curves.tail(1).assign(step=curves["auroc"].diff())
    if not last["step"].count():
        return "There are too few labels for a curve."
    found = f"The last step in labels typically changes a probe's AUROC by {last['step'].median():z.2f}."
    if (table["labels"] == 0).any():
        beats = (last["low"] > 0).groupby(last["method"], sort=False).agg(["sum", "size"])
        best = beats["sum"].idxmax()
        if not beats["sum"].any():
            return f"{found} Even with all labels, none clearly beats sequence probability, which needs none."
        found += f" With all labels, {look.name(best)} clearly beats sequence probability on {share(*beats.loc[best])}."
        if never := beats.index[beats["sum"] == 0].tolist():
            found += f" {listed(never, look)} never {'do' if len(never) > 1 else 'does'}."
    return found


def claims(runs: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """A panel for each claim, with each run's 95% interval. The claim holds on the shaded side of its bound."""
    return draw_claims(evaluation.claims(runs), Look.of(**style))


def draw_claims(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    """Where a run is tested under two rules, every row under the papers' is drawn hollow, and lower."""
    if table.empty:
        raise MechuqError("These runs test none of the papers' claims.")
    has_both = "own_label" in table and not table["own_label"].all()
    table = table.assign(subset=has_both and table["label"].isin(PAPERS_RULE))
    texts, parts = zip(*table.groupby("claim", sort=False), strict=True)
    apart = _APART if has_both else 0
    order = table["run"].unique().tolist()
    panels = Rows(look, texts, order, [part["run"] for part in parts], narrowest=105, pitch=12 + 1.5 * apart)
    for verdict, marker in _VERDICTS.items():
        panels.key(verdict.capitalize(), *marker)
    if apart:
        panels.key(f"Under {look.name(table['label'][table['subset']].iloc[0])}", INK, "circle-open")
    for panel, part in enumerate(parts):
        for (verdict, is_second), rows in part.groupby(["verdict", "subset"]):
            shift = apart if is_second else -apart
            panels.points(panel, rows, ["run", "value", "low", "high"], *_VERDICTS[verdict], shift)
        left, right = panels.xs[panel]["range"] = padded(part[["value", "low", "high", "bound"]], 0.1)
        side = {"x0": part["bound"].iloc[0], "x1": left if part["needs"].iloc[0] == "under" else right}
        panels.shade(panel, RIGHT, **side)
    units = {claim.text: claim.unit for claim in all_claims()}
    return panels.drawn([units.get(text, "Value") for text in texts], "Run")


def say_claims(table: pd.DataFrame, look: Look) -> str:
    own, other = table[table["own_label"]], table[~table["own_label"]]
    of_variant, sentences = own["claim"].isin([claim.text for claim in all_claims() if claim.of_variant]), []
    for is_ours, rows in own.groupby(of_variant):
        whose = "noising and the tuned lens, which are not the papers' methods" if is_ours else "the papers' methods"
        holds, fails, unclear = ((rows["verdict"] == verdict).sum() or "none" for verdict in (HOLDS, FAILS, OPEN))
        sentences.append(
            f"In the tests of {whose}, a claim holds in {holds}, fails in {fails} and is open in {unclear}."
        )
        for verdict, word in ((HOLDS, "hold"), (FAILS, "fail")):
            always = (rows["verdict"] == verdict).groupby(rows["claim"], sort=False).all()
            if texts := [f"“{text}”" for text in always.index[always]]:
                sentences.append(f"{joined(texts)} {word}{'s' * (len(texts) == 1)} wherever tested.")
    if len(both := own.merge(other, on=["claim", "run"])):
        changed = (both["verdict_x"] != both["verdict_y"]).sum()
        sentences.append(
            f"Under {look.name(other['label'].iloc[0])}, {changed or 'none'} of the {len(both)} verdicts change."
        )
    return " ".join(sentences)
