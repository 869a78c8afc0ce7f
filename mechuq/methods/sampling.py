"""Methods that sample other answers: their entropy, semantic entropy, SAR, CoCoA and EigenScore.

Those with the same `samples` and `temperature` share one draw.

Samples that come with the data are read for their log-probabilities and states, and `temperature` then has no effect.
An empty one has the probability that the model stops at once.

`sar` takes the first five of ten, and a token's relevance comes from deleting that one position. `cocoa` asks its
`similarity_model` both ways. `eigenscore` takes natural logarithms, and does not divide by the width.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.engine.generation import Sample
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.labels import NLI_MODEL, SIMILARITY_MODEL
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in
from mechuq.model.tasks import spelled_out

Relations = Callable[[Sequence[tuple[str, str]]], list[str]]
Similarity = Callable[[Sequence[tuple[str, str]]], np.ndarray]

SAMPLES = Case.SAMPLES
_SAR_TEMPERATURE = 1e-3
_RIDGE = 1e-3


def check_sampling(
    session: Session, nli_model: str = "", similarity_model: str = "", samples: int = 1, temperature: float = 1.0
) -> None:
    """Refuse bad settings, or a helper model of the wrong kind, before the first example."""
    if samples < 1:
        raise MechuqError(f"A method needs at least 1 sample, not {samples}.")
    if not 0 < temperature < math.inf:
        raise MechuqError(f"The temperature of samples must be above 0, not {temperature}.")
    if nli_model:
        session.helper(nli_model).relations([("a", "a")])
    if similarity_model:
        session.helper(similarity_model).similarity([("a", "a")])


def sample_texts(case: Case, samples: int, temperature: float) -> list[str]:
    """The sampled answers, with an option's text in place of a bare letter."""
    return [spelled_out(sample.text, case.example.choices) for sample in case.sampled(samples, temperature)]


def mean_surprisal(samples: Sequence[Sample]) -> float:
    """Minus the mean over samples of their mean token log-probability."""
    return -torch.stack([sample.log_probs.mean() for sample in samples]).mean().item()


@built_in(prepare=check_sampling)
def ln_entropy(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> Signals:
    """The mean surprisal per token of other answers. It draws ten samples."""
    drawn = case.sampled(samples, temperature)
    return Signals(mean_surprisal(drawn), notes={"samples": [sample.text for sample in drawn]})


def cluster(question: str, answers: Sequence[str], relations: Relations) -> list[int]:
    """Cluster answers by meaning (Farquhar et al., 2024).

    Each joins the first cluster whose first member it entails, and is entailed by.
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


def clusters(case: Case, nli_model: str, samples: int = SAMPLES, temperature: float = 1.0) -> list[int]:
    def work() -> list[int]:
        return cluster(case.example.question, sample_texts(case, samples, temperature), nli.relations)

    nli = case.session.helper(nli_model)
    return case.share(("clusters", nli_model, samples, temperature), work)


def weighted_entropy(clusters: Sequence[int], samples: Sequence[Sample]) -> float:
    """The entropy of the clusters, in which each sample weighs its length-normalised probability."""
    return float(entropy(np.bincount(clusters, softmax([sample.log_probs.mean().item() for sample in samples]))))


def discrete_entropy(clusters: Sequence[int]) -> float:
    return float(entropy(np.bincount(clusters)))


@built_in(prepare=check_sampling, helpers=["nli_model"])
def semantic_entropy(
    case: Case, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> Signals:
    """The entropy of the meanings of other answers. It draws ten samples, and needs an NLI model."""
    found = clusters(case, nli_model, samples, temperature)
    return Signals(weighted_entropy(found, case.sampled(samples, temperature)), notes={"clusters": found})


@built_in(prepare=check_sampling, helpers=["nli_model"])
def semantic_entropy_discrete(
    case: Case, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> float:
    """Semantic entropy from counts alone. It draws ten samples, and needs an NLI model."""
    return discrete_entropy(clusters(case, nli_model, samples, temperature))


def sar_score(
    question: str, samples: Sequence[Sample], decode: Callable[[list[int]], str], similarity: Similarity
) -> float:
    """SAR (Duan et al., 2024). A token's relevance is how much the answer's meaning changes without it."""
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
    weights = np.where(np.eye(len(log_probs), dtype=bool), 1, similarity / _SAR_TEMPERATURE)
    return float(-logsumexp(log_probs[None], b=weights, axis=1).mean())


@built_in(prepare=check_sampling, helpers=["similarity_model"])
def sar(case: Case, similarity_model: str = SIMILARITY_MODEL, samples: int = 5, temperature: float = 1.0) -> float:
    """SAR: likelihoods weighted by relevance. It takes five of ten samples, and needs a similarity model."""
    encoder, drawn = case.session.helper(similarity_model), case.sampled(max(samples, SAMPLES), temperature)
    return sar_score(case.example.question, drawn[:samples], case.model.text.decode, encoder.similarity)


@built_in(prepare=check_sampling, helpers=["similarity_model"])
def cocoa(
    case: Case, similarity_model: str = SIMILARITY_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> float:
    """CoCoA: surprisal times dissimilarity to other answers. It draws ten samples, and needs a similarity model."""
    answer, others = spelled_out(case.answer.text, case.example.choices), sample_texts(case, samples, temperature)
    pairs = [pair for other in others for pair in ((answer, other), (other, answer))]
    similarity = case.session.helper(similarity_model).similarity(pairs).mean()
    return or_uniform(case, -case.clean.log_probs).sum().item() * (1 - similarity)


def log_volume(rows: Float[Tensor, "row d_model"]) -> Float[Tensor, ""]:
    """The mean log eigenvalue of `Z Z^T + 0.001 I`, where each row of Z is centred over its features.

    This is EigenScore for a row per sample, and LLM-Check's hidden score for a row per token.
    """
    centred = rows.double() - rows.double().mean(-1, keepdim=True)
    count, width = centred.shape
    # The smaller Gram matrix has the same eigenvalues but for zeros.
    gram = centred @ centred.T if count <= width else centred.T @ centred
    gram.diagonal().add_(_RIDGE)
    log_determinant = 2 * torch.linalg.cholesky(gram).diagonal().log().sum()
    return (log_determinant + (count - len(gram)) * math.log(_RIDGE)) / count


@built_in(prepare=check_sampling)
def eigenscore(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> float:
    """EigenScore: the spread of other answers' hidden states. It draws ten samples."""
    return log_volume(torch.stack([sample.state for sample in case.sampled(samples, temperature)])).item()
