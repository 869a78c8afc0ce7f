"""What a patching experiment asks, and what it finds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import hooks
from mechuq.hooks import MODULES, Hook
from mechuq.model import Model, PrefixCache
from mechuq.model.past import Past
from mechuq.model.prefix import common_length

Measure = Callable[[Float[Tensor, "row last d_model"]], Float[Tensor, "row ..."]]


@dataclass(frozen=True)
class CleanPass:
    """The measure of a clean pass, and its activations after the first `skipped` tokens."""

    metric: Float[Tensor, "..."]
    activations: Mapping[str, Tensor]
    skipped: int


@dataclass(frozen=True)
class Experiment:
    """A clean pass, a corrupted one, and a measure of the final states at the `last` positions.

    The corrupted pass reads `corrupt_ids`, with `noise` on its first embeddings and with `hooks`.
    A site is restored at every position, or with `only_last` at the measured ones alone.
    A `clean` pass that was made for another purpose is used if it holds all that is needed.
    """

    model: Model
    clean_ids: Int[Tensor, " pos"]
    corrupt_ids: Int[Tensor, " pos"]
    measure: Measure
    last: int
    noise: Float[Tensor, "noised d_model"] | None = None
    hooks: Sequence[Hook] = ()
    sites: Sequence[str] = MODULES
    only_last: bool = False
    clean: CleanPass | None = None

    @property
    def layers(self) -> range:
        return range(self.model.n_layers)

    @property
    def positions(self) -> slice:
        return slice(-self.last if self.only_last else None, None)

    def shared_past(self, prefix: PrefixCache) -> Past:
        """The past of the leading tokens at which no pass differs from another. Any hook might change them all."""
        count = (
            0 if self.hooks else min(common_length(self.clean_ids, self.corrupt_ids), len(self.clean_ids) - self.last)
        )
        if self.noise is not None and self.noise.any():
            count = min(count, int(self.noise.any(dim=1).nonzero()[0]))
        return prefix.past(self.clean_ids[:count])

    def clean_pass(self, sites: Sequence[str], past: Past) -> CleanPass:
        activations: dict[str, Tensor] = {}
        record, known = hooks.record(activations, self.layers, sites), self.clean
        if known and known.skipped <= past.length and all(name in known.activations for name, _ in record):
            return known
        return CleanPass(self.measure(self.states(self.clean_ids, record, past))[0], activations, past.length)

    def corruption(self, past: Past, stop: int | None = None) -> list[Hook]:
        """The corrupting hooks, for a pass that starts after `past` and ends before `stop`."""
        noise = [] if self.noise is None else hooks.noise(self.noise[past.length : stop])
        return noise + [(name, partial(_row_by_row, function=function)) for name, function in self.hooks]

    def states(
        self, ids: Int[Tensor, " pos"], extra: Sequence[Hook], past: Past, first_layer: int = 0
    ) -> Float[Tensor, "row last d_model"]:
        # A user's hook in the last layer must see every position.
        return self.model.states(ids, extra, past, None if self.hooks else self.last, first_layer)[:, -self.last :]


def _row_by_row(activation: Tensor, hook: object, function: Callable[..., Tensor | None]) -> Tensor:
    """Show a user's hook the batch of one that it was written for, however many branches there are."""
    rows = [row.clone() for row in activation.split(1)]
    results = [function(row, hook=hook) for row in rows]
    return torch.cat([row if result is None else result for row, result in zip(rows, results, strict=True)])


@dataclass(frozen=True)
class Patch:
    """The metric in every pass. All tensors are float32, on the CPU.

    Attributes:
        clean: The metric of the clean pass, in the metric's own shape.
        corrupt: That of the corrupted pass.
        restored: That of each restored pass. The gradient method has none.
        effects: Restored minus corrupted. The gradient method estimates it, for the metric's mean.
        position_effects: The gradient method's effects, split by the position restored.
        head_effects: The gradient method's effects of attention, split by head.
        sites: The names along the first axis of the effects.
    """

    clean: Float[Tensor, "..."]
    corrupt: Float[Tensor, "..."]
    restored: Float[Tensor, "site layer ..."] | None
    effects: Float[Tensor, "site layer ..."]
    position_effects: Float[Tensor, "site layer pos"] | None = None
    head_effects: Float[Tensor, "layer head"] | None = None
    sites: Sequence[str] = MODULES

    @classmethod
    def from_passes(cls, clean: Tensor, corrupt: Tensor, restored: Float[Tensor, "site layer ..."]) -> "Patch":
        clean, corrupt, restored = (value.float().cpu() for value in (clean, corrupt, restored))
        return cls(clean, corrupt, restored, restored - corrupt)
