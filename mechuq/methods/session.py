"""What the examples that one process works on have in common."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mechuq.data import Example
from mechuq.engine import PrefixCache
from mechuq.engine.projection import use_projections
from mechuq.labels import CrossEncoder
from mechuq.methods.registry import Request
from mechuq.model import Decoding, Model, Prompter
from mechuq.model.devices import wait_for
from mechuq.storing import Row

T = TypeVar("T")


@dataclass
class Session:
    """A model and the way that it is asked: for a run, or for a detector.

    Attributes:
        pool: Every example that a run could take, in the order of the seeded sample.
        answers: Those stored earlier, by id.
        sites: The activations that the passes over a prompt and its answer keep, for methods that trace.
        batch_size: The most examples in a batch, if memory allows more. Running out of it lowers this.
        scoring: Whether a detector is at work. Methods then skip what serves only training and figures.
    """

    model: Model
    prompter: Prompter
    decoding: Decoding
    seed: int
    pool: Sequence[Example] = ()
    answers: Mapping[str, Row] = field(default_factory=dict)
    sites: Sequence[str] = ()
    batch_size: int | None = None
    scoring: bool = False
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def prefix(self, purpose: str = "answer") -> PrefixCache:
        """Each kind of prompt has a prefix of its own."""
        return self.once(("prefix", purpose), lambda: PrefixCache(self.model))

    def helper(self, name: str) -> CrossEncoder:
        """With the engine's matrix products, so that a method is not timed on slower ones than its rivals."""

        def load() -> CrossEncoder:
            encoder = CrossEncoder(name, str(self.model.device))
            use_projections(encoder.model)
            return encoder

        return self.once(("helper", name), load)

    def clock(self) -> float:
        """The time once the device has done all that it was given."""
        wait_for(self.model.device)
        return time.perf_counter()


def sites_for(model: Model, requests: Sequence[Request]) -> list[str]:
    wanted = dict.fromkeys(site for request in requests for site in request.method.sites)
    return [site for site in wanted if model.has_site(site)]
