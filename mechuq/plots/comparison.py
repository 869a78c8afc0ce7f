"""Figures that set methods side by side: their ranking, cost, reliability, rejection curves and maps of AUROC.

They stand for DUD's Figure 5 and Tables 1, 6, 7 and 9 to 11, and FLUE's Tables 1 to 3.
"""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import (
    COLOUR_BAR,
    DEFAULT,
    GREY,
    INK,
    LINE,
    RIGHT,
    SMALL,
    Look,
    Style,
    colour_bar,
    curve,
    series_of,
)
from mechuq.drawing.panels import Panels, padded
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation import evaluate
from mechuq.evaluation.comparison import CONTROLS, METRICS, on_the_same_examples
from mechuq.plots.style import Rows, between, by_run, in_a_sentence, joined, listed, of_runs, share
from mechuq.runs import Run

_TICKS = [step * 10.0**power for power in range(-5, 5) for step in (1, 3)]
_AUROC = ["auroc", "auroc_low", "auroc_high"]
_SAME_TIME = 1.05  # closer times than this are ordered by the clock's noise
# Light enough throughout for black numbers.
_PALE_TO_GREEN = [[0, "#f4f4f4"], [0.4, "#d3ecd4"], [1, "#2fb388"]]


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


def say_ranking(table: pd.DataFrame, look: Look) -> str:
    best = leaders(table)
    wins = sorted(best.groupby("method", sort=False)["run"].agg(list).items(), key=lambda pair: -len(pair[1]))
    places = [f"{look.name(method)} comes first on {listed(runs, look)}." for method, runs in wins]
    found = f"{' '.join(places)} The best AUROC of a run is {between(best['auroc'])}."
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


def timed(metrics: pd.DataFrame) -> pd.DataFrame:
    return metrics[metrics["auroc"].notna() & (metrics["seconds_per_answer"] > 0)]


def unbeaten(metrics: pd.DataFrame) -> pd.Series:
    """Whether each method has the highest AUROC of those that take about as long, or less."""
    seconds, auroc = metrics["seconds_per_answer"], metrics["auroc"]
    return auroc >= seconds.map(lambda own: auroc[seconds <= own * _SAME_TIME].max())


def draw_cost(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    if (table := timed(table)).empty:
        raise MechuqError("No method has both an AUROC and a measured time.")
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
        sentence = (
            f"On {in_a_sentence(best.run, look)}, {look.name(best.method)} has the highest AUROC, {best.auroc:.2f}, at "
        )
        sentence += f"{best.seconds_per_answer:.2g} seconds an answer."
        if slowest.method != best.method:
            times = slowest.seconds_per_answer / best.seconds_per_answer
            sentence += f" {look.name(slowest.method)} takes {times:.1f} times as long, and has {slowest.auroc:.2f}."
        sentences.append(sentence)
    return " ".join(sentences)


def reliability(run: Run | Iterable[Run], methods: Iterable[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """Accuracy against 1 - risk in ten bins, for the best three methods by default. Larger points hold more answers."""
    chosen = None if methods is None else list(methods)
    return draw_reliability(of_runs(run, lambda one: evaluation.reliability(one, chosen)), Look.of(**style))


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
    return draw_rejection(of_runs(run, lambda one: evaluation.rejection_curves(one, chosen)), Look.of(**style))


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
        changes.append(f"from {half.random:.0%} to {half.accuracy:.0%} on {in_a_sentence(run, look)}")
    return f"Rejecting the riskier half of the answers, by each run's best method, takes accuracy {joined(changes)}."


def transfer_maps(runs: Iterable[Run], methods: Sequence[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """A map of AUROC for each probe. Rows are the training runs, and columns the test runs."""
    return draw_transfer(evaluation.transfer(runs, methods, progress=False), Look.of(**style))


def draw_transfer(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    if table.empty:
        raise MechuqError("These runs have no trained method in common.")
    names = table["train"].unique()
    grids = {
        method: rows.pivot(index="train", columns="test", values="auroc").reindex(index=names, columns=names)
        for method, rows in table.groupby("method", sort=False)
    }
    return _maps(grids, "Tested on", "Trained on", look)


def say_transfer(table: pd.DataFrame, look: Look) -> str:
    is_own = table["train"] == table["test"]
    both = table[~is_own].merge(table[is_own], on=["method", "test"], suffixes=("", "_own"))
    both = both.dropna(subset=["auroc", "auroc_own"])
    if both.empty:
        return "No probe could be trained on one run and tested on another."
    means = both.groupby("method")[["auroc", "auroc_own"]].mean()
    best, change = means["auroc"].idxmax(), means["auroc"] - means["auroc_own"]
    return (
        f"Trained on another run, the median probe {'loses' if change.median() < 0 else 'gains'} "
        f"{abs(change.median()):.2f} of AUROC. {look.name(best)} is then the best, with {means['auroc'][best]:.2f}."
    )


def draw_overview(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    grid = table.pivot(index="method", columns="run", values="auroc")
    return _maps({"": grid.loc[best_first(table, "auroc"), table["run"].unique()]}, "Run", "Method", look)


def say_overview(table: pd.DataFrame, look: Look) -> str:
    firsts = leaders(table)["method"].value_counts(sort=False).sort_values(ascending=False, kind="stable")
    held = table[table["method"] == firsts.index[0]]
    found = f"{look.name(firsts.index[0])} comes first most often, on {share(firsts.iloc[0], len(held))} that it is in."
    papers = table[table["method"].isin(["dud", "flue", "flue_tuned"])].groupby("method")
    ranges = [f"{between(rows['auroc'])} for {look.name(method)}" for method, rows in papers]
    return f"{found} AUROC is {joined(ranges)}." if ranges else found


def _maps(grids: dict[str, pd.DataFrame], x_title: str, y_title: str, look: Look) -> go.Figure:
    """The grids have the same rows and columns."""
    first, room, cell = next(iter(grids.values())), 0.4 * look.column, look.measure("0.00") + 4
    rows, columns = ([look.name(name) for name in names] for names in (first.index, first.columns))
    left, lines_down = _extent(rows, room, look)
    panels = Panels(look, [*map(look.name, grids)], max(cell * len(columns), 80), left + 3, COLOUR_BAR, gap=10)
    width = panels.panel_width / len(columns)
    is_upright = max(map(look.measure, columns)) + 4 <= width
    column_room = room if width >= 2 * LINE else 2 * room  # narrow columns have no room for a second line
    below = LINE if is_upright else _extent(columns, column_room, look)[0] + 4
    bare = {"showline": False, "ticks": "", "ticklabelstandoff": 3, "showgrid": False, "zeroline": False}
    numbers = {"texttemplate": "%{z:.2f}", "textfont": {"size": SMALL, "color": INK}} if width >= cell else {}
    for panel, grid in enumerate(grids.values()):
        panels.add(panel, type="heatmap", z=grid.to_numpy(), coloraxis="coloraxis", hoverongaps=False, **numbers)
        panels.xs[panel] = bare | _ticks(columns, column_room, look) | {"tickangle": 0 if is_upright else -90}
        panels.ys[panel] = bare | _ticks(rows, room, look) | {"range": [len(rows) - 0.5, -0.5]}
    height = max(64, len(rows) * max(LINE * lines_down, 18 if len(rows) < 10 else 0))
    bar = colour_bar("AUROC") | {"lenmode": "pixels", "len": min(150, panels.down * height + 20)}
    scale = {"colorscale": _PALE_TO_GREEN, "cmin": 0.5, "cmax": 1, "colorbar": bar}
    return panels.figure(x_title, y_title, height, below, coloraxis=scale)


def _extent(names: Sequence[str], room: float, look: Look) -> tuple[float, int]:
    """The longest line of the names, and the most lines that one takes."""
    broken = [look.lines(name, room) for name in names]
    return max(look.measure(line) for lines in broken for line in lines), max(map(len, broken))


def _ticks(names: Sequence[str], room: float, look: Look) -> dict[str, list]:
    return {"tickvals": list(range(len(names))), "ticktext": [look.wrapped(name, room) for name in names]}
