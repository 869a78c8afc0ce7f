"""A run's scheduler: which examples go into one batch, and which of them share the passes that one asks for.

A batch has as many as memory holds, and on a CPU no more than take about a minute.
"""

import math
import warnings
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from mechuq.data import Example
from mechuq.engine import memory
from mechuq.engine.cache import common_length
from mechuq.engine.case import Case, Need
from mechuq.engine.memory import in_groups
from mechuq.engine.model import Model
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.methods.config import MethodConfig
from mechuq.model.device import is_out_of_memory

# An interruption loses the batch that is being answered.
_CPU_OPERATIONS, _LEAST_ROWS = 4e12, 8
# Memory may have been short only for a while, so each batch may be this much larger than the last.
_RECOVERY = 1.25
_WHOLE_BATCH = "bytes of a batch"


def _limits(session: Session) -> dict[Hashable, float]:
    """What running out of memory has taught: the largest group of each need, and the largest batch."""
    return session.once("limits", dict)


class Batch:
    """Cases that wait their turn. Each is let go of as it is handed out, so that its tensors can be freed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.waiting: deque[Case] = deque()
        self.rows = self.bytes = 0
        self._most: int | None = None

    def __iter__(self) -> Iterator[Case]:
        while self.waiting:
            yield self.waiting.popleft()

    def compute(self, asker: Case, need: Need[Any]) -> None:
        """Enter the result in the ledger of `asker`, and in those of as many waiting cases as fit."""
        while True:
            most = min(need.most, _limits(self.session).get(need.key, math.inf))
            group = next(in_groups(self._ready(asker, need), need.size, most))
            try:
                return need.compute(group)
            except Exception as error:
                if len(group) == 1:
                    raise
                self._shrink(group, need, error)

    def _ready(self, asker: Case, need: Need[Any]) -> Iterator[Case]:
        yield asker
        if self.session.model.has_user_hooks:  # which were written for one sequence, and may be gone by the next
            return
        for case in islice(self.waiting, None if self._most is None else self._most - 1):
            is_wanted = need.key not in case.ledger and asker.method in (None, *case.methods)
            if case is not asker and is_wanted and _can(case, need):  # a waiting case asks too, in `_can`
                yield case

    def _shrink(self, group: Sequence[Case], need: Need[Any], error: Exception) -> None:
        if not is_out_of_memory(error):
            self._most = 1
            warnings.warn(
                f"A batch of {len(group)} examples failed ({type(error).__name__}: {error}), "
                "so each is now done alone.",
                stacklevel=2,
            )
        elif 2 * len(group) > (self._most or self.rows):
            self._most = len(group) // 2
            _limits(self.session)[_WHOLE_BATCH] = self.bytes * self._most / self.rows
        else:  # a small part of the batch, so this work is to blame, and other work need not slow down
            _limits(self.session)[need.key] = sum(map(need.size, group)) / 2


def _can(case: Case, need: Need[Any]) -> bool:
    """A case that fails before this work does so again in its own turn, where that is recorded."""
    try:
        return need.applies(case) and all(getattr(case, name) is not None for name in need.after)
    except Exception:
        return False


def batched_cases(session: Session, work: Iterable[tuple[Example, Collection[str]]]) -> Iterator[Case]:
    """A case for each example, with the names of the methods that will be applied to it, in order."""
    return batched(session, (Case(session, example, methods) for example, methods in work))


def batched(session: Session, cases: Iterable[Case]) -> Iterator[Case]:
    batch, load = Batch(session), _Load(session)
    for case in cases:
        if not load.take(case):
            yield from batch
            _limits(session).update({key: most * _RECOVERY for key, most in _limits(session).items()})
            batch, load = Batch(session), _Load(session)
            load.take(case)
        case.batch, batch.rows, batch.bytes = batch, load.rows, load.bytes
        batch.waiting.append(case)
    yield from batch


def cases_of(session: Session, examples: Iterable[Example]) -> Iterator[Case]:
    return batched_cases(session, ((example, ()) for example in examples))


class _Load:
    """What the cases of a batch hold until their methods have run, and what answering them computes."""

    def __init__(self, session: Session) -> None:
        self.session, model = session, session.model
        self.most_rows = 1 if model.has_user_hooks else session.batch_size or memory.most_rows(model)
        self.most_bytes = min(memory.budget(model), _limits(session).get(_WHOLE_BATCH, math.inf))
        self.most_tokens = _CPU_OPERATIONS / (2 * model.n_weights) if model.device.type == "cpu" else math.inf
        self.rows = self.bytes = self.tokens = 0
        self._last_ids = torch.zeros(0, dtype=torch.long)

    def take(self, case: Case) -> bool:
        """Whether the batch has room for this case too."""
        size, tokens = self._cost(case)
        self.rows, self.bytes, self.tokens = self.rows + 1, self.bytes + size, self.tokens + tokens
        is_quick = self.rows <= _LEAST_ROWS or self.tokens <= self.most_tokens
        return self.rows == 1 or (self.rows <= self.most_rows and self.bytes <= self.most_bytes and is_quick)

    def _cost(self, case: Case) -> tuple[int, int]:
        try:
            prompt = case.prompt
        except MechuqError:  # which its own turn records
            return 0, 0
        model = self.session.model
        sites = sum(memory.site_bytes(model, site) for site in self.session.sites)
        own = len(prompt.ids) - common_length(self._last_ids, prompt.ids)
        self._last_ids = prompt.ids
        answer = case.most_new_tokens or len(case.answer.ids)
        recorded = sites * (len(prompt.ids) - prompt.query_start) + (memory.site_bytes(model) + sites) * answer
        size = (own + answer) * memory.cache_bytes(model) + recorded
        likely = answer // 4 if case.most_new_tokens else answer  # most answers end long before their limit
        return size + memory.row_bytes(model), own + likely


def sites_for(model: Model, configs: Sequence[MethodConfig]) -> list[str]:
    """The activations that the shared passes must keep for these methods."""
    wanted = dict.fromkeys(site for config in configs for site in config.sites)
    return [site for site in wanted if model.has_site(site)]
