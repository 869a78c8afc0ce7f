"""Regularised logistic regression, with the layer and the strength chosen on held-out data."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import log_expit
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mechuq.probes.base import Classifier, LogOddsMixin, binary_labels, by_layer
from mechuq.probes.splits import Split, inner_splits

MAX_ITERATIONS = 1000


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
        model = LogisticRegression(C=self.C_, max_iter=MAX_ITERATIONS).fit(scaler.transform(states[:, layer]), wrong)
        self.mean_, self.scale_ = scaler.mean_, scaler.scale_
        self.coef_, self.intercept_ = model.coef_[0], float(model.intercept_[0])
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        states = by_layer(self._features(X, max_dims=3))[:, self.layer_]
        return (states - self.mean_) / self.scale_ @ self.coef_ + self.intercept_


class PCAProbe(LinearProbe):
    """The probe of LapEigvals: `LinearProbe` on what the first 512 principal components keep of z-scored X."""

    COMPONENTS = 512

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True)
        steps = make_pipeline(StandardScaler(), PCA(min(self.COMPONENTS, *features.shape), svd_solver="full"))
        return super().fit(steps.inverse_transform(steps.fit_transform(features)), y, groups)


@config_context(assume_finite=True, skip_parameter_validation=True)
def _path_losses(
    states: Float[np.ndarray, "n width"], wrong: Int[np.ndarray, " n"], split: Split, grid: Float[np.ndarray, " steps"]
) -> list[float]:
    """The summed held-out log loss at each C, every fit starting from the last."""
    train, held_out = split
    scaler = StandardScaler()
    seen, unseen = scaler.fit_transform(states[train]), scaler.transform(states[held_out])
    signs = 2 * wrong[held_out] - 1
    # Ranking the candidates needs less precision than the final fit.
    model = LogisticRegression(warm_start=True, tol=1e-3, max_iter=MAX_ITERATIONS)
    losses = []
    for C in grid:
        model.C = C
        model.fit(seen, wrong[train])
        # scikit-learn's log_loss spends as long on its checks as a small fit takes.
        losses.append(-log_expit(signs * (unseen @ model.coef_[0] + model.intercept_[0])).sum())
    return losses
