"""The dozen figures that sum up several runs, with a panel for each, and the tables behind them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd

from mechuq.drawing.look import Look
from mechuq.evaluation.dud import DUD_KINDS
from mechuq.report import captions
from mechuq.report.contents import INTERVALS, MEANINGS, MOST_PANELS, Item, claim_table, transfers
from mechuq.report.numbers import Numbers

_MOST_PROBES = 9
_TABLES = {
    "metrics": ("Metrics", "AUROC, ECE, PRR and seconds of every run and method."),
    "leads": ("Leads", "The paired lead over each other method."),
    "learning-curves": ("Learning curves", "The difference is the paired lead over sequence probability."),
    "added-value": ("Beyond the likelihoods", "The likelihoods alone, and with each method's features."),
    "noise": ("DUD's noise", "The difference is the paired change from the method's own features."),
}


class Chapter(NamedTuple):
    """A figure of the story. `how` says how to read it, and `room` is the most runs that a page of it holds."""

    name: str
    title: str
    figure: str
    rows: Callable[[Numbers], pd.DataFrame]
    finding: Callable[[pd.DataFrame, Look], str]
    how: str
    room: int = MOST_PANELS


def _kind(kind: str, numbers: Numbers) -> pd.DataFrame:
    return numbers.table(kind)


def _untried(kind: str, numbers: Numbers) -> pd.DataFrame:
    """Without the levels of a noise trial, which have a figure of their own, or a run that holds little else."""
    table, trial = numbers.table(kind), numbers.table("noise")
    if table.empty or trial.empty:
        return table
    levels = trial.loc[~trial["method"].isin(DUD_KINDS), ["run", "method"]].drop_duplicates()
    shares = levels["run"].value_counts() / numbers.table("metrics")["run"].value_counts()
    named = pd.MultiIndex.from_frame(table[["run", "of" if "of" in table else "method"]])
    is_trial = named.isin(pd.MultiIndex.from_frame(levels)) | table["run"].isin(shares.index[shares >= 0.5])
    return table if is_trial.all() else table[~is_trial]


def _curves(numbers: Numbers) -> pd.DataFrame:
    table = _untried("learning-curves", numbers)
    return table[table["run"].isin(table["run"][table["labels"] > 0])] if len(table) else table


def _aurocs(numbers: Numbers) -> pd.DataFrame:
    table = _untried("metrics", numbers).filter(["run", "method", "subset", "auroc", "auroc_low", "auroc_high"])
    return table.dropna(subset="auroc") if len(table) else table


def _aurocs_of_several(numbers: Numbers) -> pd.DataFrame:
    return table if (table := _aurocs(numbers))["run"].nunique() > 1 else table[:0]


def _timed(numbers: Numbers) -> pd.DataFrame:
    table = _untried("metrics", numbers)
    return table[table["auroc"].notna() & (table["seconds_per_answer"] > 0)] if len(table) else table


def _carried_best(numbers: Numbers) -> pd.DataFrame:
    for _, table in transfers(numbers):
        means = table[table["train"] != table["test"]].groupby("method")["auroc"].mean().fillna(0)
        best = pd.concat([table[table["method"] == method] for method in means.nlargest(_MOST_PROBES).index])
        return best.assign(run=best["test"])
    return pd.DataFrame()


def _of_dud(kind: str, numbers: Numbers) -> pd.DataFrame:
    """Of each run's first DUD. The gradient's effects are on another scale, and are shown only if there is no other."""
    curves, table = _untried("restoration", numbers), _untried(kind, numbers)
    if curves.empty or table.empty:
        return pd.DataFrame()
    exact = curves[curves["quantity"] == "Restoration score"]
    return table.merge((exact if len(exact) else curves)[["run", "of"]].drop_duplicates("run"))


# fmt: off
_CHAPTERS = [
    Chapter("auroc", "Which method finds wrong answers?", "ranking", _aurocs, captions.ranking,
            f"{MEANINGS['auroc']} {INTERVALS} Those, and the controls, cannot come first."),
    Chapter("auroc-by-run", "Every method on every run", "overview", _aurocs_of_several, captions.overview,
            "A costly method may be judged on a subset of a run's answers.", room=16),
    Chapter("leads", "The lead over each method", "leads", partial(_kind, "leads"), captions.leads,
            f"Differences are paired, on the answers that both methods scored. {INTERVALS}"),
    Chapter("learning-curves", "Would more labels help?", "learning", _curves, captions.learning,
            "The band is the first method's 95% interval."),
    Chapter("cost", "What does each method cost?", "cost", _timed, captions.cost,
            f"Times include the answer's generation, and the cheapest method is at the top. {INTERVALS}", room=2),
    Chapter("rejection", "What is gained by rejecting answers?", "rejection", partial(_untried, "rejection"),
            captions.rejection, "Each panel has its run's best methods.", room=4),
    Chapter("transfer-1", "Does a probe carry over to other data?", "transfer", _carried_best, captions.transfer,
            "These are the probes that carry over best. The diagonal is cross-validated.", room=16),
    Chapter("added-value", "Do DUD's and FLUE's features add anything?", "added", partial(_untried, "added-value"),
            captions.added, f"A regression reads the token likelihoods, with or without them. {INTERVALS}", room=24),
    Chapter("noise", "Does DUD need stronger noise?", "noise", partial(_kind, "noise"), captions.noise,
            "Bars are 95% intervals."),
    Chapter("restoration", "DUD's restoration curves", "restoration", partial(_of_dud, "restoration"),
            captions.restoration, "Bands are standard errors.", room=4),
    Chapter("layer-auroc", "Does any one layer tell?", "layers", partial(_of_dud, "layers"), captions.layers,
            "Each site's DUD score is taken alone, with one standard deviation over the folds.", room=4),
    Chapter("claims", "The papers' claims", "claims", claim_table, captions.claims,
            "A claim holds if its whole 95% interval lies on the shaded side.", room=24),
]
# fmt: on


def story_figures(numbers: Numbers, look: Look) -> Iterator[Item]:
    """Each caption opens with its finding, and ends with the number of answers and the label rule."""
    for chapter in _CHAPTERS:
        if (table := chapter.rows(numbers)).empty:
            continue
        sizes = numbers.table("metrics", table["run"]).groupby("run", sort=False).size()
        shown = sizes.nlargest(chapter.room).index
        table = table[table["run"].isin(shown) & table.get("train", table["run"]).isin(shown)]
        sentences = [chapter.finding(table, look), chapter.how, _judged(numbers.table("runs", shown), look)]
        sentences += _subsets(table, numbers, look) if "of" in table else []
        if len(shown) < len(sizes):
            sentences.append(f"Of {len(sizes)} such runs, these are the {len(shown)} with the most methods.")
        yield Item(chapter.name, chapter.title, " ".join(sentences), table.copy, chapter.figure)


def story_tables(numbers: Numbers) -> Iterator[Item]:
    for kind, (title, caption) in _TABLES.items():
        if len(table := numbers.table(kind)):
            yield Item(kind, title, caption, table.copy)
    if len(table := claim_table(numbers)):
        yield Item("claims", "The papers' claims", "Each row names the label rule that it is under.", table.copy)


def _subsets(table: pd.DataFrame, numbers: Numbers, look: Look) -> list[str]:
    """For a figure of one method's features, where no hollow point can show that it saw only some answers."""
    shown = table[["run", "of"]].drop_duplicates().rename(columns={"of": "method"})
    rows = numbers.table("metrics").merge(shown).merge(numbers.table("runs")[["run", "labelled"]])
    return [
        f"On {look.name(row.run)}, {look.name(row.method)} is judged on {row.n:,} of them."
        for row in rows[rows["n"] < rows["labelled"]].itertuples()
    ]


def _judged(about: pd.DataFrame, look: Look) -> str:
    rules = " or ".join(map(look.name, about["label"].unique()))
    counts = " to ".join(dict.fromkeys(f"{count:,}" for count in (about["answers"].min(), about["answers"].max())))
    return f"A run has {counts} answers, labelled by {rules}."
