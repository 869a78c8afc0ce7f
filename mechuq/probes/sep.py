"""The semantic entropy probe: hidden states predict whether sampled answers would disagree."""

import warnings
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.validation import check_array, check_consistent_length

from mechuq.probes.base import LogOddsMixin, Probe, by_layer
from mechuq.probes.splits import Split, inner_splits


class SEPProbe(LogOddsMixin, Probe):
    """Default logistic regression from X, [N, d_model] or [N, layers, d_model], to high semantic entropy.

    `y` is the entropy itself, never correctness. The layer is the one with the best held-out AUROC for the binarised
    entropy. A target with nothing to split gives 0.5 everywhere.
    """

    def __init__(self, random_state: int | None = 0) -> None:
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        states = by_layer(self._features(X, fitting=True, max_dims=3))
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
        model = _regression(states[:, self.layer_], high)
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


def _regression(states: Float[np.ndarray, "n width"], high: Int[np.ndarray, " n"]) -> LogisticRegression:
    # The published probe is the default model on unscaled states, which often stops at its 100 iterations.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return LogisticRegression().fit(states, high)


def _held_out_auroc(states: Float[np.ndarray, "n width"], high: Int[np.ndarray, " n"], splits: list[Split]) -> float:
    aurocs = [
        roc_auc_score(high[held_out], _regression(states[train], high[train]).decision_function(states[held_out]))
        for train, held_out in splits
    ]
    return float(np.mean(aurocs))
