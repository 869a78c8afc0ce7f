"""What the probes share: checks of their input, z-scores, and the step from log-odds to scikit-learn's predictions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted

from mechuq.errors import MechuqError

Tokens = Float[np.ndarray, "time variables"]


class Probe(BaseEstimator):
    """An estimator whose `decision_function` rises with the risk."""

    example_shape_: tuple[int, ...]

    @property
    def classes_(self) -> Int[np.ndarray, " 2"]:
        return np.array([0, 1])

    def decision_function(self, X: Any) -> Float[np.ndarray, " n"]:
        raise NotImplementedError

    def _features(self, X: ArrayLike, *, fitting: bool = False, max_dims: int = 2) -> Float[np.ndarray, "n ..."]:
        """X as a finite array, whose examples after `fit` must have the shape that they had in it."""
        features = check_array(X, dtype=[np.float64, np.float32], ensure_2d=False, allow_nd=True)
        if features.ndim > max_dims:
            raise MechuqError(f"{type(self).__name__} takes at most {max_dims} axes, not shape {features.shape}.")
        if features.ndim == 1:
            features = features[:, None]
        if fitting:
            self.example_shape_ = features.shape[1:]
        check_is_fitted(self)
        if features.shape[1:] != tuple(self.example_shape_):
            raise MechuqError(f"The probe was fitted on shape {self.example_shape_}, not {features.shape[1:]}.")
        return features

    def _fit_scaler(self, rows: Float[np.ndarray, "n features"]) -> None:
        scaler = StandardScaler().fit(rows)
        self.mean_, self.scale_ = scaler.mean_, scaler.scale_

    def _scaled(self, rows: Float[np.ndarray, "n features"]) -> Float[np.ndarray, "n features"]:
        return (rows - self.mean_) / self.scale_


class LogOddsMixin:
    """For a probe whose `decision_function` is the log-odds of class 1."""

    def predict_proba(self: Any, X: Any) -> Float[np.ndarray, "n 2"]:
        """Column 1 is the risk."""
        risk = expit(self.decision_function(X))
        return np.column_stack([1 - risk, risk])


class Classifier(ClassifierMixin, Probe):
    """A probe trained on wrong = 1."""

    def predict(self, X: Any) -> Int[np.ndarray, " n"]:
        return (self.decision_function(X) > 0).astype(int)


def binary_labels(X: Any, y: ArrayLike, groups: ArrayLike | None) -> Int[np.ndarray, " n"]:
    """The labels as 0 and 1, refused unless both occur and nothing else does."""
    check_consistent_length(X, y, groups)
    values = np.unique(y).tolist()
    if values != [0, 1]:
        raise MechuqError(f"A probe needs both right (0) and wrong (1) answers and no other label: got {values[:5]}.")
    return np.asarray(y, dtype=int)


def by_layer(features: Float[np.ndarray, "n ..."]) -> Float[np.ndarray, "n layers width"]:
    """Plain feature vectors count as a single layer."""
    return features.reshape(len(features), -1, features.shape[-1])


def token_arrays(X: Iterable[ArrayLike], variables: int | None = None) -> list[Tokens]:
    answers = [np.asarray(answer, dtype=float) for answer in X]
    for index, answer in enumerate(answers):
        if answer.shape[:1] == (0,):
            continue
        if answer.ndim != 2 or answer.shape[1] != (variables := variables or answer.shape[1]):
            raise MechuqError(f"Answer {index} has shape {answer.shape}, not [tokens, {variables or 'variables'}].")
        if not np.isfinite(answer).all():
            raise MechuqError(f"Answer {index} holds NaN or infinity.")
    return answers
