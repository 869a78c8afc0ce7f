"""Writing the answers of several examples at once. A step costs little more for eight answers than for one."""

from collections.abc import Iterable, Iterator

from mechuq.data import Example
from mechuq.methods.case import Case, Session
from mechuq.model import generation

# Every prompt of a batch keeps its keys and values until its methods have run, and for tracing its activations too.
_TOKENS_AT_ONCE, _TRACED_TOKENS_AT_ONCE = 8192, 4096


def answered_cases(session: Session, examples: Iterable[Example]) -> Iterator[Case]:
    """A case for each example, in order. Each is let go of as it is handed out, so that its tensors can be freed."""
    size = session.batch_size if session.model.takes_fused_path() else 1
    tokens = _TRACED_TOKENS_AT_ONCE if session.sites else _TOKENS_AT_ONCE
    batch: list[Case] = []
    for example in examples:
        case = Case(session, example)
        if batch and (len(batch) == size or sum(map(_tokens, [*batch, case])) > tokens):
            yield from _answer(batch)
        batch.append(case)
    yield from _answer(batch)


def _is_waiting(case: Case) -> bool:
    return not case.stored and case.example.response is None


def _tokens(case: Case) -> int:
    return len(case.prompt.ids) if _is_waiting(case) else 0


def _answer(batch: list[Case]) -> Iterator[Case]:
    try:
        _write_together([case for case in batch if _is_waiting(case)])
    except Exception:
        # Each now answers alone and from the start, and meets its own failure if it has one.
        batch[:] = [Case(case.session, case.example) for case in batch]
    while batch:
        yield batch.pop(0)


def _write_together(cases: list[Case]) -> None:
    """The batch's time is shared out by the steps that each answer took."""
    if len(cases) < 2:
        return
    session, starts = cases[0].session, [case.prefill for case in cases]
    began = session.clock()
    answers = generation.greedy_batch(session.model, starts, session.decoding)
    per_step = (session.clock() - began) / sum(len(answer.ids) + 1 for answer in answers)
    for case, answer in zip(cases, answers, strict=True):
        case.ledger.enter("answer", answer, per_step * (len(answer.ids) + 1), {"prefill"})
