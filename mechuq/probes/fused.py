"""One logistic regression over several blocks of features."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from mechuq.probes.base import Classifier, LogOddsMixin, binary_labels
from mechuq.probes.linear import MAX_ITERATIONS


class FusedProbe(LogOddsMixin, Classifier):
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
        widths = np.diff([0, *self.starts, features.shape[1]])
        scaler = StandardScaler().fit(features)
        self.mean_, self.scale_ = scaler.mean_, scaler.scale_ * np.repeat(np.sqrt(widths), widths)
        model = LogisticRegression(C=self.prior_variance, max_iter=MAX_ITERATIONS)
        model.fit((features - self.mean_) / self.scale_, wrong)
        self.coef_, self.intercept_ = model.coef_[0], float(model.intercept_[0])
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        return (self._features(X) - self.mean_) / self.scale_ @ self.coef_ + self.intercept_
