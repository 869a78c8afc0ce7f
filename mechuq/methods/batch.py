"""The scheduler: work that one case asks for is done for the cases that follow it too, in shared passes."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Generic, TypeVar

from mechuq.engine.memory import in_groups, is_out_of_memory
from mechuq.methods.session import Session

if TYPE_CHECKING:
    from mechuq.methods.case import Case

T = TypeVar("T")


@dataclass(frozen=True)
class Need(Generic[T]):
    """Work that is done for many cases at once. `case.get(need)` gives one case's result.

    Attributes:
        key: Needs with one key are the same work.
        work: From cases to a result for each.
        after: The properties of a case that it reads, which are computed first, and count toward its time.
        applies: Whether a case would ask for it too.
        size: A case's size, by which they are grouped.
        most: The largest size of a group.
        effort: A case's share of the time, given its result. The default is its size.
    """

    key: Hashable
    work: Callable[[Sequence["Case"]], Sequence[T]]
    after: Sequence[str] = ()
    applies: Callable[["Case"], bool] = lambda case: True
    size: Callable[["Case"], float] = lambda case: 1
    most: float = float("inf")
    effort: Callable[[T], float] | None = None


class Batch:
    """Cases that wait their turn. Each is let go of as it is handed out, so that its tensors can be freed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.waiting: deque[Case] = deque()
        self._most: int | None = None

    def __iter__(self) -> Iterator["Case"]:
        while self.waiting:
            yield self.waiting.popleft()

    def compute(self, asker: "Case", need: Need[T]) -> None:
        """Enter the result in the ledger of `asker`, and in those of as many waiting cases as fit."""
        for name in need.after:
            getattr(asker, name)
        while True:
            group = next(in_groups(self._ready(asker, need), need.size, need.most))
            try:
                return self._work_on(group, need)
            except Exception as error:
                if len(group) == 1:
                    raise
                self._shrink(len(group), error)

    def _ready(self, asker: "Case", need: Need[T]) -> Iterator["Case"]:
        yield asker
        if self.session.model.has_user_hooks:  # which were written for one sequence, and may be gone by the next
            return
        for case in islice(self.waiting, None if self._most is None else self._most - 1):
            is_wanted = need.key not in case.ledger and asker.method in (None, *case.methods)
            if case is not asker and is_wanted and _can(case, need):  # a waiting case asks too, in `_can`
                yield case

    def _work_on(self, group: Sequence["Case"], need: Need[T]) -> None:
        began = time.perf_counter()
        results = need.work(group)
        seconds = self.session.clock() - began
        efforts = [need.effort(result) for result in results] if need.effort else [need.size(case) for case in group]
        for case, result, effort in zip(group, results, efforts, strict=True):
            share = effort / sum(efforts) if any(efforts) else 1 / len(group)
            case.ledger.enter(need.key, result, seconds * share, need.after)

    def _shrink(self, size: int, error: Exception) -> None:
        if is_out_of_memory(error):
            self._most = self.session.batch_size = size // 2
            return
        self._most = 1
        warnings.warn(
            f"A batch of {size} examples failed ({type(error).__name__}: {error}), so each is now done alone.",
            stacklevel=2,
        )


def _can(case: "Case", need: Need[T]) -> bool:
    """A case that fails before this work does so again in its own turn, where that is recorded."""
    try:
        return need.applies(case) and all(getattr(case, name) is not None for name in need.after)
    except Exception:
        return False
