"""Linear probes: those that choose a layer or a column, and those that weigh blocks of features.

Blocks are such as a dozen likelihoods beside thousands of hidden units.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.linalg import inv
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_array, check_consistent_length

from mechuq.errors import MechuqError
from mechuq.probes.base import Classifier, LogOddsMixin, Probe, Split, binary_labels, by_layer, inner_splits

Values = Float[np.ndarray, " n"]

MAX_ITERATIONS = 1000
# Ranking the candidates needs less precision than the final fit.
_RANKING_OPTIONS = {"gtol": 1e-3, "ftol": 64 * np.finfo(float).eps, "maxiter": MAX_ITERATIONS, "maxls": 50}
_ANY_DIMS = 64
Features = Float[np.ndarray, "n column"]

_ROUNDS = 8
_MOST_ROWS = 1000  # to learn the variances from, which takes cubic time
_INTERCEPT_VARIANCE = 4.0


@dataclass(eq=False, repr=False)
class LinearProbe(LogOddsMixin, Classifier):
    """L2 logistic regression on z-scored X, [N, features] or [N, layers, d_model].

    Every pair of a layer and one of `prior_variances` is tried, and the pair with the least held-out log loss is
    refitted on all the data. A prior variance is that of the log-odds, C times the number of features, so one grid
    suits any width.
    """

    prior_variances: Sequence[float] = (0.1, 0.4, 1.6, 6.4, 25.0, 100.0)
    random_state: int | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        states = by_layer(self._features(X, fitting=True, max_dims=3))
        wrong = binary_labels(states, y, groups)
        _, n_layers, width = states.shape
        grid = np.sort(self.prior_variances) / width
        layer, step = n_layers // 2, len(grid) // 2
        if splits := inner_splits(wrong, groups, self.random_state):
            losses = [[_path_losses(one, wrong, split, grid) for one in states.swapaxes(0, 1)] for split in splits]
            layer, step = divmod(int(np.sum(losses, axis=0).argmin()), len(grid))
        self.layer_, self.C_ = layer, float(grid[step])
        scaler = StandardScaler().fit(states[:, layer])
        self.mean_, self.scale_ = scaler.mean_, scaler.scale_
        model = LogisticRegression(C=self.C_, max_iter=MAX_ITERATIONS).fit(scaler.transform(states[:, layer]), wrong)
        self.coef_, self.intercept_ = model.coef_[0], float(model.intercept_[0])
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        states = by_layer(self._features(X, max_dims=3))[:, self.layer_]
        return self._scaled(states) @ self.coef_ + self.intercept_


class PCAProbe(LinearProbe):
    """The probe of LapEigvals: `LinearProbe` on what the first 512 principal components keep of z-scored X."""

    COMPONENTS = 512

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True)
        steps = make_pipeline(StandardScaler(), PCA(min(self.COMPONENTS, *features.shape), svd_solver="full"))
        return super().fit(steps.inverse_transform(steps.fit_transform(features)), y, groups)


def _path_losses(
    states: Float[np.ndarray, "n width"], wrong: Int[np.ndarray, " n"], split: Split, grid: Float[np.ndarray, " steps"]
) -> list[float]:
    """The summed held-out log loss at each C, every fit starting from the last.

    This is the objective and the solver of `LogisticRegression`, whose checks take longer than a small fit does.
    """
    train, held_out = split
    scaler, signs = StandardScaler(), 2 * wrong - 1
    seen, unseen = scaler.fit_transform(states[train]), scaler.transform(states[held_out])

    def loss(weights: Values, C: float) -> tuple[float, Values]:
        slope = weights[:-1]
        margins = signs[train] * (seen @ slope.astype(seen.dtype) + weights[-1])
        errors = -signs[train] * expit(-margins)
        gradient = np.append(errors.astype(seen.dtype) @ seen + slope / C, errors.sum())
        return (slope @ slope / (2 * C) - log_expit(margins).sum()) / len(train), gradient / len(train)

    weights, losses = np.zeros(states.shape[1] + 1), []
    for C in grid:
        weights = minimize(loss, weights, (C,), "L-BFGS-B", jac=True, options=_RANKING_OPTIONS).x
        losses.append(-log_expit(signs[held_out] * (unseen @ weights[:-1].astype(seen.dtype) + weights[-1])).sum())
    return losses


@dataclass(eq=False, repr=False)
class SEPProbe(LogOddsMixin, Probe):
    """The semantic entropy probe: logistic regression from X, [N, d_model] or [N, layers, d_model], to high entropy.

    `y` is the entropy itself, never correctness. The layer is the one with the best held-out AUROC for the binarised
    entropy. A target with nothing to split gives 0.5 everywhere.

    The entropy is split at the best of 100 even cuts, by squared error. With `cross_val_predict`, take the default
    `method="predict"`, which gives the probability: under "predict_proba", scikit-learn replaces the entropies by their
    ranks, which `fit` refuses.
    """

    random_state: int | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        states = by_layer(self._features(X, fitting=True, max_dims=3))
        if np.asarray(y).dtype.kind == "i" and len(np.unique(y)) > 2:
            raise MechuqError(
                "SEPProbe got ranks in place of entropies: `cross_val_predict` keeps them only with method='predict'."
            )
        entropy = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        check_consistent_length(states, entropy, groups)
        _, n_layers, width = states.shape
        self.threshold_ = entropy_threshold(entropy)
        high = (entropy >= self.threshold_).astype(int)
        self.layer_, self.coef_, self.intercept_ = n_layers // 2, np.zeros(width), 0.0
        if np.ptp(high) == 0 or np.allclose(entropy, entropy[0]):
            return self
        if n_layers > 1 and (splits := inner_splits(high, groups, self.random_state)):
            self.layer_ = int(np.argmax([_held_out_auroc(one, high, splits) for one in states.swapaxes(0, 1)]))
        model = _default_regression(states[:, self.layer_], high)
        self.coef_, self.intercept_ = model.coef_[0].astype(float), float(model.intercept_[0])
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        return by_layer(self._features(X, max_dims=3))[:, self.layer_] @ self.coef_ + self.intercept_

    def predict(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        """P(high entropy). `cross_val_predict` leaves a continuous target intact only for this method."""
        return self.predict_proba(X)[:, 1]


def entropy_threshold(entropy: Float[np.ndarray, " n"]) -> float:
    """Of 100 even cuts up to the maximum, the first that leaves the least squared error within its two sides."""

    def squared_error(cut: float) -> float:
        sides = entropy[entropy < cut], entropy[entropy >= cut]
        return sum(side.var() * len(side) for side in sides if len(side))

    return float(min(np.linspace(1e-10, entropy.max(), 100), key=squared_error))


def _default_regression(states: Float[np.ndarray, "n width"], high: Int[np.ndarray, " n"]) -> LogisticRegression:
    # The published probe is the default model on unscaled states, which often stops at its 100 iterations.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return LogisticRegression().fit(states, high)


def _held_out_auroc(states: Float[np.ndarray, "n width"], high: Int[np.ndarray, " n"], splits: list[Split]) -> float:
    aurocs = [
        roc_auc_score(
            high[held_out], _default_regression(states[train], high[train]).decision_function(states[held_out])
        )
        for train, held_out in splits
    ]
    return float(np.mean(aurocs))


@dataclass(eq=False, repr=False)
class SignedColumn(Classifier):
    """Picks the entry of X, [N, ...], and the sign with the best training AUROC.

    `column_` indexes the flattened example. Nothing is random: `random_state` only matches the other probes.
    """

    random_state: int | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True, max_dims=_ANY_DIMS)
        wrong = binary_labels(features, y, groups)
        columns = features.reshape(len(features), -1)
        margins = np.array([roc_auc_score(wrong, column) for column in columns.T]) - 0.5
        self.column_ = int(np.abs(margins).argmax())
        self.sign_ = 1 if margins[self.column_] >= 0 else -1
        scaler = StandardScaler().fit(columns[:, [self.column_]])
        self.mean_, self.scale_ = float(scaler.mean_[0]), float(scaler.scale_[0])
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        """The signed score, standardised so that folds which chose different columns can be pooled."""
        features = self._features(X, max_dims=_ANY_DIMS)
        column = features.reshape(len(features), -1)[:, self.column_].astype(float)
        return self.sign_ * (column - self.mean_) / self.scale_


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


@dataclass(eq=False, repr=False)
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

    starts: Sequence[int] = ()
    variances: Sequence[float] | None = None
    has_offset: bool = False
    trust: float | None = 2.0
    random_state: int | None = 0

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


@dataclass(eq=False, repr=False)
class FusedProbe(_BlockRegression):
    """L2 logistic regression on z-scored X, whose blocks after the first begin at the columns `starts`.

    Each block may add the same `prior_variance` to the log-odds, whatever its width, so that thousands of hidden
    units do not drown a dozen likelihoods. Nothing is tuned, since a few hundred labels are too few to tune on.
    """

    starts: Sequence[int] = ()
    prior_variance: float = 0.25
    random_state: int | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True)
        wrong = binary_labels(features, y, groups)
        self._fit_block_scaler(features)
        model = LogisticRegression(C=self.prior_variance, max_iter=MAX_ITERATIONS).fit(self._scaled(features), wrong)
        self.coef_, self.intercept_ = model.coef_[0], float(model.intercept_[0])
        return self
