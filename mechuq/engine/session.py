"""What cases share: a model with its prompts and caches (`Session`), and results with their cost (`TimedCache`)."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mechuq.data import Example
from mechuq.engine.model import Model
from mechuq.engine.projection import use_projections
from mechuq.engine.reading import PrefixCache
from mechuq.labels import CrossEncoder
from mechuq.model.decoding import Decoding
from mechuq.model.device import wait_for
from mechuq.model.prompts import Prompter

T = TypeVar("T")


@dataclass
class Session:
    """A model and the way that it is asked: for a run, for a detector, or for one question.

    Attributes:
        pool: Every example that a run could take, in the order of the seeded sample.
        answers: Those stored earlier, by id.
        sites: The activations that the passes over a prompt and its answer keep, for methods that trace.
        batch_size: The most examples in a batch, if memory allows more.
        scoring: Whether a detector is at work. Methods then skip what serves only training and figures.
        lone: Whether it has one example only, so that no prefix is worth a pass of its own.
    """

    model: Model
    prompter: Prompter
    decoding: Decoding
    seed: int
    pool: Sequence[Example] = ()
    answers: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    sites: Sequence[str] = ()
    batch_size: int | None = None
    scoring: bool = False
    lone: bool = False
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


class TimedCache:
    """Remembers results by key, how long each took by itself, and which others it asked for."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds: dict[Hashable, float] = {}
        self.needs: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._clock = clock
        self._values: dict[Hashable, Any] = {}
        self._open: list[Hashable] = []
        self._inner: list[float] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def share(self, key: Hashable, work: Callable[[], T], charge: bool = True) -> T:
        """The result of `work`, which runs only the first time. Without `charge`, its time counts for nobody."""
        if key not in self._values:
            self._values[key] = self._timed(key, work)
        return self.use(key) if charge else self._values[key]

    def use(self, key: Hashable) -> Any:
        """A result that is there, whose time now counts for the work that asks."""
        if self._open:
            self.needs[self._open[-1]].add(key)
        return self._values[key]

    def uncharged(self, work: Callable[[], T]) -> T:
        """Do work whose time counts for nobody, or is entered otherwise."""
        return self._timed(None, work)

    def _timed(self, key: Hashable, work: Callable[[], T]) -> T:
        self._open.append(key)
        self._inner.append(0.0)
        start = self._clock()
        try:
            return work()
        finally:
            elapsed = self._clock() - start
            self._open.pop()
            self.seconds[key] = elapsed - self._inner.pop()
            if self._inner:
                self._inner[-1] += elapsed

    def enter(self, key: Hashable, value: Any, seconds: float = 0.0, needs: Iterable[Hashable] = ()) -> None:
        """Take in work that was done elsewhere: in a batch, or by an earlier process."""
        self._values[key], self.seconds[key], self.needs[key] = value, seconds, set(needs)

    def cost(self, key: Hashable) -> float:
        """The seconds of a piece of work and of all that it needs, each counted once."""
        needed, waiting = set(), [key]
        while waiting:
            if (current := waiting.pop()) not in needed:
                needed.add(current)
                waiting += self.needs[current]
        return sum(self.seconds.get(part, 0.0) for part in needed)
