"""The plain sentences that open a report: what a run shows, and why it might mislead."""

import pandas as pd

from mechuq.evaluation import compare
from mechuq.evaluation.comparison import CONTROLS, label_name
from mechuq.evaluation.heldout import labels
from mechuq.evaluation.profiles import DUD_KINDS
from mechuq.runs import Run

FEW_EXAMPLES = 200
FEW_OF_A_CLASS = 30
MANY = 0.1


def findings(run: Run, metrics: pd.DataFrame) -> list[str]:
    labelled, wrong = labels(run)
    sentences = [f"Of {labelled.sum()} labelled answers, {wrong.sum()} are wrong by {label_name(run)}."]
    ranked = metrics.dropna(subset="auroc").sort_values("auroc", ascending=False)
    is_control = ranked["method"].isin(run.of_kind(*CONTROLS))
    rivals, controls = ranked[~is_control], ranked["method"][is_control]
    # A subset's AUROC is on other examples, so it cannot be ranked with the rest.
    whole = rivals if rivals["subset"].all() else rivals[~rivals["subset"]]
    if whole.empty:
        return [*sentences, "No method has an AUROC."]
    best = whole.iloc[0]
    leader = best["method"]
    chance = "" if best["auroc_low"] > 0.5 else ", which is not clearly above chance"
    sentences.append(
        f"{leader} leads with an AUROC of {best['auroc']:.3f} "
        f"(95% interval {best['auroc_low']:.3f} to {best['auroc_high']:.3f}){chance}."
    )
    sentences += [_against(run, leader, name, f"the next best, {name}") for name in whole["method"].iloc[1:2]]
    higher = rivals[rivals["auroc"] > best["auroc"]].head(1)
    sentences += [
        _against(run, leader, row.method, f"{row.method} on its {row.n} examples") for row in higher.itertuples()
    ]
    sentences += [_against(run, leader, name, f"the control {name}") for name in controls]
    if missing := [name for name in CONTROLS if not run.of_kind(name)]:
        sentences.append(f"The run lacks {' and '.join(missing)}, which would show how much of that is trivial.")
    return sentences


def _against(run: Run, leader: str, other: str, called: str) -> str:
    paired = compare(run, leader, other).iloc[0]
    verdict = "It beats" if paired["low"] > 0 else "It loses to" if paired["high"] < 0 else "It cannot be told from"
    return (
        f"{verdict} {called}: the paired difference is {paired['difference']:+.3f} "
        f"({paired['low']:+.3f} to {paired['high']:+.3f})."
    )


def cautions(run: Run, metrics: pd.DataFrame) -> list[str]:
    table, (labelled, wrong) = run.table, labels(run)
    found = [note for note in metrics["note"].unique() if note]
    if labelled.sum() < FEW_EXAMPLES:
        found.append(f"There are only {labelled.sum()} labelled examples, so the intervals are wide.")
    for kind, count in (("wrong", wrong.sum()), ("right", (labelled & ~wrong).sum())):
        if count < FEW_OF_A_CLASS:
            found.append(f"Only {count} answers are {kind}, which is too few to train a probe or to rank methods.")
    for method in run.of_kind(*DUD_KINDS):
        if (share := run.results(method).get("flagged", pd.Series()).astype(float).mean()) > MANY:
            found.append(f"For {share:.0%} of answers, the total effect in {method} is near or below zero.")
    if (share := table["truncated"].mean()) > MANY / 2:
        found.append(f"{share:.0%} of answers were cut off at the limit on new tokens.")
    counts = {
        "could not be answered": table["error"].notna().sum(),
        "have no label, and are left out": (~labelled & table["error"].isna()).sum(),
        "have an empty answer": table["empty"].sum(),
    }
    found += [f"{count} of {len(table)} examples {what}." for what, count in counts.items() if count]
    found += [f"{row.method} failed on {row.failures} examples." for row in metrics.itertuples() if row.failures]
    if not (limited := metrics[metrics["subset"]]).empty:
        names = ", ".join(f"{row.method} ({row.n})" for row in limited.itertuples())
        found.append(f"These methods are judged on a subset of their own: {names}.")
    notes = (stored.prepared.get("note") for stored in run.methods.values() if isinstance(stored.prepared, dict))
    return found + list(dict.fromkeys(filter(None, notes)))
