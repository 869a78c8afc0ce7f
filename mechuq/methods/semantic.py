"""Semantic entropy (Farquhar et al., 2024): cluster sampled answers by meaning, and take the clusters' entropy."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import softmax
from scipy.stats import entropy
from torch import Tensor

Relations = Callable[[Sequence[tuple[str, str]]], list[str]]


def cluster(question: str, answers: Sequence[str], relations: Relations) -> list[int]:
    """Each answer joins the first cluster whose first member it entails, and is entailed by.

    Equal texts are asked about once, and the way back only where the way there holds.
    """

    def entailed(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        found = relations([(f"{question} {first}", f"{question} {second}") for first, second in pairs]) if pairs else []
        return [pair for pair, relation in zip(pairs, found, strict=True) if relation == "entailment"]

    numbers: dict[str, int] = {}
    while waiting := [answer for answer in dict.fromkeys(answers) if answer not in numbers]:
        first, *others = waiting
        there = entailed([(first, other) for other in others])
        members = [other for other, _ in entailed([(other, first) for _, other in there])]
        numbers |= dict.fromkeys([first, *members], len(set(numbers.values())))
    return [numbers[answer] for answer in answers]


def weighted_entropy(clusters: Sequence[int], log_probs: Sequence[Float[Tensor, " token"]]) -> float:
    """Each sample weighs its length-normalised probability."""
    return float(entropy(np.bincount(clusters, softmax([sample.mean().item() for sample in log_probs]))))


def discrete_entropy(clusters: Sequence[int]) -> float:
    return float(entropy(np.bincount(clusters)))
