"""Testing an explanation: ablate the parts that it names together, with as many random parts as a control."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean

from mechuq.explaining.ablation import Ablation, Ablator

NAMED = {"words": 3, "heads": 5, "MLPs": 2}
RANDOM_SETS = 10
_SIGNS = {"raise": -1, "lower": 1}
_LEAST_NAMED = 2  # the strongest single part beats any other by construction


@dataclass(frozen=True)
class Part:
    """A stretch of the prompt, a head or an MLP: its ablation, and the effect of that on the explained token."""

    name: str
    effect: float
    ablation: Ablation
    layer: int | None = None
    head: int | None = None


@dataclass(frozen=True)
class JointAblation:
    """What ablating some parts together does to the explained token's score.

    Attributes:
        kind: "words", "heads" or "MLPs".
        role: Whether the parts "raise" or "lower" the score.
        parts: Their names.
        change: The score with them ablated, minus the clean one.
        random: The same for each set of as many random parts.
    """

    kind: str
    role: str
    parts: list[str]
    change: float
    random: list[float]

    @property
    def holds(self) -> bool:
        """Whether the score moved the way that was claimed, and further than for every random set."""
        sign = _SIGNS[self.role]
        return sign * self.change > max([0.0, *(sign * change for change in self.random)])

    @property
    def random_mean(self) -> float:
        return fmean(self.random)

    @property
    def claim(self) -> str:
        return f"{self.kind[0].upper()}{self.kind[1:]} that {self.role} it"

    def __str__(self) -> str:
        outcome = f"Ablating them moves it by {self.change:+.2f} nats, and random ones by {self.random_mean:+.2f}"
        doubt = "" if self.holds else ", which does not set them apart"
        return f"{self.claim}: {', '.join(self.parts)}. {outcome}{doubt}."


def strongest(parts: Sequence[Part], count: int, role: str) -> list[Part]:
    """A part that raises the token has a negative effect: ablating it lowers the token."""
    sign = _SIGNS[role]
    return sorted((part for part in parts if sign * part.effect > 0), key=lambda part: -sign * part.effect)[:count]


def random_sets(
    parts: Sequence[Part], named: Collection[Sequence[Part]], size: int, draw: random.Random
) -> list[list[Part]]:
    """Sets that differ from each other and from the named ones. They hold no named part, if enough others are left."""
    places = {id(part): place for place, part in enumerate(parts)}
    taken = [{places[id(part)] for part in some} for some in named]
    others = [place for place in places.values() if not any(place in some for some in taken)]
    pool = others if comb(len(others), size) >= RANDOM_SETS else range(len(parts))
    sets: list[set[int]] = []
    while len(sets) < RANDOM_SETS:
        if (drawn := set(draw.sample(pool, size))) not in sets + taken:
            sets.append(drawn)
    return [[parts[place] for place in sorted(drawn)] for drawn in sets]


def joint_ablations(
    ablator: Ablator, parts: Mapping[str, Sequence[Part]], token: int, seed: int
) -> list[JointAblation]:
    found, draw = [], random.Random(seed)
    for kind, every in parts.items():
        if (count := min(NAMED[kind], len(every) // 3)) < _LEAST_NAMED:
            continue
        controls: dict[int, list[float]] = {}

        def changes(sets: Sequence[Sequence[Part]]) -> list[float]:
            return ablator.effects([part.ablation for part in one] for one in sets)[:, token].tolist()

        named = {role: strongest(every, count, role) for role in _SIGNS}
        for role, some in named.items():
            if len(some) < _LEAST_NAMED:
                continue
            if len(some) not in controls:
                controls[len(some)] = changes(random_sets(every, named.values(), len(some), draw))
            found.append(
                JointAblation(kind, role, [part.name for part in some], changes([some])[0], controls[len(some)])
            )
    return found
