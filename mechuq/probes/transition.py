"""FLUE's transition model: from the uncertainty of each token to the risk of the answer so far."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import expit, logit
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits

from mechuq.errors import MechuqError
from mechuq.probes.base import Classifier, LogOddsMixin, Rows, Tokens, binary_labels, token_arrays
from mechuq.probes.training import INFERENCE_BATCH, Schedule, as_tensor, batches, restore, train

States = Float[Tensor, "batch time variables channels"]

_EXPANSION = 2
SCHEDULE = Schedule(learning_rate=3e-3, batch_size=64, epochs=40, patience=8)
# Answers are padded together up to this length, or up to this many times their mean length.
_SHORT, _MOST_PADDING = 64, 4


@dataclass(eq=False, repr=False)
class TransitionModel(LogOddsMixin, Classifier):
    """A causal ModernTCN on X, a list or object array of [T, V] arrays of unequal T.

    Every prefix is trained on its answer's label. Half of an answer's loss is at its last token, and half is spread
    over all its tokens. An empty answer gets the smoothed error rate of the empty answers in training.

    `token_risk(X)` gives the risk after every token, and `predict_proba` that after the last. `CausalModernTCN` says
    how the network departs from ModernTCN.
    """

    channels: int = 8
    blocks: int = 1
    kernels: tuple[int, int] = (13, 5)
    dropout: float = 0.05
    schedule: Schedule = SCHEDULE
    random_state: int | None = 0

    def fit(self, X: Iterable[ArrayLike], y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        answers = token_arrays(X)
        wrong = binary_labels(answers, y, groups)
        filled = np.array([len(answer) > 0 for answer in answers])
        if not filled.any():
            raise MechuqError(f"The transition model needs tokens to train on: all {len(answers)} answers are empty.")
        self.empty_risk_ = float((wrong[~filled].sum() + wrong.mean()) / ((~filled).sum() + 1))
        answers, wrong = [answer for answer in answers if len(answer)], wrong[filled]
        groups = None if groups is None else np.asarray(groups)[filled]
        self._fit_scaler(np.concatenate(answers))
        self.example_shape_ = answers[0].shape[1:]
        lengths = np.array([len(answer) for answer in answers])

        def summed_loss(network: nn.Module, rows: Rows, count: int) -> Float[Tensor, ""]:
            log_odds = network(self._padded([answers[row] for row in rows]))
            position, length = np.arange(1, log_odds.shape[1] + 1), lengths[rows, None]
            weight = as_tensor(((position <= length) / length + (position == length)) / (2 * count))
            target = as_tensor(wrong[rows, None]).expand_as(log_odds)
            return binary_cross_entropy_with_logits(log_odds, target, weight, reduction="sum")

        def loss(network: nn.Module, rows: Rows) -> Float[Tensor, ""]:
            return torch.stack([summed_loss(network, part, len(rows)) for part in similar_lengths(rows, lengths)]).sum()

        self.weights_, self.held_out_losses_ = train(
            self._network, loss, wrong, groups, self.schedule, self.random_state
        )
        return self

    def decision_function(self, X: Iterable[ArrayLike]) -> Float[np.ndarray, " n"]:
        """The log-odds after the last token."""
        return np.array([tokens[-1] if len(tokens) else logit(self.empty_risk_) for tokens in self.token_log_odds(X)])

    def token_risk(self, X: Iterable[ArrayLike]) -> list[Float[np.ndarray, " time"]]:
        """For each answer, the risk after every token. No later token changes it."""
        return [expit(tokens) for tokens in self.token_log_odds(X)]

    def token_log_odds(self, X: Iterable[ArrayLike]) -> list[Float[np.ndarray, " time"]]:
        check_is_fitted(self)
        answers, network = token_arrays(X, len(self.mean_)), restore(self._network, self.weights_)
        results = [np.empty(0) for _ in answers]
        lengths = np.array([len(answer) for answer in answers])
        filled = batches(np.flatnonzero(lengths), INFERENCE_BATCH)
        for rows in (part for batch in filled for part in similar_lengths(batch, lengths)):
            log_odds = network(self._padded([answers[row] for row in rows])).double().numpy()
            for row, tokens in zip(rows, log_odds, strict=True):
                results[row] = tokens[: len(answers[row])]
        return results

    def _padded(self, answers: Sequence[Tokens]) -> Float[Tensor, "batch time variables"]:
        lengths = np.array([len(answer) for answer in answers])
        padded = np.zeros((len(answers), lengths.max(), len(self.mean_)))
        padded[np.arange(lengths.max()) < lengths[:, None]] = self._scaled(np.concatenate(answers))
        return as_tensor(padded)

    def _network(self) -> nn.Module:
        return CausalModernTCN(len(self.mean_), self.channels, self.blocks, self.kernels, self.dropout)


def similar_lengths(rows: Rows, lengths: Int[np.ndarray, " n"]) -> Iterator[Rows]:
    """A batch in parts that need little padding, the longest first. A batch that needs little stays whole."""
    while len(rows):
        longest = lengths[rows].max()
        if longest <= max(_SHORT, _MOST_PADDING * lengths[rows].mean()):
            yield rows
            return
        is_long = lengths[rows] > longest / 2
        yield rows[is_long]
        rows = rows[~is_long]


class CausalModernTCN(nn.Module):
    """A causal ModernTCN.

    The blocks are ModernTCN's: depthwise convolutions mix time, one feed-forward layer mixes each variable's channels,
    and another mixes each channel's variables. To make it causal, convolutions pad on the left only, LayerNorm at each
    position replaces BatchNorm, there is no patching or downsampling, and the head reads every position.
    """

    def __init__(self, variables: int, channels: int, blocks: int, kernels: tuple[int, int], dropout: float) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(1, channels), nn.LayerNorm(channels))
        self.blocks = nn.Sequential(*(TCNBlock(variables, channels, kernels, dropout) for _ in range(blocks)))
        self.head = nn.Linear(2 * variables * channels, 1)

    def forward(self, tokens: Float[Tensor, "batch time variables"]) -> Float[Tensor, "batch time"]:
        """The log-odds after each token."""
        states = functional.gelu(self.blocks(self.stem(tokens[..., None]))).flatten(2)
        # The original head sees the whole sequence. A running mean does that causally, beyond the kernels' reach.
        seen = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
        return self.head(torch.cat([states, states.cumsum(1) / seen], dim=-1))[..., 0]


class TCNBlock(nn.Module):
    def __init__(self, variables: int, channels: int, kernels: tuple[int, int], dropout: float) -> None:
        super().__init__()
        self.large, self.small = (CausalDepthwise(variables, channels, kernel) for kernel in kernels)
        self.norm = nn.LayerNorm(channels)
        self.within_variables = _feed_forward(variables, channels, dropout)
        self.across_variables = _feed_forward(channels, variables, dropout)

    def forward(self, states: States) -> States:
        mixed = self.within_variables(self.norm(self.large(states) + self.small(states)))
        return states + self.across_variables(mixed.transpose(2, 3)).transpose(2, 3)


class CausalDepthwise(nn.Module):
    """A filter over the last `kernel` positions for each channel of each variable, then a norm."""

    def __init__(self, variables: int, channels: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        width = variables * channels
        # As a channels-last image of height one, this trains over twice as fast as a Conv1d on the CPU.
        self.convolution = nn.Conv2d(width, width, (1, kernel), groups=width, bias=False)
        self.norm = nn.LayerNorm(channels)

    def forward(self, states: States) -> States:
        padded = functional.pad(states.flatten(2), (0, 0, self.kernel - 1, 0))
        filtered = self.convolution(rearrange(padded, "batch time width -> batch width 1 time"))
        return self.norm(rearrange(filtered, "batch width 1 time -> batch time width").reshape(states.shape))


class GroupedLinear(nn.Module):
    """A pointwise grouped convolution: a linear map of its own for each group."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups, outputs))

    def forward(self, states: Float[Tensor, "batch time groups inputs"]) -> Float[Tensor, "batch time groups outputs"]:
        return torch.einsum("btgi,gio->btgo", states, self.weight) + self.bias


def _feed_forward(groups: int, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        GroupedLinear(groups, width, _EXPANSION * width),
        nn.GELU(),
        nn.Dropout(dropout),
        GroupedLinear(groups, _EXPANSION * width, width),
    )
