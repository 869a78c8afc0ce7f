"""What each figure of the story shows, in a sentence or two that are worked out from its numbers."""

from collections.abc import Iterable

import pandas as pd

from mechuq.drawing.look import Look
from mechuq.evaluation.comparison import CONTROLS, on_the_same_examples
from mechuq.evaluation.paper_claims import FAILS, HOLDS, OPEN


def ranking(table: pd.DataFrame, look: Look) -> str:
    best = _leaders(table)
    wins = sorted(best.groupby("method", sort=False)["run"].agg(list).items(), key=lambda pair: -len(pair[1]))
    places = [f"{look.name(method)} comes first on {_listed(runs, look)}." for method, runs in wins]
    found = f"{' '.join(places)} The first has an AUROC of {_span(best['auroc'])}."
    guessing = best["run"][best["auroc_low"] <= 0.5]
    return f"{found} On {_listed(guessing, look)} that is not clearly above chance." if len(guessing) else found


def overview(table: pd.DataFrame, look: Look) -> str:
    firsts = _leaders(table)["method"].value_counts(sort=False).sort_values(ascending=False, kind="stable")
    held = table[table["method"] == firsts.index[0]]
    found = f"{look.name(firsts.index[0])} comes first most often, on {_share(firsts.iloc[0], len(held))} with it."
    papers = table[table["method"].isin(["dud", "dud_gradient", "flue", "sequence_probability"])]
    spans = [f"{look.name(method)} has {_span(rows['auroc'])}" for method, rows in papers.groupby("method")]
    return f"{found} {'; '.join(spans)}." if spans else found


def leads(table: pd.DataFrame, look: Look) -> str:
    by_run = table.groupby("run", sort=False)
    ahead, behind = (by_run["low"].min(skipna=False) > 0), (by_run["high"].min() < 0)
    return (
        f"{_listed(table['method'].unique(), look)} is clearly ahead of every other method on "
        f"{_share(ahead.sum(), len(ahead))}, and clearly behind one on {behind.sum()}. "
        f"Its lead over the strongest rival is {_span(by_run['difference'].min(), '+.3f')}."
    )


def learning(table: pd.DataFrame, look: Look) -> str:
    curves = table[table["labels"] > 0].groupby(["method", "run"], sort=False)
    last = curves.tail(1).assign(step=curves["auroc"].diff()).groupby("method", sort=False)
    steps = [f"{_span(rows['step'], '+z.2f')} for {look.name(name)}" for name, rows in last if rows["step"].count()]
    sentences = [f"The last step in labels changes AUROC by {'; '.join(steps)}."] if steps else []
    if (table["labels"] == 0).any():
        counts = [f"{look.name(name)} on {_share((rows['low'] > 0).sum(), len(rows))}" for name, rows in last]
        sentences.append(f"With all labels, these are clearly above the dashed line: {'; '.join(counts)}.")
    return " ".join(sentences) or "There are too few labels for a curve."


def added(table: pd.DataFrame, look: Look) -> str:
    return " ".join(
        f"{look.name(method)} changes AUROC by {_span(rows['difference'], '+.3f')}, and clearly adds to the "
        f"likelihoods on {_share((rows['low'] > 0).sum(), len(rows))}."
        for method, rows in table.groupby("method", sort=False)
    )


def noise(table: pd.DataFrame, look: Look) -> str:
    sentences = []
    for run, own in table.groupby("run", sort=False):
        levels = ", ".join(f"{ratio:.3g}" for ratio in own["noise_ratio"].unique())
        values = [
            f"{', '.join(f'{value:.2f}' for value in rows['auroc'])} ({features})"
            for features, rows in own.groupby("features", sort=False)
        ]
        sentences.append(f"On {look.name(run)}, at {levels} times the spread, AUROC is {'; '.join(values)}.")
    return " ".join(sentences)


def claims(table: pd.DataFrame, look: Look) -> str:
    own, other = table[table["own_label"]], table[~table["own_label"]]
    counts = own["verdict"].value_counts().reindex([HOLDS, FAILS, OPEN], fill_value=0)
    sentences = [
        "Of {} tests, the claim holds in {}, does not hold in {}, and {} can't tell.".format(len(own), *counts)
    ]
    for verdict, words in ((HOLDS, "Holds on every run"), (FAILS, "Fails on every run")):
        always = (own["verdict"] == verdict).groupby(own["claim"], sort=False).all()
        sentences += [f"{words}: {'; '.join(always.index[always])}."] if always.any() else []
    if len(both := own.merge(other, on=["claim", "run"])):
        changed = (both["verdict_x"] != both["verdict_y"]).sum()
        sentences.append(f"Under {look.name(other['label'].iloc[0])}, {changed} of {len(both)} verdicts change.")
    return " ".join(sentences)


def cost(table: pd.DataFrame, look: Look) -> str:
    sentences = []
    for best in _leaders(table).itertuples():
        own = table[table["run"] == best.run]
        slowest = own.loc[own["seconds_per_answer"].idxmax()]
        sentence = f"On {look.name(best.run)}, {look.name(best.method)} has the highest AUROC, {best.auroc:.2f}, at "
        sentence += f"{best.seconds_per_answer:.2g} seconds an answer."
        if slowest.method != best.method:
            times = slowest.seconds_per_answer / best.seconds_per_answer
            sentence += f" {look.name(slowest.method)} takes {times:.1f} times as long, and has {slowest.auroc:.2f}."
        sentences.append(sentence)
    return " ".join(sentences)


def restoration(table: pd.DataFrame, look: Look) -> str:
    is_first = (table["module"] == "mlp") & (table["layer"] == 0)
    found = f"Layer 0's MLP has a mean of {_span(table['mean'][is_first])}, and all other sites of "
    found += f"{_span(table['mean'][~is_first])}."
    right, wrong = (table[table["answers"] == kind] for kind in ("right", "wrong"))
    if len(both := right.merge(wrong, on=["run", "module", "layer"])):
        apart = (both["mean_x"] - both["mean_y"]).abs() > 2 * (both["error_x"] ** 2 + both["error_y"] ** 2) ** 0.5
        found += f" Right and wrong answers differ by over two standard errors at {apart.mean():.0%} of the sites."
    return found


def layers(table: pd.DataFrame, look: Look) -> str:
    by_run = table.groupby("run")["auroc"]
    return (
        f"The median site of a run has an AUROC of {_span(by_run.median())}. Its best has {_span(by_run.max())}, "
        "which flatters it, as the best of many."
    )


def transfer(table: pd.DataFrame, look: Look) -> str:
    is_own = table["train"] == table["test"]
    both = table[~is_own].merge(table[is_own], on=["method", "test"], suffixes=("", "_own"))
    both = both.dropna(subset=["auroc", "auroc_own"])
    if both.empty:
        return "No probe could be trained on one run and tested on another."
    means = both.groupby("method")[["auroc", "auroc_own"]].mean()
    best, change = means["auroc"].idxmax(), means["auroc"] - means["auroc_own"]
    return (
        f"Trained on another run, a probe's mean AUROC changes by {_span(change, '+.2f')}. "
        f"{look.name(best)} is then the best, with {means['auroc'][best]:.2f}."
    )


def rejection(table: pd.DataFrame, look: Look) -> str:
    changes = []
    for run, own in table.groupby("run", sort=False):
        best = own[own["method"] == own["method"].iloc[0]]
        half = best.loc[(best["rejected"] - 0.5).abs().idxmin()]
        changes.append(f"from {half.random:.0%} to {half.accuracy:.0%} on {look.name(run)} ({look.name(half.method)})")
    return f"Rejecting the riskier half by the best method takes accuracy {'; '.join(changes)}."


def _leaders(metrics: pd.DataFrame) -> pd.DataFrame:
    """Each run's best row, among methods judged on the same answers. A control leads only where nothing else can."""
    best = []
    for _, own in metrics.groupby("run", sort=False):
        rivals = own[~own["method"].isin(CONTROLS)]
        best.append(on_the_same_examples(rivals if len(rivals) else own).nlargest(1, "auroc"))
    return pd.concat(best)


def _span(values: pd.Series, form: str = ".2f") -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (values.min(), values.max())))


def _share(count: int, runs: int) -> str:
    return f"{count} of {runs} {'run' if runs == 1 else 'runs'}"


def _listed(names: Iterable[str], look: Look) -> str:
    *others, last = (name.replace(", ", " ") for name in map(look.name, names))
    return f"{', '.join(others)} and {last}" if others else last
