"""What goes into the engine, and what comes out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.cache import NO_PAST, Past
from mechuq.engine.tiles import Spans
from mechuq.hooks import Edit, Hook, hook_name
from mechuq.model.device import stack_on_cpu

Packed = Float[Tensor, "token ..."]  # the tokens of all rows, end to end
Place = tuple[str, int]  # a site and a layer
BySite = Mapping[str, Float[Tensor, "layer pos ..."]]
Pattern = Float[Tensor, "head query key"]  # its queries are the last of its keys
# From a layer's attention pattern, a few queries at a time, to what is kept of it.
Summary = Callable[[Iterable[Pattern]], Sequence[Tensor]]


class Entry(NamedTuple):
    """A layer above the first at which a row joins a pass, and the `resid_post` of the layer below."""

    layer: int
    resid: Float[Tensor, "pos d_model"]


@dataclass(frozen=True, eq=False)
class Row:
    """Tokens for the model to read.

    Attributes:
        ids: Those that follow `past`.
        past: The keys and values of the tokens before. An earlier row of the same call may be the one to fill them.
        after: Where to keep the keys and values: `past`, extended by slots for `ids`.
        edits: Applied in order.
        hooks: Plain hooks, which come before the edits and see this row as a batch of one.
        last: How many last positions to give the states of, at least one.
        entry: A promise of what the lower layers would give, so that they may be skipped.
        summary: What to keep of the attention patterns of the `last` positions, which are too large to keep whole.
        prompt_length: How many tokens of the sequence, with its past, are the prompt. Negative positions of edits
            count back from there. Without it, the row's own count from its end, and the model's are refused.
        step: Makes this a step of generation, alone in its pass, in which each of `ids` ends a sequence of its own.
    """

    ids: Int[Tensor, " pos"]
    past: Past = NO_PAST
    after: Past | None = None
    edits: Sequence[Edit] = ()
    hooks: Sequence[Hook] = ()
    last: int = 1
    entry: Entry | None = None
    summary: Summary | None = None
    prompt_length: int | None = None
    step: Spans | None = None

    @property
    def count(self) -> int:
        return self.ids.shape[0]

    @property
    def length(self) -> int:
        """That of its sequence, with its past."""
        return self.past.length + self.count

    @property
    def positions(self) -> Int[np.ndarray, " pos"]:
        return self.step.length - 1 if self.step else np.arange(self.past.length, self.length)

    @property
    def placed_edits(self) -> list[Edit]:
        return [edit.placed(self.prompt_length or self.length) for edit in self.edits]

    @property
    def first_layer(self) -> int:
        return self.entry.layer if self.entry else 0


@dataclass(frozen=True)
class Record:
    """What a pass keeps beside its final states.

    Attributes:
        layers: Those whose `resid_post` to keep, at each row's last positions.
        sites: Activations to keep whole, of every layer.
        until: Where the pass ends early. `final` is then the activation there.
        rewire: Functions that replace all of a pass's tokens at some places, after the edits. The rows then make one
            pass, so the caller sees that they fit, and on the slow path that they have one shape.
    """

    layers: Sequence[int] = ()
    sites: Sequence[str] = ()
    until: Place | None = None
    rewire: Mapping[Place, Callable[[Packed], Packed]] = field(default_factory=dict)

    @property
    def places(self) -> list[Place]:
        """Those that the pass must stop at, or rewire."""
        return [*self.rewire, *([self.until] if self.until else [])]


NOTHING = Record()


@dataclass(frozen=True)
class Output:
    """One row's result. `states` and `by_site` hold what the `Record` asked for, and `summaries` go by layer."""

    final: Float[Tensor, "last d_model"]
    states: Float[Tensor, "last layer d_model"]
    by_site: BySite = field(default_factory=dict)
    summaries: Sequence[Sequence[Tensor]] = ()

    @classmethod
    def joined(cls, outputs: Sequence["Output"]) -> "Output":
        """End to end, without summaries."""
        by_site = {site: torch.cat([one.by_site[site] for one in outputs], dim=1) for site in outputs[0].by_site}
        return cls(torch.cat([one.final for one in outputs]), torch.cat([one.states for one in outputs]), by_site)

    def stacked_summaries(self) -> list[Float[Tensor, "layer ..."]]:
        """Each part of the summary with all its layers, on the CPU."""
        return [stack_on_cpu(layers) for layers in zip(*self.summaries, strict=True)]


def by_hook_name(by_site: BySite) -> dict[str, Float[Tensor, "1 pos ..."]]:
    """Activations as a TransformerLens cache holds them."""
    return {hook_name(site, layer): one[None] for site, layers in by_site.items() for layer, one in enumerate(layers)}
