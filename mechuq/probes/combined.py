"""Logistic regression over blocks of features, such as a dozen likelihoods beside thousands of hidden units."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.linalg import inv
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit
from sklearn.linear_model import LogisticRegression

from mechuq.probes.base import Classifier, LogOddsMixin, binary_labels
from mechuq.probes.linear import MAX_ITERATIONS

Values = Float[np.ndarray, " n"]
Features = Float[np.ndarray, "n column"]

_ROUNDS = 8
_MOST_ROWS = 1000  # to learn the variances from, which takes cubic time
_INTERCEPT_VARIANCE = 4.0


class _BlockRegression(LogOddsMixin, Classifier):
    starts: Sequence[int]
    coef_: Values
    intercept_: float

    def _fit_block_scaler(self, features: Features) -> Int[np.ndarray, " block"]:
        """Z-score each column and divide it by the root of its block's width. Returns the widths."""
        widths = np.diff([0, *self.starts, features.shape[1]])
        self._fit_scaler(features)
        self.scale_ = self.scale_ * np.repeat(np.sqrt(widths), widths)
        return widths

    def decision_function(self, X: ArrayLike) -> Values:
        return self._scaled(self._features(X)) @ self.coef_ + self.intercept_


class CombinedProbe(_BlockRegression):
    """Logistic regression on X, [N, features], that learns how much each block of columns should count.

    1. Each block is z-scored and divided by the root of its width. Its weight is its coefficients' prior variance.
    2. The variances move from where they start toward those that make the labels most likely (MacKay, 1992).
    3. The coefficients are fitted under those variances, on top of the log-odds that other datasets taught.

    Args:
        starts: The columns at which the blocks after the first begin. By default all columns are one block.
        variances: What each block may add to the variance of the log-odds, before any label is seen. The default is 1.
        has_offset: Whether the first column already is log-odds, which are then added as they are.
        trust: For how many well-determined coefficients the starting variances count. None keeps them as they are.
        random_state: Chooses the rows that the variances are learnt from, if there are over a thousand.
    """

    def __init__(
        self,
        starts: Sequence[int] = (),
        variances: Sequence[float] | None = None,
        has_offset: bool = False,
        trust: float | None = 2.0,
        random_state: int | None = 0,
    ) -> None:
        self.starts = starts
        self.variances = variances
        self.has_offset = has_offset
        self.trust = trust
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True)
        wrong, widths = binary_labels(features, y, groups), self._fit_block_scaler(features)
        scaled = self._scaled(features).astype(np.float32)
        offset = (features[:, 0] - self.mean_[0]) * self.has_offset

        self.variances_ = np.ones(len(widths)) if self.variances is None else np.array(self.variances, dtype=float)
        if self.trust is not None:
            rows = np.random.default_rng(self.random_state).permutation(len(wrong))[:_MOST_ROWS]
            blocks = np.split(scaled[rows], self.starts, axis=1)
            self.variances_ = _likeliest(
                blocks, wrong[rows], offset[rows] + logit(wrong.mean()), self.variances_, self.trust
            )
        deviations = np.repeat(np.sqrt(self.variances_), widths).astype(np.float32)
        coefficients, self.intercept_ = _regression(scaled * deviations, wrong, offset)
        self.coef_ = coefficients * deviations
        self.coef_[0] += self.scale_[0] * self.has_offset
        return self


def _likeliest(
    blocks: Sequence[Features], wrong: Int[np.ndarray, " n"], offset: Values, start: Values, trust: float
) -> Values:
    """Each round is a Newton step for the log-odds, in the dual, and then an update of the variances."""
    grams, variances, learnt = np.stack([block @ block.T for block in blocks]), start, np.zeros(len(wrong))
    for _ in range(_ROUNDS):
        risk = expit(learnt + offset)
        curvature = (risk * (1 - risk)).clip(1e-4)
        kernel = np.tensordot(variances.astype(np.float32), grams, 1) + _INTERCEPT_VARIANCE
        inverse = inv(kernel + np.diag(1 / curvature).astype(np.float32), check_finite=False)
        dual = inverse @ (learnt + (wrong - risk) / curvature).astype(np.float32)
        learnt = kernel @ dual
        determined = variances * np.tensordot(grams, inverse, 2)
        squared_norms = variances**2 * (grams @ dual @ dual)
        variances = (squared_norms + trust * start) / (determined + trust)
    return variances


def _regression(features: Features, wrong: Int[np.ndarray, " n"], offset: Values) -> tuple[Values, float]:
    """Coefficients with a standard normal prior, and an intercept. scikit-learn's takes no offset."""

    def loss(weights: Values) -> tuple[float, Values]:
        coefficients = weights[:-1]
        log_odds = features @ coefficients.astype(np.float32) + weights[-1] + offset
        errors = expit(log_odds) - wrong
        value = coefficients @ coefficients / 2 - log_expit(log_odds * (2 * wrong - 1)).sum()
        return value, np.append(errors.astype(np.float32) @ features + coefficients, errors.sum())

    found = minimize(loss, np.zeros(features.shape[1] + 1), jac=True, method="L-BFGS-B").x
    return found[:-1], float(found[-1])


class FusedProbe(_BlockRegression):
    """L2 logistic regression on z-scored X, whose blocks after the first begin at the columns `starts`.

    Each block may add the same `prior_variance` to the log-odds, whatever its width, so that thousands of hidden
    units do not drown a dozen likelihoods. Nothing is tuned, since a few hundred labels are too few to tune on.
    """

    def __init__(self, starts: Sequence[int] = (), prior_variance: float = 0.25, random_state: int | None = 0) -> None:
        self.starts = starts
        self.prior_variance = prior_variance
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True)
        wrong = binary_labels(features, y, groups)
        self._fit_block_scaler(features)
        model = LogisticRegression(C=self.prior_variance, max_iter=MAX_ITERATIONS).fit(self._scaled(features), wrong)
        self.coef_, self.intercept_ = model.coef_[0], float(model.intercept_[0])
        return self
