"""Taking shots from the data, at the cost of no more than a small share of it.

A shot could give away the answers of its group, so the group leaves the run with it. Where groups are large, shots
come from the small ones. Where there are no small ones, only a shot's own question leaves.
"""

from collections import Counter
from collections.abc import Sequence

from mechuq.data import Example, choose_shots
from mechuq.model.tasks import shots_for

MOST_SHARE = 0.05
GROUP, QUESTION = "group", "question"


def affordable_shots(examples: Sequence[Example], count: int | None, seed: int, first: bool) -> list[Example]:
    """`count` shots, or as many as suit the data."""
    readable = [example for example in examples if not example.error]
    wanted = shots_for(readable) if count is None else count
    shots = choose_shots(readable, wanted, seed, first)
    if _is_affordable(readable, shots, GROUP):
        return shots
    sizes, largest = Counter(example.group for example in readable), _allowance(readable, shots) / wanted
    small = [one for one in readable if sizes[one.group] <= largest and one.answerable and one.references]
    if len({example.group for example in small}) >= wanted:
        return choose_shots(small, wanted, seed, first)
    return shots if count is not None or _is_affordable(readable, shots, QUESTION) else []


def what_leaves(examples: Sequence[Example], shots: Sequence[Example]) -> str:
    return GROUP if _is_affordable(examples, shots, GROUP) else QUESTION


def taken_by(examples: Sequence[Example], shots: Sequence[Example], leaves: str) -> set[str]:
    """The ids of the examples that leave the run with the shots."""

    def key(example: Example) -> object:
        return example.group if leaves == GROUP else (example.group, example.question, *(example.choices or []))

    keys = {key(shot) for shot in shots}
    return {example.id for example in examples if key(example) in keys}


def _is_affordable(examples: Sequence[Example], shots: Sequence[Example], leaves: str) -> bool:
    return len(taken_by(examples, shots, leaves)) <= _allowance(examples, shots)


def _allowance(examples: Sequence[Example], shots: Sequence[Example]) -> float:
    """Even in a small file, each shot may take one more example with it."""
    return max(MOST_SHARE * len(examples), 2 * len(shots))
