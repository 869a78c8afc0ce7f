"""Which examples go into one batch: as many as memory holds, and on a CPU no more than take about a minute."""

from collections.abc import Collection, Iterable, Iterator

import torch

from mechuq.data import Example
from mechuq.engine import memory
from mechuq.engine.cache import common_length
from mechuq.errors import MechuqError
from mechuq.methods.batch import Batch
from mechuq.methods.case import Case
from mechuq.methods.session import Session

# An interruption loses the batch that is being answered.
_CPU_OPERATIONS, _LEAST_ROWS = 4e12, 8


def batched_cases(session: Session, work: Iterable[tuple[Example, Collection[str]]]) -> Iterator[Case]:
    """A case for each example, with the names of the methods that will be applied to it, in order."""
    return batched(session, (Case(session, example, methods) for example, methods in work))


def batched(session: Session, cases: Iterable[Case]) -> Iterator[Case]:
    batch, load = Batch(session), _Load(session)
    for case in cases:
        if not load.take(case):
            yield from batch
            batch, load = Batch(session), _Load(session)
            load.take(case)
        case.batch = batch
        batch.waiting.append(case)
    yield from batch


def cases_of(session: Session, examples: Iterable[Example]) -> Iterator[Case]:
    return batched_cases(session, ((example, ()) for example in examples))


class _Load:
    """What the cases of a batch hold until their methods have run, and what answering them computes."""

    def __init__(self, session: Session) -> None:
        self.session, model = session, session.model
        self.most_rows = 1 if model.has_user_hooks else session.batch_size or memory.most_rows(model)
        self.most_bytes = memory.budget(model)
        self.most_tokens = _CPU_OPERATIONS / (2 * model.n_weights) if model.device.type == "cpu" else float("inf")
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
        return size + memory.logits_bytes(model), own + likely
