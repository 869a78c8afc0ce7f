"""Linear probes that choose their layer: logistic regression, with or without PCA, SEP, and one signed column."""

import warnings
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_array, check_consistent_length

from mechuq.errors import MechuqError
from mechuq.probes.base import Classifier, LogOddsMixin, Probe, binary_labels, by_layer
from mechuq.probes.splits import Split, inner_splits

Values = Float[np.ndarray, " n"]

MAX_ITERATIONS = 1000
# Ranking the candidates needs less precision than the final fit.
_RANKING_OPTIONS = {"gtol": 1e-3, "ftol": 64 * np.finfo(float).eps, "maxiter": MAX_ITERATIONS, "maxls": 50}
_ANY_DIMS = 64


class LinearProbe(LogOddsMixin, Classifier):
    """L2 logistic regression on z-scored X, [N, features] or [N, layers, d_model].

    Every pair of a layer and one of `prior_variances` is tried, and the pair with the least held-out log loss is
    refitted on all the data. A prior variance is that of the log-odds, C times the number of features, so one grid
    suits any width.
    """

    def __init__(
        self, prior_variances: Sequence[float] = (0.1, 0.4, 1.6, 6.4, 25.0, 100.0), random_state: int | None = 0
    ) -> None:
        self.prior_variances = prior_variances
        self.random_state = random_state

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


class SEPProbe(LogOddsMixin, Probe):
    """The semantic entropy probe: logistic regression from X, [N, d_model] or [N, layers, d_model], to high entropy.

    `y` is the entropy itself, never correctness. The layer is the one with the best held-out AUROC for the binarised
    entropy. A target with nothing to split gives 0.5 everywhere.
    """

    def __init__(self, random_state: int | None = 0) -> None:
        self.random_state = random_state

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


class SignedColumn(Classifier):
    """Picks the entry of X, [N, ...], and the sign with the best training AUROC.

    `column_` indexes the flattened example. Nothing is random: `random_state` only matches the other probes.
    """

    def __init__(self, random_state: int | None = 0) -> None:
        self.random_state = random_state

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
