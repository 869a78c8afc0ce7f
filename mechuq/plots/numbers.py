"""All that a report shows, as tables with a column `run`. They hold no text of a dataset, so they can be published."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mechuq.evaluation.comparison import model_numbers
from mechuq.evaluation.dud import DUD_KINDS
from mechuq.evaluation.paper_claims import by_claim
from mechuq.plots.comparison import timed
from mechuq.plots.dud import ESTIMATE

_MOST_PROBES, _FEW_DUDS = 9, 4


@dataclass(frozen=True)
class Numbers:
    """A table for each analysis. Where a run can have several of one, the column `of` names the method."""

    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Iterable[tuple[str, pd.DataFrame]]) -> "Numbers":
        """From pairs of a kind and some of its rows."""
        by_kind: dict[str, list[pd.DataFrame]] = {}
        for kind, table in parts:
            if len(table):
                by_kind.setdefault(kind, []).append(table)
        return cls({kind: pd.concat(by_kind[kind], ignore_index=True) for kind in sorted(by_kind)})

    @property
    def runs(self) -> list[str]:
        return self.table("runs")["run"].tolist()

    def table(self, kind: str, runs: Iterable[str] | None = None) -> pd.DataFrame:
        """Without rows, if no run has that analysis."""
        table = self.tables.get(kind, pd.DataFrame({"run": []}))
        return table if runs is None else table[table["run"].isin(list(runs))].reset_index(drop=True)

    def of_run(self, kind: str, run: str) -> dict[str, pd.DataFrame]:
        """By method, or under "" where the kind has none."""
        table = self.table(kind, [run]).drop(columns="run")
        if "of" not in table:
            return {"": table} if len(table) else {}
        return {of: rows.drop(columns="of").reset_index(drop=True) for of, rows in table.groupby("of", sort=False)}

    def by_model(self, runs: Iterable[str] | None = None) -> list[list[str]]:
        """The runs' names, in groups that have the same weights."""
        about = self.table("runs", runs)
        return about["run"].groupby(np.array(model_numbers(map(json.loads, about["weights"])))).agg(list).tolist()

    def ordered(self, runs: Sequence[str]) -> "Numbers":
        """These runs alone, in this order, which then does not depend on when each was measured."""
        place = {name: index for index, name in enumerate(runs)}

        def in_order(table: pd.DataFrame) -> pd.DataFrame:
            keys = [name for name in ("train", "run") if name in table]
            kept = table[table[keys].isin(place.keys()).all(axis=1)]
            return kept.sort_values(keys, key=lambda names: names.map(place), kind="stable")

        return Numbers.of((kind, in_order(table)) for kind, table in self.tables.items())


def transfers(numbers: Numbers) -> Iterator[tuple[str, pd.DataFrame]]:
    """For each model with several runs, the cells of the probes that were carried between them."""
    for names in numbers.by_model():
        table = numbers.table("transfer", names).rename(columns={"run": "test"})
        if len(table) and len(carried := table["method"][table["train"] != table["test"]].unique()):
            by_probe = pd.concat([table[table["method"] == method] for method in carried], ignore_index=True)
            yield (
                numbers.table("runs", names)["model"].iloc[0],
                by_probe[["method", "train", "test", "n_train", "n", "auroc"]],
            )


# What follows picks the rows of an analysis that a figure of several runs shows.


def without_noise_trial(numbers: Numbers, kind: str) -> pd.DataFrame:
    """Without the levels of a noise trial, which have a figure of their own, or a run that holds little else."""
    table, trial = numbers.table(kind), numbers.table("noise")
    if table.empty or trial.empty:
        return table
    levels = trial.loc[~trial["method"].isin(DUD_KINDS), ["run", "method"]].drop_duplicates()
    shares = levels["run"].value_counts() / numbers.table("metrics")["run"].value_counts()
    named = pd.MultiIndex.from_frame(table[["run", "of" if "of" in table else "method"]])
    is_trial = named.isin(pd.MultiIndex.from_frame(levels)) | table["run"].isin(shares.index[shares >= 0.5])
    return table if is_trial.all() else table[~is_trial]


def with_auroc(numbers: Numbers, kind: str) -> pd.DataFrame:
    table = without_noise_trial(numbers, kind).filter(["run", "method", "subset", "auroc", "auroc_low", "auroc_high"])
    return table.dropna(subset="auroc") if len(table) else table


def with_auroc_in_several(numbers: Numbers, kind: str) -> pd.DataFrame:
    return table if (table := with_auroc(numbers, kind))["run"].nunique() > 1 else table[:0]


def with_time(numbers: Numbers, kind: str) -> pd.DataFrame:
    table = without_noise_trial(numbers, kind)
    return timed(table) if len(table) else table


def with_curve(numbers: Numbers, kind: str) -> pd.DataFrame:
    table = without_noise_trial(numbers, kind)
    return table[table["run"].isin(table["run"][table["labels"] > 0])] if len(table) else table


def duds_of_each_model(numbers: Numbers, kind: str) -> pd.DataFrame:
    """A DUD for each model and direction, and then those of further runs, up to a few. No result decides which.

    The gradient's estimates are shown only if some model has nothing else, and then for every model, to compare alike.
    """
    if (table := numbers.table(kind)).empty:
        return table
    curves = numbers.table("restoration").drop_duplicates(["run", "of"]).merge(table[["run", "of"]].drop_duplicates())
    found = _runs_to_compare(numbers).merge(curves)
    found = found.assign(is_estimate=found["quantity"] == ESTIMATE, is_renamed=~found["of"].isin(DUD_KINDS))
    if not found.groupby("model")["is_estimate"].all().any():
        found = found[~found["is_estimate"]]
    apart = ["is_estimate", "direction"]
    found = found.sort_values(["is_estimate", "is_renamed"], kind="stable").drop_duplicates(["run", *apart])
    return _a_few(numbers, found, apart, _FEW_DUDS)[["run", "of", "model"]].merge(table)


def of_each_model(numbers: Numbers, kind: str) -> pd.DataFrame:
    """The cosines of one run of each model, or of two if there is one model. Those with more counted come first."""
    if (table := numbers.table(kind)).empty:
        return table
    counted = table.filter(like="named_").notna().sum(axis=1).groupby(table["run"]).max().rename("counted")
    found = _runs_to_compare(numbers).merge(counted, on="run").sort_values("counted", ascending=False, kind="stable")
    return _a_few(numbers, found, [], 2)[["run", "model"]].merge(table)


def _runs_to_compare(numbers: Numbers) -> pd.DataFrame:
    """In their own order, but first those whose dataset more models have answered, and a proxy's last."""
    about = numbers.table("runs")
    rank = about.groupby("dataset")["model"].transform("nunique").mask(about["given_answers"], 0)
    return about.loc[rank.sort_values(ascending=False, kind="stable").index, ["run", "model"]]


def _a_few(numbers: Numbers, rows: pd.DataFrame, apart: list[str], few: int) -> pd.DataFrame:
    """The first row of every model, or of every value of `apart` in it, and more in turns. By model, in their order."""
    turns = rows.groupby(["model", *apart]).cumcount()
    rows = rows[turns.rank(method="first") <= max(few, (turns == 0).sum())]
    place = numbers.table("runs")["model"].tolist().index
    return rows.sort_values("model", key=lambda models: models.map(place), kind="stable")


def of_several_duds(numbers: Numbers, kind: str) -> pd.DataFrame:
    """Of the runs that set directions or noises side by side, if there are any. A DUD and its gradient do not."""
    table = numbers.table(kind)
    variants = table.filter(["run", "direction", "span", "noise_ratio"]).drop_duplicates()["run"]
    return several if len(several := table[table["run"].isin(variants[variants.duplicated()])]) else table


def carried_best(numbers: Numbers, kind: str) -> pd.DataFrame:
    """Of the first model with several runs."""
    for _, table in transfers(numbers):
        means = table[table["train"] != table["test"]].groupby("method")["auroc"].mean().fillna(0)
        best = pd.concat([table[table["method"] == method] for method in means.nlargest(_MOST_PROBES).index])
        return best.assign(run=best["test"])
    return pd.DataFrame()


def with_transfer_claims(numbers: Numbers, kind: str = "claims") -> pd.DataFrame:
    tables = [table for name in (kind, "transfer-claims") if len(table := numbers.table(name))]
    return by_claim(pd.concat(tables)) if tables else pd.DataFrame()
