"""Seeded choices that depend on the examples' ids, and never on their order in the file."""

import hashlib
import json
from collections.abc import Iterable

from mechuq.data.example import Example
from mechuq.errors import MechuqError


def seed_for(seed: int, *names: str) -> int:
    """A 63-bit hash of a seed and some names, the same in every process and on every machine."""
    digest = hashlib.sha256(json.dumps([int(seed), *names]).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def sample_order(examples: Iterable[Example], seed: int) -> list[Example]:
    """A seeded shuffle. Its first N are a sample that spreads over the file, and only grows when N grows."""
    return sorted(examples, key=lambda example: seed_for(seed, example.id))


def choose_shots(examples: Iterable[Example], count: int, seed: int, first: bool = False) -> list[Example]:
    """Worked examples for a prompt, each from a different group: a seeded choice, or the `first` in the file."""
    if count < 0:
        raise MechuqError(f"The number of shots must be 0 or more, not {count}.")
    candidates = [example for example in examples if example.answerable and example.references and not example.error]
    if not first:
        candidates.sort(key=lambda example: seed_for(seed, "shot", example.id))
    by_group: dict[str, Example] = {}
    for example in candidates:
        by_group.setdefault(example.group, example)
    if len(by_group) < count:
        raise MechuqError(
            f"{count} shots need as many questions with a reference answer, each from a different group, "
            f"but the data has {len(by_group)}: ask for fewer shots."
        )
    return list(by_group.values())[:count]
