"""A run's prompts before the model reads any: which of them fit, and the order in which to take them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mechuq.data import Example
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.runs.plan import Plan


class Measured(NamedTuple):
    """By id: the tokens of each prompt with its given answer, or why the model cannot read it."""

    lengths: dict[str, int]
    refusals: dict[str, str]


def measure_prompts(session: Session, plan: Plan) -> Measured:
    """Of the examples that are left to do. If most of the run's cannot be read, the fault is not theirs."""
    found, total = Measured({}, {}), len(plan.shard.of(plan.sample))
    for example in (job.example for job in plan.missing()):
        try:
            found.lengths[example.id] = _length(session, example)
        except MechuqError as error:
            found.refusals[example.id] = str(error)
            if 2 * len(found.refusals) > total:
                others = f" More than half of the {total} examples are refused too." if total > 1 else ""
                raise MechuqError(f"{next(iter(found.refusals.values()))}{others}") from error
    if found.lengths and not plan.folder.exists:
        for edit in plan.config.edits:
            edit.require_within(max(found.lengths.values()) + plan.config.decoding.max_new_tokens)
    return found


def _length(session: Session, example: Example) -> int:
    prompter = session.prompter
    if example.response is None:
        prompter.require_answerable(example, session.decoding)
    answer = 1 if example.response is None else len(prompter.answer(example, session.decoding).ids)
    length = len(prompter.prompt(example).ids) + answer
    advice = ": use fewer shots, or shorten long contexts with max_prompt_tokens" if example.context else ""
    session.model.require_fit(length, f"The prompt of example {example.id!r}, with its shots and answer,", advice)
    return length


def by_passage(examples: Sequence[Example]) -> list[Example]:
    """In their order, but with the questions on one passage together, so that a batch reads it once."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for index, example in enumerate(examples):
        groups[example.context or index].append(example)
    return [example for group in groups.values() for example in group]
