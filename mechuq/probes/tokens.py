"""A probe that marks the wrong tokens of an answer.

1. Ridge regression, on features averaged over a few tokens, gives each token a first score.
2. Logistic regression sets that score, out of fold, and the narrow features among their neighbours and their sentence.
3. Two more turn the tokens of a sentence, and of an answer, into its risk.

Without spans, step 1 first learns each answer's label at all its tokens. The highest fifth of a wrong answer's tokens
then stand in for its spans.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.linalg import cho_factor, cho_solve
from scipy.ndimage import uniform_filter1d
from scipy.special import expit, log_expit, logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from mechuq.errors import MechuqError
from mechuq.probes.base import Classifier, LogOddsMixin, binary_labels

Tokens = Float[np.ndarray, "token feature"]
Values = Float[np.ndarray, " n"]
TokenLabels = Bool[np.ndarray, " token"]

NARROW = 32
_PARTS = 5
_PENALTY, _NARROW_WEIGHT, _TOKEN_C = 2e5 / 3, 3, 1e-3
_NEAR, _FAR = 5, 15
_GUESSED_SHARE = 0.2
_ALL = slice(None)
_NEAR_THE_PEAK, _SHORT = 0.8, 15


class Marks(NamedTuple):
    """The risks of one answer, its sentences and its tokens, and the risk from which a token is marked."""

    answer: float
    sentences: Values
    tokens: Values
    threshold: float


@dataclass(eq=False, repr=False)
class TokenProbe(LogOddsMixin, Classifier):
    """X has an array of [tokens, features] for each answer.

    Column 0 is 1 where a sentence opens. The next `narrow` columns are few and telling, and any number may follow.

    `fit` also takes `spans`, which tokens of each answer are wrong. Ridge regression gives each token a first score,
    which logistic regression sets among those of its neighbours and its sentence. Without spans, the highest fifth of a
    wrong answer's tokens stand in for them, and token risks are not calibrated.

    Attributes:
        threshold_: The log-odds from which tokens are marked, for the best F1 on the training answers.
    """

    narrow: int = NARROW
    random_state: int | None = 0
    # The tokens that a first score is averaged over, the step between those it learns from, and those of a last score.
    _WINDOW: ClassVar[int] = 7
    _STRIDE: ClassVar[int] = 3
    _SPREAD: ClassVar[int] = 5

    def fit(
        self,
        X: Sequence[Tokens],
        y: ArrayLike,
        groups: ArrayLike | None = None,
        spans: Sequence[TokenLabels | None] | None = None,
    ) -> Self:
        """`spans` says which tokens of each answer are wrong, or has None where only the answer's label is known."""
        labels = binary_labels(X, y, groups)
        kept = [row for row, answer in enumerate(X) if len(answer)]
        answers, wrong = [X[row] for row in kept], labels[kept].astype(bool)
        self.empty_log_odds_ = float(
            np.log((labels.sum() - wrong.sum() + 1) / ((1 - labels).sum() - (~wrong).sum() + 1))
        )
        if wrong.all() or not wrong.any():
            raise MechuqError("A token probe needs both right and wrong answers that are not empty.")
        if {np.ndim(answer) for answer in answers} != {2} or answers[0].shape[1] < 2:
            raise MechuqError(
                "A token probe takes an array of [tokens, features] for each answer, as token_probe gives."
            )
        self.example_shape_ = answers[0].shape[1:]
        given = [None if spans is None else spans[row] for row in kept]
        parts = self._parts(np.asarray(kept if groups is None else np.asarray(groups)[kept]))
        ridge = _Ridge(answers, parts, self.narrow, self._WINDOW, self._STRIDE)

        marks = [
            np.full(len(x), label) if own is None else own for x, label, own in zip(answers, wrong, given, strict=True)
        ]
        if guessed := [row for row, own in enumerate(given) if wrong[row] and (own is None or not own.any())]:
            for row in guessed:
                marks[row] = np.ones(len(answers[row]), dtype=bool)
            scores = ridge.fit(marks)[1]
            for row in guessed:
                marks[row] = scores[row] >= np.quantile(scores[row], 1 - _GUESSED_SHARE)
        self.ridge_, scores = ridge.fit(marks)

        inputs = [self._in_context(answer, score) for answer, score in zip(answers, scores, strict=True)]
        self.token_ = _logistic(np.concatenate(inputs), np.concatenate(marks), _TOKEN_C)
        tokens = [self._last_scores(*each) for each in zip(answers, inputs, strict=True)]
        sentences = [(row, span) for row, answer in enumerate(answers) for span in _sentences(answer)]
        pooled = np.array([self._of_part(answers[row], scores[row], tokens[row], span) for row, span in sentences])
        self.sentence_ = _logistic(pooled, np.array([marks[row][span].any() for row, span in sentences]))
        self.answer_ = _logistic(np.array([*map(self._of_part, answers, scores, tokens)]), wrong)
        self.threshold_ = best_threshold(np.concatenate(marks), np.concatenate(tokens))
        return self

    def marks(self, answer: Tokens) -> Marks:
        """The chance that one answer is wrong, and that each of its sentences and tokens is."""
        tokens, sentences, whole = self._log_odds(answer)
        return Marks(float(expit(whole)), expit(sentences), expit(tokens), float(expit(self.threshold_)))

    def _log_odds(self, answer: Tokens) -> tuple[Values, Values, float]:
        check_is_fitted(self)
        if not len(answer):
            return np.zeros(0), np.zeros(0), self.empty_log_odds_
        if answer.shape[1:] != tuple(self.example_shape_):
            raise MechuqError(f"The probe was fitted on tokens of shape {self.example_shape_}, not {answer.shape[1:]}.")
        first = _first_scores(self.ridge_, answer, self._WINDOW)
        tokens = self._last_scores(answer, self._in_context(answer, first))
        pooled = np.array([self._of_part(answer, first, tokens, span) for span in _sentences(answer)])
        whole = _linear(self.answer_, self._of_part(answer, first, tokens))
        return tokens, _linear(self.sentence_, pooled), float(whole)

    def _last_scores(self, answer: Tokens, in_context: Tokens) -> Values:
        return _averaged(_linear(self.token_, in_context), self._SPREAD, answer)

    def _of_part(self, answer: Tokens, first: Values, log_odds: Values, part: slice = _ALL) -> Values:
        """The riskiest token, and the logarithm of the expected number of wrong ones."""
        return np.array([log_odds[part].max(), logsumexp(log_expit(log_odds[part]))])

    def decision_function(self, X: Any) -> Values:
        return np.array([self._log_odds(answer)[-1] for answer in X])

    def token_log_odds(self, X: Sequence[Tokens]) -> list[Values]:
        return [self._log_odds(answer)[0] for answer in X]

    def _parts(self, groups: np.ndarray) -> np.ndarray:
        names, group_of_row = np.unique(groups, return_inverse=True)
        return np.random.default_rng(self.random_state).permutation(len(names))[group_of_row] % _PARTS

    def _in_context(self, answer: Tokens, score: Values) -> Tokens:
        own, spans = np.column_stack([score, answer[:, 1 : 1 + self.narrow]]).astype(np.float32), _sentences(answer)
        by_sentence = np.array([[*own[span].mean(0), score[span].max(), score.mean()] for span in spans], np.float32)
        repeated = by_sentence.repeat([span.stop - span.start for span in spans], axis=0)
        return np.hstack([own, _averaged(own, _NEAR, answer), _averaged(own, _FAR, answer), repeated])


class SharpTokenProbe(TokenProbe):
    """For features in which one wrong word stands out, and would be averaged away.

    The highest first score counts towards the risk of its sentence and its answer. So do the answer's length and its
    first narrow column, since with more tokens, or another kind of source, more of them stand out by chance.
    """

    _WINDOW, _STRIDE, _SPREAD = 1, 1, 3

    def _of_part(self, answer: Tokens, first: Values, log_odds: Values, part: slice = _ALL) -> Values:
        own = [first[part].max(), np.log(max(len(answer), _SHORT)), answer[0, 1]]
        return np.append(super()._of_part(answer, first, log_odds, part), own)

    def _log_odds(self, answer: Tokens) -> tuple[Values, Values, float]:
        """A sentence that is likelier wrong than not must be marked, so the tokens that stand out get its risk."""
        tokens, sentences, whole = super()._log_odds(answer)
        for span, log_odds in zip(_sentences(answer), sentences, strict=True):
            if log_odds > 0:
                first = _first_scores(self.ridge_, answer[span], self._WINDOW)
                stands_out = first >= first.max() - (1 - _NEAR_THE_PEAK) * np.ptp(first)
                tokens[span][stands_out] = tokens[span][stands_out].clip(log_odds)
        return tokens, sentences, whole


class _Ridge:
    """Each part's Gram matrix is made once, so that leaving a part out, or changing the targets, costs little."""

    def __init__(self, answers: Sequence[Tokens], parts: np.ndarray, narrow: int, window: int, stride: int) -> None:
        self.answers, self.parts, self.window, self.stride = answers, parts, window, stride
        self.rows = [np.flatnonzero(parts == part).tolist() for part in np.unique(parts)]
        self.inputs = [np.concatenate([self._windows(answers[row]) for row in rows]) for rows in self.rows]
        count = sum(map(len, self.inputs))
        self.mean = (np.sum([x.sum(0, dtype=float) for x in self.inputs], axis=0) / count).astype(np.float32)
        for x in self.inputs:
            x -= self.mean
        grams = [x.T @ x for x in self.inputs]
        # The penalty of z-scored features, of which the narrow ones count for more.
        penalty = _PENALTY * (np.sum([gram.diagonal() for gram in grams], axis=0) / count + 1e-8)
        penalty[:narrow] /= _NARROW_WEIGHT**2
        self.factors = [cho_factor(others + np.diag(penalty)) for others in _without_each(grams)]

    def fit(self, marks: Sequence[TokenLabels]) -> tuple[Values, list[Values]]:
        """The mean of the parts' weights with the intercept last, and each answer's scores without its own part."""
        targets = [
            np.concatenate([marks[row][:: self.stride] for row in rows]).astype(np.float32) for rows in self.rows
        ]
        rate = np.concatenate(targets).mean()
        sums = [(target - rate) @ x for target, x in zip(targets, self.inputs, strict=True)]
        slopes = [cho_solve(factor, others) for factor, others in zip(self.factors, _without_each(sums), strict=True)]
        weights = dict(
            zip(np.unique(self.parts), (np.append(slope, -slope @ self.mean) for slope in slopes), strict=True)
        )
        scores = [
            _first_scores(weights[part], answer, self.window)
            for part, answer in zip(self.parts, self.answers, strict=True)
        ]
        return np.mean(list(weights.values()), axis=0), scores

    def _windows(self, answer: Tokens) -> Tokens:
        return _averaged(answer[:, 1:].astype(np.float32), self.window, answer)[:: self.stride].copy()


def _without_each(parts: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each part, the sum of the others. A part that is alone stands in for them."""
    total = np.sum(parts, axis=0)
    return (total - part if len(parts) > 1 else total for part in parts)


def best_threshold(wrong: ArrayLike, score: ArrayLike) -> float:
    """The score from which marking gives the best F1."""
    precision, recall, thresholds = precision_recall_curve(wrong, score)
    return float(thresholds[(precision * recall / (precision + recall + 1e-12))[:-1].argmax()])


def _first_scores(weights: Values, answer: Tokens, window: int) -> Values:
    return _averaged(_linear(weights, answer[:, 1:].astype(np.float32)), window, answer)


def _averaged(values: np.ndarray, window: int, answer: Tokens) -> np.ndarray:
    """Within each sentence, so that a wrong one does not spill into its neighbours."""
    if window == 1:
        return values
    return np.concatenate(
        [uniform_filter1d(values[span], window, axis=0, mode="reflect") for span in _sentences(answer)]
    )


def _sentences(answer: Tokens) -> list[slice]:
    return [slice(*ends) for ends in pairwise(sorted({0, *np.flatnonzero(answer[:, 0]).tolist(), len(answer)}))]


def _logistic(inputs: Tokens, wrong: TokenLabels, C: float = 1.0) -> Values:
    """Weights for the inputs as they are, with the intercept last."""
    if wrong.all() or not wrong.any():
        return np.append(np.zeros(inputs.shape[1]), np.log((wrong.sum() + 1) / ((~wrong).sum() + 1)))
    scaler = StandardScaler().fit(inputs)
    model = LogisticRegression(C=C, max_iter=1000).fit(scaler.transform(inputs), wrong)
    slope = model.coef_[0] / scaler.scale_
    return np.append(slope, model.intercept_[0] - slope @ scaler.mean_)


def _linear(weights: Values, inputs: np.ndarray) -> np.ndarray:
    return inputs @ weights[:-1].astype(inputs.dtype) + weights[-1]
