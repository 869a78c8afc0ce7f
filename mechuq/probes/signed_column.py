"""The choice of one score among many, for a method that fixes neither its layer nor its sign."""

from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from mechuq.probes.base import Classifier, binary_labels

ANY_DIMS = 64


class SignedColumn(Classifier):
    """Picks the entry of X, [N, ...], and the sign with the best training AUROC.

    `column_` indexes the flattened example. Nothing is random: `random_state` only matches the other probes.
    """

    def __init__(self, random_state: int | None = 0) -> None:
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True, max_dims=ANY_DIMS)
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
        features = self._features(X, max_dims=ANY_DIMS)
        column = features.reshape(len(features), -1)[:, self.column_].astype(float)
        return self.sign_ * (column - self.mean_) / self.scale_
