"""A run's examples one by one, with their risks."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation.heldout import fold_numbers, held_out, labels, raw_scores
from mechuq.runs import Run

CONFIDENT_ERROR, HESITANT_TRUTH = "confident error", "hesitant truth"


def score_column(run: Run, method: str, taken: Collection[str] = ()) -> str:
    """The column of a method's score: its name, or `score:<name>` if that is taken, or is the column of a risk."""
    is_taken = method in taken or method in {f"risk_{name}" for name in run.methods}
    return f"score:{method}" if is_taken else method


def example_table(run: Run) -> pd.DataFrame:
    """A row per example: its `kind`, the plain scores, and each method's out-of-fold risk as `risk_<method>`.

    A confident error is a wrong answer with at least the median confidence of right ones. A hesitant truth is a
    right answer with at most the median confidence of wrong ones.
    """
    table = run.table
    (labelled, wrong), confidence = labels(run), table["confidence"]
    right = labelled & ~wrong
    kinds = {
        "failed": table["error"].notna(),
        CONFIDENT_ERROR: wrong & (confidence >= confidence[right].median()),
        HESITANT_TRUTH: right & (confidence <= confidence[wrong].median()),
        "wrong": wrong,
        "right": right,
    }
    risks = {}
    for method in run.methods:
        with suppress(MechuqError):  # too few of one class, which `evaluate` reports
            risks[f"risk_{method}"] = held_out(run, method).risk
    table = table.rename(columns={method: score_column(run, method) for method in run.methods})
    return table.assign(kind=np.select(list(kinds.values()), list(kinds), "unlabelled"), **risks)


def score_table(run: Run) -> pd.DataFrame:
    """What the metrics are computed from, with no text: a row per example, with its id, group, fold and labels.

    A method's column holds its raw score, or its probe's out-of-fold one. `risk_<method>` is its out-of-fold risk.
    """
    table = run.table[["id", "correct", "confidence"]].assign(group=pd.factorize(run.table["group"], sort=True)[0])
    columns = {f"correct_{name}": run.relabel(name).table["correct"] for name in run.stored_labels()}
    taken = ["fold", *columns]
    with suppress(MechuqError):  # too few of one class, which `evaluate` reports
        columns["fold"] = fold_numbers(run)
    for method in run.methods:
        with suppress(MechuqError):
            columns[score_column(run, method, taken)] = raw_scores(run, method).astype(np.float32)
            columns[f"risk_{method}"] = held_out(run, method).risk.astype(np.float32)
    return pd.concat([table, pd.DataFrame(columns, table.index)], axis=1)


def score_rows(run: Run) -> pd.DataFrame:
    """As `score_table`, with a row per method and labelled example, so that the tables of any runs can be stacked."""
    wide, tables = score_table(run), []
    taken = ["fold", *(f"correct_{name}" for name in run.stored_labels())]
    about = wide[["id", "group", "correct", "confidence"]].assign(fold=wide.get("fold", -1))
    for method in run.methods:
        if (column := score_column(run, method, taken)) in wide:
            rows = about.assign(method=method, score=wide[column], risk=wide.get(f"risk_{method}", np.nan))
            tables.append(rows.dropna(subset="score"))
    if not tables:
        raise MechuqError("No labelled answer has a score.")
    return pd.concat(tables, ignore_index=True).astype({"correct": bool, "confidence": "float32", "risk": "float32"})


def token_values(run: Run, method: str) -> tuple[str, list[np.ndarray | None]]:
    """A value for every token of every answer, and its unit: a probe's out-of-fold "risk", or else a "score"."""
    if run.has_array(method) and (risk := held_out(run, method).token_risk) is not None:
        return "risk", risk
    return "score", run.arrays(method, "tokens")


def label_rows(run: Run) -> pd.DataFrame:
    """A row per stored label and example that has it."""
    tables = [run.relabel(name).table[["id", "correct"]].assign(label=name) for name in run.stored_labels()]
    return pd.concat(tables).dropna().astype({"correct": bool})
