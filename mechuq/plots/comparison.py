"""Figures that set methods side by side: their ranking, cost, reliability and rejection curves.

They stand for DUD's Tables 1, 6, 7 and 9, and FLUE's Tables 1 to 3.
"""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels, padded
from mechuq.drawing.style import GREY, RIGHT, curve, series_of
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation import evaluate, held_out, metrics
from mechuq.evaluation.comparison import CONTROLS, METRICS, compared_rows, on_the_same_examples
from mechuq.evaluation.heldout import labels, raw_scores
from mechuq.plots.style import Rows, by_run, listed, of_runs, span
from mechuq.runs import Run

_TICKS = [step * 10.0**power for power in range(-5, 5) for step in (1, 3)]
_AUROC = ["auroc", "auroc_low", "auroc_high"]
_SAME_TIME = 1.05  # closer times than this are ordered by the clock's noise
_POINTS = 200


def method_ranking(runs: Run | Iterable[Run], metric: str = "auroc", **style: Unpack[Style]) -> go.Figure:
    """A panel for each run, with each method's point and 95% interval. A hollow one is from a subset."""
    require_choice("metric", metric, METRICS)
    return draw_ranking(ranking_table(evaluate(runs, progress=False), metric), Look.of(**style))


def ranking_table(metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    table = metrics[["run", "method", "subset", metric, f"{metric}_low", f"{metric}_high"]].dropna(subset=metric)
    if table.empty:
        raise MechuqError(f"No method has an {metric.upper()}: that needs both right and wrong answers.")
    return table


def draw_ranking(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    [metric] = table.columns.intersection(METRICS)
    columns = [metric, f"{metric}_low", f"{metric}_high"]
    titles, parts = by_run(table, look)
    panels = Rows(look, titles, best_first(table, metric), [part["method"] for part in parts])
    for panel, part in enumerate(parts):
        panels.points(panel, part, ["method", *columns])
        panels.xs[panel]["range"] = padded([*table[columns].to_numpy().flat, *([0.5] if metric == "auroc" else [])])
        if metric == "auroc":
            panels.guide(panel, x0=0.5, x1=0.5)
    return panels.drawn(metric.upper(), "Method")


def best_first(table: pd.DataFrame, metric: str) -> list[str]:
    """By the mean distance from each run's median, so that a method gains nothing by having met only easy runs."""
    above = table[metric] - table.groupby("run")[metric].transform("median")
    return above.groupby(table["method"]).mean().sort_values(ascending=metric == "ece", kind="stable").index.tolist()


def _leading_methods(run: Run, methods: Iterable[str] | None, count: int = 5) -> list[str]:
    """The methods named, or else the best few by AUROC, since more curves than that cannot be told apart."""
    if methods is not None:
        return list(methods)
    table = evaluate(run, progress=False).dropna(subset="auroc")
    if table.empty:
        raise MechuqError("No method has an AUROC: that needs both right and wrong answers.")
    return on_the_same_examples(table).nlargest(count, "auroc")["method"].tolist()


def say_ranking(table: pd.DataFrame, look: Look) -> str:
    best = leaders(table)
    wins = sorted(best.groupby("method", sort=False)["run"].agg(list).items(), key=lambda pair: -len(pair[1]))
    places = [f"{look.name(method)} comes first on {listed(runs, look)}." for method, runs in wins]
    found = f"{' '.join(places)} The first has an AUROC of {span(best['auroc'])}."
    guessing = best["run"][best["auroc_low"] <= 0.5]
    return f"{found} On {listed(guessing, look)} that is not clearly above chance." if len(guessing) else found


def leaders(metrics: pd.DataFrame) -> pd.DataFrame:
    """Each run's best row, among methods judged on the same answers. A control leads only where nothing else can."""
    best = []
    for _, own in metrics.groupby("run", sort=False):
        rivals = own[~own["method"].isin(CONTROLS)]
        best.append(on_the_same_examples(rivals if len(rivals) else own).nlargest(1, "auroc"))
    return pd.concat(best)


def cost_against_auroc(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """A row for each method, the cheapest first: its seconds per answer, with all the shared work that it needs, and
    its AUROC. A hollow point is from a subset."""
    return draw_cost(evaluate(run, progress=False), Look.of(**style))


def _timed(metrics: pd.DataFrame) -> pd.DataFrame:
    table = metrics[metrics["auroc"].notna() & (metrics["seconds_per_answer"] > 0)]
    if table.empty:
        raise MechuqError("No method has both an AUROC and a measured time.")
    return table


def unbeaten(metrics: pd.DataFrame) -> pd.Series:
    """Whether each method has the highest AUROC of those that take about as long, or less."""
    seconds, auroc = metrics["seconds_per_answer"], metrics["auroc"]
    return auroc >= seconds.map(lambda own: auroc[seconds <= own * _SAME_TIME].max())


def draw_cost(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    table = _timed(table)
    titles, parts = by_run(table, look)
    seconds = table["seconds_per_answer"]
    relative = seconds / seconds.groupby(table.get("run", pd.Series(0, table.index))).transform("min")
    order = relative.groupby(table["method"]).mean().sort_values(kind="stable").index.tolist()
    twice = [title if len(parts) > 1 else "" for title in titles for _ in range(2)]
    panels = Rows(look, twice, order, [part["method"] for part in parts for _ in range(2)], narrowest=58, gap=20)
    panels.key("No method as cheap is better", RIGHT, "diamond")
    for index, part in enumerate(parts):
        part = part.sort_values(["seconds_per_answer", "auroc"], ascending=[True, False])
        for is_best, rows in part.groupby(unbeaten(part)):
            marker = (RIGHT, "diamond") if is_best else (GREY, "circle")
            panels.points(2 * index, rows, ["method", "seconds_per_answer"], *marker)
            panels.points(2 * index + 1, rows, ["method", *_AUROC], *marker)
        own = part["seconds_per_answer"]
        ticks = [tick for tick in _TICKS if own.min() <= tick <= own.max()]
        extremes = [float(f"{end:.2g}") for end in (own.min(), own.max())]
        panels.xs[2 * index] |= panels.log_axis([*own, *extremes], ticks if len(ticks) > 1 else extremes)
        panels.xs[2 * index + 1]["range"] = padded([0.5, *table[_AUROC].to_numpy().flat])
        panels.guide(2 * index + 1, x0=0.5, x1=0.5)
    return panels.drawn(["Seconds per answer", "AUROC"] * len(parts), "Method")


def say_cost(table: pd.DataFrame, look: Look) -> str:
    sentences = []
    for best in leaders(table).itertuples():
        own = table[table["run"] == best.run]
        slowest = own.loc[own["seconds_per_answer"].idxmax()]
        sentence = f"On {look.name(best.run)}, {look.name(best.method)} has the highest AUROC, {best.auroc:.2f}, at "
        sentence += f"{best.seconds_per_answer:.2g} seconds an answer."
        if slowest.method != best.method:
            times = slowest.seconds_per_answer / best.seconds_per_answer
            sentence += f" {look.name(slowest.method)} takes {times:.1f} times as long, and has {slowest.auroc:.2f}."
        sentences.append(sentence)
    return " ".join(sentences)


def reliability(run: Run | Iterable[Run], methods: Iterable[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """Accuracy against 1 - risk in ten bins, for the best three methods by default. Larger points hold more answers."""
    chosen = None if methods is None else list(methods)
    return draw_reliability(of_runs(run, lambda one: reliability_table(one, chosen)), Look.of(**style))


def reliability_table(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    tables, judged = [], compared_rows(run)
    for method in _leading_methods(run, methods, 3):
        risk, rows = held_out(run, method).risk, judged[method][0]
        tables.append(metrics.reliability(labels(run).wrong[rows], risk[rows]).assign(method=method))
    return pd.concat(tables, ignore_index=True)


def draw_reliability(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    panels, markers = Panels(look, titles), series_of(table["method"])
    for panel, part in enumerate(parts):
        for method, bins in part.groupby("method", sort=False):
            marker = markers[method] | {"size": 3 + 10 * np.sqrt(bins["n"] / bins["n"].sum())}
            counts = [f"n = {count}" for count in bins["n"]]
            panels.add(panel, look.name(method), **curve(bins["confidence"], bins["accuracy"], marker), text=counts)
        panels.guide(panel, x0=0, y0=0, x1=1, y1=1)
        panels.xs[panel] |= {"range": [-0.05, 1.05], "zeroline": False}
    panels.share_y([0, 1], zeroline=False)
    return panels.figure("Predicted chance of being right", "Share that was right")


def rejection_curves(
    run: Run | Iterable[Run], methods: Iterable[str] | None = None, **style: Unpack[Style]
) -> go.Figure:
    """The accuracy of the answers kept, as those with the highest scores are rejected. By default the best four."""
    chosen = None if methods is None else list(methods)
    return draw_rejection(of_runs(run, lambda one: rejection_table(one, chosen)), Look.of(**style))


def rejection_table(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    chosen = _leading_methods(run, methods, 4)
    scores, judged = [raw_scores(run, method) for method in chosen], compared_rows(run)
    rows = np.all([judged[method][0] for method in chosen], axis=0)
    curves = [
        metrics.rejection_curve(labels(run).wrong[rows], score[rows]).assign(method=method)
        for method, score in zip(chosen, scores, strict=True)
    ]
    return pd.concat([curve.iloc[:: 1 + rows.sum() // _POINTS] for curve in curves], ignore_index=True)


def draw_rejection(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    panels, markers = Panels(look, titles), series_of(table["method"])
    colours = [marker["color"] for marker in markers.values()]
    for panel, part in enumerate(parts):
        for method, rows in part.groupby("method", sort=False):
            is_reused = colours.index(markers[method]["color"]) < list(markers).index(method)
            line = {"color": markers[method]["color"], "width": 1.3, "dash": "6px,2px" if is_reused else "solid"}
            panels.add(panel, look.name(method), x=rows["rejected"], y=rows["accuracy"], mode="lines", line=line)
    for panel, part in enumerate(parts):
        rows = part.drop_duplicates("rejected")
        for column, name, dash in (("oracle", "Best possible", "1px,2px"), ("random", "Random", "4px,3px")):
            line = {"color": GREY, "dash": dash, "width": 1}
            panels.add(panel, name, x=rows["rejected"], y=rows[column], mode="lines", line=line)
        panels.xs[panel] |= {"range": [0, 1]}
    panels.share_y([1, *table["accuracy"], *table["random"]], zeroline=False)
    return panels.figure("Share of answers rejected", "Accuracy of the rest")


def say_rejection(table: pd.DataFrame, look: Look) -> str:
    changes = []
    for run, own in table.groupby("run", sort=False):
        best = own[own["method"] == own["method"].iloc[0]]
        half = best.loc[(best["rejected"] - 0.5).abs().idxmin()]
        changes.append(f"from {half.random:.0%} to {half.accuracy:.0%} on {look.name(run)} ({look.name(half.method)})")
    return f"Rejecting the riskier half by the best method takes accuracy {'; '.join(changes)}."
