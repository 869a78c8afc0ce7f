"""The multi-layer perceptrons of DUD, ICR, SAPLMA and HARP, each with its paper's settings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from mechuq.probes.base import Classifier, LogOddsMixin, Rows, Tokens, binary_labels, token_arrays
from mechuq.probes.training import Schedule, as_tensor, restore, train

_HARP_SCHEDULE = Schedule(learning_rate=1e-3, batch_size=64, epochs=50, patience=8, weight_decay=3e-4)


@dataclass(eq=False, repr=False)
class MLPProbe(LogOddsMixin, Classifier):
    """An MLP on X, [N, features]. A `hidden` or `schedule` of None means the paper's."""

    paper_hidden: ClassVar[tuple[int, ...]] = (128, 64, 32)
    paper_schedule: ClassVar[Schedule]
    z_score: ClassVar[bool] = False

    hidden: Sequence[int] | None = None
    schedule: Schedule | None = None
    random_state: int | None = 0

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        features = self._features(X, fitting=True)
        wrong = binary_labels(features, y, groups)
        self.mean_, self.scale_ = np.zeros(features.shape[1]), np.ones(features.shape[1])
        if self.z_score:
            self._fit_scaler(features)
        inputs, targets = self._scaled(features).astype(np.float32), wrong.astype(np.float32)[:, None]

        def loss(network: nn.Module, rows: Rows) -> Float[Tensor, ""]:
            return binary_cross_entropy_with_logits(network(as_tensor(inputs[rows])), as_tensor(targets[rows]))

        schedule = self.schedule or self.paper_schedule
        self.weights_, self.held_out_losses_ = train(self._network, loss, wrong, groups, schedule, self.random_state)
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " n"]:
        inputs = as_tensor(self._scaled(self._features(X)))
        return restore(self._network, self.weights_)(inputs)[:, 0].double().numpy()

    def _network(self) -> nn.Module:
        widths = [*self.example_shape_, *(self.paper_hidden if self.hidden is None else self.hidden)]
        layers = [layer for pair in pairwise(widths) for layer in (self._linear(*pair), *self._after_linear(pair[1]))]
        return nn.Sequential(*layers, self._linear(widths[-1], 1))

    def _linear(self, inputs: int, outputs: int) -> nn.Linear:
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_uniform_(linear.weight, a=0.01)
        nn.init.zeros_(linear.bias)
        return linear

    def _after_linear(self, width: int) -> list[nn.Module]:
        return [nn.BatchNorm1d(width), nn.LeakyReLU(0.01), nn.Dropout(0.3)]


class DUDProbe(MLPProbe):
    """The probe of the DUD paper's Appendix D.1, on z-scored features.

    Its widths are 128, 64 and 32, each with BatchNorm, LeakyReLU and dropout of 0.3. The paper gives neither the
    validation share nor when to stop, so it holds out a fifth, and stops after ten epochs without a lower loss.
    """

    paper_schedule = Schedule(learning_rate=5e-4, batch_size=32, epochs=50, patience=10)
    z_score = True


class ICRProbe(MLPProbe):
    """The ICR probe: the same network on raw features. It keeps the best epoch, and stops after 20 without one.

    Its authors always run all 100 epochs, but after those 20 the rate is down to an eighth.
    """

    paper_schedule = Schedule(learning_rate=1e-3, batch_size=16, epochs=100, patience=20, weight_decay=1e-5)


class SaplmaProbe(MLPProbe):
    """SAPLMA: a plain ReLU network on one layer's raw hidden state, trained for five epochs on all the data."""

    paper_hidden = (256, 128, 64)
    paper_schedule = Schedule(learning_rate=1e-3, batch_size=32, epochs=5, patience=None)

    def _linear(self, inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs)

    def _after_linear(self, width: int) -> list[nn.Module]:
        return [nn.ReLU()]


@dataclass(eq=False, repr=False)
class RiskiestToken(LogOddsMixin, Classifier):
    """HARP's probe: an MLP scores each token, and an answer is as risky as its riskiest.

    X is a list of [T, V] arrays. An empty answer counts as one average token.
    """

    hidden: int = 256
    schedule: Schedule = _HARP_SCHEDULE
    random_state: int | None = 0

    def fit(self, X: Iterable[ArrayLike], y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        answers = token_arrays(map(np.atleast_2d, X))
        wrong = binary_labels(answers, y, groups)
        self._fit_scaler(np.concatenate(answers))
        self.example_shape_ = answers[0].shape[1:]
        inputs = self._inputs(answers)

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
        inputs = self._inputs(token_arrays(map(np.atleast_2d, X), len(self.mean_)))
        return [own.double().numpy() for own in _by_token(restore(self._network, self.weights_), inputs)]

    def _inputs(self, answers: Sequence[Tokens]) -> list[Float[Tensor, "token variable"]]:
        return [as_tensor(self._scaled(own if len(own) else self.mean_[None])) for own in answers]

    def _network(self) -> nn.Module:
        return nn.Sequential(nn.Linear(len(self.mean_), self.hidden), nn.ReLU(), nn.Linear(self.hidden, 1))


def _by_token(network: nn.Module, answers: list[Float[Tensor, "token variable"]]) -> Sequence[Float[Tensor, " token"]]:
    return network(torch.cat(answers))[:, 0].split([len(own) for own in answers])
