"""Work done once and shared, with the time that each user of it would have spent alone."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class Ledger:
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
