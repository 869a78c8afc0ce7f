"""The plain sentences that open a report: what a run shows, and why it might mislead."""

import pandas as pd

from mechuq.drawing.look import DEFAULT, Look
from mechuq.errors import MechuqError
from mechuq.evaluation import compare
from mechuq.evaluation.comparison import CONTROLS, label_name, on_the_same_examples
from mechuq.evaluation.dud import DUD_KINDS
from mechuq.evaluation.heldout import labels
from mechuq.methods.fused import describe_parts
from mechuq.runs import Run

FEW_EXAMPLES = 200
FEW_OF_A_CLASS = 30
MANY_WEAK_EFFECTS = 0.1
MANY_CUT_OFF = 0.05


def findings(run: Run, metrics: pd.DataFrame, look: Look = DEFAULT) -> list[str]:
    labelled, wrong = labels(run)
    if not labelled.any():
        stored = [f"Give --label {name} to use the label that the run holds." for name in run.stored_labels()[:1]]
        return ["No answer has a label, so the methods cannot be compared. The riskiest answers come first.", *stored]
    sentences = [f"Of {labelled.sum()} labelled answers, {wrong.sum()} are wrong, judged by {label_name(run)}."]
    ranked = metrics.dropna(subset="auroc").sort_values("auroc", ascending=False)
    is_control = ranked["method"].isin(run.of_kind(*CONTROLS))
    rivals = on_the_same_examples(ranked[~is_control])
    if rivals.empty:
        return [*sentences, f"No method{' but the controls' if is_control.any() else ''} has an AUROC."]
    best = rivals.iloc[0]
    leader, lead = best["method"], f"{look.name(best['method'])} leads with an AUROC of {best['auroc']:.3f}"
    if best["n"] < labelled.sum():
        sentences.append(f"Methods are compared on the {best['n']} that all of them scored.")
    if pd.isna(best["auroc_low"]):
        return [*sentences, f"{lead}, but there are too few groups for an interval."]
    chance = "" if best["auroc_low"] > 0.5 else ", which is not clearly above chance"
    sentences.append(f"{lead} (95% interval {best['auroc_low']:.3f} to {best['auroc_high']:.3f}){chance}.")

    others = {name: f"the next best, {look.name(name)}" for name in rivals["method"].iloc[1:2]}
    others |= {name: f"the control {look.name(name)}" for name in ranked["method"][is_control]}
    sentences += [_against(run, leader, name, called)[0] for name, called in others.items()]
    # Of the methods with a subset of their own, only those that do better there are news.
    for row in ranked[~is_control].drop(rivals.index).itertuples():
        sentence, difference = _against(run, leader, row.method, f"{look.name(row.method)} on its {row.n} examples")
        if difference < 0:
            sentences.append(sentence)
    if missing := [name for name in CONTROLS if not run.of_kind(name)]:
        sentences.append(f"The run lacks {' and '.join(missing)}, which would show how much of that is trivial.")
    return sentences + describe_parts(run.methods.values())


def _against(run: Run, leader: str, other: str, called: str) -> tuple[str, float]:
    try:
        difference, low, high = compare(run, leader, other).loc[0, ["difference", "low", "high"]].tolist()
    except MechuqError:
        return f"It shares no example with {called}.", 0.0
    verdict = "It beats" if low > 0 else "It loses to" if high < 0 else "It cannot be told from"
    return f"{verdict} {called}: the paired difference is {difference:+.3f} ({low:+.3f} to {high:+.3f}).", difference


def cautions(run: Run, metrics: pd.DataFrame, look: Look = DEFAULT) -> list[str]:
    table, labelled = run.table, labels(run).labelled
    found = [unfinished] if (unfinished := run.unfinished()) else []
    named = metrics.assign(method=metrics["method"].map(look.name))
    found += _of_the_comparison(named) if labelled.any() and len(metrics) else []
    for method in run.of_kind(*DUD_KINDS):
        if (share := run.results(method).get("flagged", pd.Series()).astype(float).mean()) > MANY_WEAK_EFFECTS:
            found.append(f"For {share:.0%} of answers, the total effect in {look.name(method)} is near or below zero.")
    if (metrics["method"].isin(run.of_kind("length")) & (metrics["auroc_low"] > 0.5)).any():
        found.append("Length alone predicts the label. Right but wordy answers may count as wrong: try the nli label.")
    if (share := table["truncated"].mean()) > MANY_CUT_OFF:
        found.append(f"{share:.0%} of answers were cut off at the limit on new tokens.")
    counts = {
        "could not be answered": table["error"].notna().sum(),
        "have no label, and are left out": (~labelled & table["error"].isna()).sum() if labelled.any() else 0,
        "have an empty answer": table["empty"].sum(),
        "had their context shortened": run.answers["shortened"].sum(),
    }
    found += [f"{count} of {len(table)} examples {what}." for what, count in counts.items() if count]
    found += [f"{row.method} failed on {row.failures} examples." for row in named.itertuples() if row.failures]
    notes = (stored.prepared.get("note") for stored in run.methods.values() if isinstance(stored.prepared, dict))
    return found + run.left_out() + list(dict.fromkeys(filter(None, notes)))


def _of_the_comparison(metrics: pd.DataFrame) -> list[str]:
    by_note = metrics[metrics["note"] != ""].groupby("note")["method"].agg(", ".join)
    found = [f"{methods}: {note}" for note, methods in by_note.items()]
    compared, wrong = on_the_same_examples(metrics).nlargest(1, "n").iloc[0][["n", "n_wrong"]]
    if compared < FEW_EXAMPLES:
        found.append(f"Only {compared} examples are compared, so the intervals are wide.")
    for kind, count in (("wrong", wrong), ("right", compared - wrong)):
        if count < FEW_OF_A_CLASS:
            found.append(f"Only {count} answers are {kind}, which is too few to train a probe or to rank methods.")
    if names := [f"{row.method} ({row.n})" for row in metrics.itertuples() if row.subset]:
        found.append(f"These methods are judged on a subset of their own: {', '.join(names)}.")
    return found
