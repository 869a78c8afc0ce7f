"""Every method with token values, against the spans that a run's data marks."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d

from mechuq.errors import MechuqError
from mechuq.evaluation.examples import token_values
from mechuq.evaluation.heldout import fold_numbers, held_out, labelled_spans, raw_scores, usable
from mechuq.evaluation.span_metrics import Prediction, span_metrics
from mechuq.probes.tokens import best_threshold
from mechuq.runs import Run

WINDOW = 9


def spans(run: Run, methods: Sequence[str] | None = None, resamples: int = 1000) -> pd.DataFrame:
    """A row per method: AUROC by response, sentence and token, and F1 by token and character, with 95% intervals.

    Folds and intervals go by source. A fold's threshold is the best for the other folds. A method that is not trained
    on tokens has its values averaged over nine, and a sentence takes their largest.
    """
    answers = labelled_spans(run)
    has_spans = np.isin(np.arange(len(run)), list(answers))
    if not any(answer.spans for answer in answers.values()):
        raise MechuqError(f"{run.path} has no labelled span: name their column with the columns option.")
    table = []
    for method in run.methods if methods is None else methods:
        # Unless it was asked for, a method with no token values or too few labels is left out.
        with suppress(MechuqError) if methods is None else nullcontext():
            rows = np.flatnonzero(has_spans & usable(run, method) & (fold_numbers(run) >= 0))
            found = span_metrics(
                [answers[row] for row in rows.tolist()], list(_predictions(run, method, rows)), run.seed, resamples
            )
            table.append({"method": method, "n": len(rows), **found})
    if not table:
        raise MechuqError(f"No method of {run.path} has token values that can be set against its spans.")
    return pd.DataFrame(table).sort_values("token_auroc", ascending=False, ignore_index=True)


def _predictions(run: Run, method: str, rows: np.ndarray) -> Iterator[Prediction]:
    answers, folds, scores = labelled_spans(run), fold_numbers(run), raw_scores(run, method)
    values: list[Any] = token_values(run, method)[1]
    marks = held_out(run, method).marks if run.has_array(method) else None
    if marks is not None:
        yield from (Prediction(scores[row], marks[row].sentences, values[row], marks[row].threshold) for row in rows)
        return
    if any(values[row] is None or len(values[row]) != len(answers[row].tokens) for row in rows):
        raise MechuqError(f"{method} does not have a value for each token.")
    smooth = {row: uniform_filter1d(np.asarray(values[row], float), WINDOW, mode="nearest") for row in rows}

    def threshold(train: np.ndarray) -> float:
        if not any(answers[row].wrong_tokens.any() for row in train):
            raise MechuqError(f"The spans of the answers that {method} scored lie in too few sources.")
        return best_threshold(
            np.concatenate([answers[row].wrong_tokens for row in train]), np.concatenate([smooth[row] for row in train])
        )

    thresholds = {fold: threshold(rows[folds[rows] != fold]) for fold in np.unique(folds[rows])}
    for row in rows:
        sentences = np.array([smooth[row][span].max() for span in answers[row].sentences])
        yield Prediction(scores[row], sentences, smooth[row], thresholds[folds[row]])
