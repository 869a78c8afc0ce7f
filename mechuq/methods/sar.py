"""SAR (Duan et al., 2024): sampled answers' likelihoods, shifted toward relevant tokens and similar samples."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

from mechuq.engine.sampling import Sample

Similarity = Callable[[Sequence[tuple[str, str]]], np.ndarray]
TEMPERATURE = 1e-3


def sar(question: str, samples: Sequence[Sample], decode: Callable[[list[int]], str], similarity: Similarity) -> float:
    """A token's relevance is how much the answer's meaning changes without it."""
    texts = [f"{question} {sample.text}" for sample in samples]
    without_one = [
        # From the ids, which unlike the text include any reasoning.
        (f"{question} {decode(ids).strip()}", f"{question} {decode(ids[:index] + ids[index + 1 :]).strip()}")
        for ids in (sample.ids.tolist() for sample in samples)
        for index in range(len(ids))
    ]
    scores = similarity(without_one + list(combinations(texts, 2)))
    *by_sample, between = np.split(scores, np.cumsum([len(sample.ids) for sample in samples]))
    energies = [token_sar(sample.log_probs.numpy(), 1 - kept) for sample, kept in zip(samples, by_sample, strict=True)]
    upper = np.zeros((len(samples), len(samples)))
    upper[np.triu_indices(len(samples), 1)] = between
    return sentence_sar(-np.array(energies), upper + upper.T)


def token_sar(log_probs: Float[np.ndarray, " token"], relevance: Float[np.ndarray, " token"]) -> float:
    """The relevance-weighted surprisal. Tokens weigh the same where none is relevant."""
    return float(-np.average(log_probs, weights=relevance if relevance.sum() > 0 else None))


def sentence_sar(log_probs: Float[np.ndarray, " sample"], similarity: Float[np.ndarray, "sample sample"]) -> float:
    """Each sample's probability gains those of the others, by their similarity to it."""
    weights = np.where(np.eye(len(log_probs), dtype=bool), 1, similarity / TEMPERATURE)
    return float(-logsumexp(log_probs[None], b=weights, axis=1).mean())
