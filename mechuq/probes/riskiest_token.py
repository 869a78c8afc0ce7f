"""HARP's probe: a small network scores each token, and an answer is as risky as its riskiest."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from mechuq.probes.base import Classifier, LogOddsMixin, Tokens, binary_labels, token_arrays
from mechuq.probes.splits import Rows
from mechuq.probes.training import Schedule, as_tensor, restore, train

SCHEDULE = Schedule(learning_rate=1e-3, batch_size=64, epochs=50, patience=8, weight_decay=3e-4)


class RiskiestToken(LogOddsMixin, Classifier):
    """An MLP of one hidden layer on X, a list of [T, V] arrays. An empty answer counts as one average token."""

    def __init__(self, hidden: int = 256, schedule: Schedule = SCHEDULE, random_state: int | None = 0) -> None:
        self.hidden = hidden
        self.schedule = schedule
        self.random_state = random_state

    def fit(self, X: Iterable[ArrayLike], y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        answers = token_arrays(map(np.atleast_2d, X))
        wrong = binary_labels(answers, y, groups)
        scaler = StandardScaler().fit(np.concatenate(answers))
        self.mean_, self.scale_, self.example_shape_ = scaler.mean_, scaler.scale_, answers[0].shape[1:]
        inputs = self._scaled(answers)

        def loss(network: nn.Module, rows: Rows) -> Float[Tensor, ""]:
            riskiest = torch.stack([own.max() for own in _by_token(network, [inputs[row] for row in rows])])
            return binary_cross_entropy_with_logits(riskiest, as_tensor(wrong[rows]))

        self.weights_, self.held_out_losses_ = train(
            self._network, loss, wrong, groups, self.schedule, self.random_state
        )
        return self

    def decision_function(self, X: Iterable[ArrayLike]) -> Float[np.ndarray, " n"]:
        return np.array([own.max() for own in self._log_odds(X)])

    def token_log_odds(self, X: Sequence[Tokens]) -> list[Float[np.ndarray, " token"]]:
        """For the answer up to each token."""
        return [np.maximum.accumulate(own)[: len(answer)] for answer, own in zip(X, self._log_odds(X), strict=True)]

    def _log_odds(self, X: Iterable[ArrayLike]) -> list[Float[np.ndarray, " token"]]:
        check_is_fitted(self)
        inputs = self._scaled(token_arrays(map(np.atleast_2d, X), len(self.mean_)))
        return [own.double().numpy() for own in _by_token(restore(self._network, self.weights_), inputs)]

    def _scaled(self, answers: Sequence[Tokens]) -> list[Float[Tensor, "token variable"]]:
        return [as_tensor(((own if len(own) else self.mean_[None]) - self.mean_) / self.scale_) for own in answers]

    def _network(self) -> nn.Module:
        return nn.Sequential(nn.Linear(len(self.mean_), self.hidden), nn.ReLU(), nn.Linear(self.hidden, 1))


def _by_token(network: nn.Module, answers: list[Float[Tensor, "token variable"]]) -> Sequence[Float[Tensor, " token"]]:
    return network(torch.cat(answers))[:, 0].split([len(own) for own in answers])
