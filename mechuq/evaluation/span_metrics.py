"""How well token scores find labelled spans: by response, sentence, token and character."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.ndimage import uniform_filter1d

from mechuq.data.segmenting import marked_spans
from mechuq.errors import MechuqError
from mechuq.evaluation.examples import token_values
from mechuq.evaluation.heldout import Labelled, fold_numbers, held_out, labelled_spans, raw_scores, usable
from mechuq.evaluation.intervals import estimate, interval, with_intervals
from mechuq.probes.tokens import Marks, best_threshold
from mechuq.runs import Run

Weights = Int[np.ndarray, " answer"]
METRICS = ("response_auroc", "sentence_auroc", "token_auroc", "token_f1", "character_f1")
_WINDOW = 9  # tokens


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


def _predictions(run: Run, method: str, rows: np.ndarray) -> Iterator[Marks]:
    answers, folds, scores = labelled_spans(run), fold_numbers(run), raw_scores(run, method)
    values: list[Any] = token_values(run, method)[1]
    marks = held_out(run, method).marks if run.has_array(method) else None
    if marks is not None:
        yield from (Marks(scores[row], marks[row].sentences, values[row], marks[row].threshold) for row in rows)
        return
    if any(values[row] is None or len(values[row]) != len(answers[row].tokens) for row in rows):
        raise MechuqError(f"{method} does not have a value for each token.")
    smooth = {row: uniform_filter1d(np.asarray(values[row], float), _WINDOW, mode="nearest") for row in rows}

    def threshold(train: np.ndarray) -> float:
        if not any(answers[row].wrong_tokens.any() for row in train):
            raise MechuqError(f"The spans of the answers that {method} scored lie in too few sources.")
        return best_threshold(
            np.concatenate([answers[row].wrong_tokens for row in train]), np.concatenate([smooth[row] for row in train])
        )

    thresholds = {fold: threshold(rows[folds[rows] != fold]) for fold in np.unique(folds[rows])}
    for row in rows:
        sentences = np.array([smooth[row][span].max() for span in answers[row].sentences])
        yield Marks(scores[row], sentences, smooth[row], thresholds[folds[row]])


def span_metrics(
    answers: Sequence[Labelled], predictions: Sequence[Marks], seed: int = 0, resamples: int = 1000
) -> dict[str, float]:
    """Each of `METRICS`, with its 95% interval over groups as `_low` and `_high`. F1 pools all answers."""
    pairs = list(zip(answers, predictions, strict=True))
    marked = [
        answer.characters(marked_spans(answer.response, answer.offsets, found.tokens, found.threshold))
        for answer, found in pairs
    ]
    measures = [
        _auroc([[bool(answer.spans)] for answer in answers], [[found.answer] for found in predictions]),
        _auroc(
            [[one.wrong_tokens[span].any() for span in one.sentences] for one in answers],
            [one.sentences for one in predictions],
        ),
        _auroc([answer.wrong_tokens for answer in answers], [found.tokens for found in predictions]),
        _f1([answer.wrong_tokens for answer in answers], [found.tokens >= found.threshold for found in predictions]),
        _f1([answer.wrong_characters for answer in answers], marked),
    ]

    def measured(rows: np.ndarray) -> list[float]:
        times = np.bincount(rows, minlength=len(answers))
        return [measure(times) for measure in measures]

    values, draws = estimate(measured, [answer.group for answer in answers], seed, resamples)
    return with_intervals(METRICS, values, map(interval, draws.T))


def _auroc(wrong: Sequence, scores: Sequence) -> Callable[[Weights], float]:
    """As a function of how often each answer is drawn, so that the scores are sorted only once."""
    owner, is_wrong = np.repeat(np.arange(len(wrong)), [*map(len, wrong)]), np.concatenate(wrong).astype(bool)
    distinct, rank = np.unique(np.concatenate(scores), return_inverse=True)

    def auroc(times: Weights) -> float:
        bad, good = (np.bincount(rank, times[owner] * side, len(distinct)) for side in (is_wrong, ~is_wrong))
        pairs = bad.sum() * good.sum()
        return float(bad @ (good.cumsum() - good / 2) / pairs) if pairs else np.nan

    return auroc


def _f1(wrong: Sequence[np.ndarray], marked: Sequence[np.ndarray]) -> Callable[[Weights], float]:
    hits, sizes = np.array([(2 * (a & b).sum(), a.sum() + b.sum()) for a, b in zip(wrong, marked, strict=True)]).T
    return lambda times: float(times @ hits / (times @ sizes)) if times @ sizes else np.nan
