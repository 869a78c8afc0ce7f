"""What the best methods' risks are good for: as probabilities, and as an order in which to reject answers."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation import metrics
from mechuq.evaluation.comparison import compared_rows, evaluate, on_the_same_examples
from mechuq.evaluation.heldout import held_out, labels, raw_scores
from mechuq.runs import Run

_POINTS = 200


def reliability(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    """A row per method and bin of 1 - risk: its `n`, `confidence` and `accuracy`. By default the best three methods."""
    tables, judged = [], compared_rows(run)
    for method in _leading_methods(run, methods, 3):
        risk, rows = held_out(run, method).risk, judged[method][0]
        tables.append(metrics.reliability(labels(run).wrong[rows], risk[rows]).assign(method=method))
    return pd.concat(tables, ignore_index=True)


def rejection_curves(run: Run, methods: Iterable[str] | None = None) -> pd.DataFrame:
    """A row per method and share `rejected`, with the `accuracy` of the rest. By default the best four methods."""
    chosen = _leading_methods(run, methods, 4)
    scores, judged = [raw_scores(run, method) for method in chosen], compared_rows(run)
    rows = np.all([judged[method][0] for method in chosen], axis=0)
    curves = [
        metrics.rejection_curve(labels(run).wrong[rows], score[rows]).assign(method=method)
        for method, score in zip(chosen, scores, strict=True)
    ]
    return pd.concat([curve.iloc[:: 1 + rows.sum() // _POINTS] for curve in curves], ignore_index=True)


def _leading_methods(run: Run, methods: Iterable[str] | None, count: int) -> list[str]:
    """The methods named, or else the best few by AUROC, since more curves than that cannot be told apart."""
    if methods is not None:
        return list(methods)
    table = evaluate(run, progress=False).dropna(subset="auroc")
    if table.empty:
        raise MechuqError("No method has an AUROC: that needs both right and wrong answers.")
    return on_the_same_examples(table).nlargest(count, "auroc")["method"].tolist()
