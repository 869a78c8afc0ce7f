"""How well token scores find labelled spans: by response, sentence, token and character."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from mechuq.data.segmenting import Offsets, marked_spans, sentence_spans, token_offsets
from mechuq.evaluation.intervals import interval, resample

Values = Float[np.ndarray, " n"]
Weights = Int[np.ndarray, " answer"]
METRICS = ("response_auroc", "sentence_auroc", "token_auroc", "token_f1", "character_f1")


@dataclass(frozen=True, eq=False)
class Labelled:
    """A response with its tokens, and the spans that are wrong in it."""

    response: str
    tokens: Sequence[str]
    spans: Sequence[Sequence[int]]
    group: str = ""

    @cached_property
    def offsets(self) -> Offsets:
        return token_offsets(self.tokens, self.response)

    @cached_property
    def sentences(self) -> list[slice]:
        return sentence_spans(self.tokens)

    @cached_property
    def wrong_characters(self) -> Bool[np.ndarray, " character"]:
        return self.characters(self.spans)

    @cached_property
    def wrong_tokens(self) -> Bool[np.ndarray, " token"]:
        """By each one's last character, so that a space before it does not count."""
        return np.append(self.wrong_characters, False)[self.offsets[:, 1] - 1]

    def characters(self, spans: Sequence[Sequence[Any]]) -> Bool[np.ndarray, " character"]:
        inside = np.zeros(len(self.response), dtype=bool)
        for start, end, *_ in spans:
            inside[start:end] = True
        return inside


@dataclass(frozen=True, eq=False)
class Prediction:
    """Scores that rise with the risk, and the `threshold` from which tokens are marked."""

    response: float
    sentences: Values
    tokens: Values
    threshold: float


def span_metrics(
    answers: Sequence[Labelled], predictions: Sequence[Prediction], seed: int = 0, resamples: int = 1000
) -> dict[str, float]:
    """Each of `METRICS`, with its 95% interval over groups as `_low` and `_high`. F1 pools all answers."""
    pairs = list(zip(answers, predictions, strict=True))
    marked = [
        answer.characters(marked_spans(answer.response, answer.offsets, found.tokens, found.threshold))
        for answer, found in pairs
    ]
    measures = [
        _auroc([[bool(answer.spans)] for answer in answers], [[found.response] for found in predictions]),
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

    groups, values = [answer.group for answer in answers], measured(np.arange(len(answers)))
    draws = resample(measured, groups, seed, resamples) if len({*groups}) > 1 else np.full((1, len(METRICS)), np.nan)
    return {
        f"{name}{end}": number
        for name, value, drawn in zip(METRICS, values, draws.T, strict=True)
        for end, number in zip(("", "_low", "_high"), (value, *interval(drawn)), strict=True)
    }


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
