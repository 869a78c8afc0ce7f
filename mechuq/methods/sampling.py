"""Methods that sample other answers. Those with like settings share their samples."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.engine.sampling import Sample
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.labels import NLI_MODEL, SIMILARITY_MODEL
from mechuq.methods import semantic
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, method
from mechuq.methods.sar import sar as sar_score
from mechuq.methods.volume import log_volume
from mechuq.model.tasks import spelled_out

SAMPLES = Case.SAMPLES


def check(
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


def clusters(case: Case, nli_model: str, samples: int = SAMPLES, temperature: float = 1.0) -> list[int]:
    def work() -> list[int]:
        return semantic.cluster(case.example.question, meanings(case, samples, temperature), nli.relations)

    nli = case.session.helper(nli_model)
    return case.share(("clusters", nli_model, samples, temperature), work)


def meanings(case: Case, samples: int, temperature: float) -> list[str]:
    return [spelled_out(sample.text, case.example.choices) for sample in case.sampled(samples, temperature)]


def _log_probs(samples: list[Sample]) -> list[Tensor]:
    return [sample.log_probs for sample in samples]


def mean_surprisal(log_probs: Sequence[Float[Tensor, " token"]]) -> float:
    """Minus the mean over samples of their mean token log-probability."""
    return -torch.stack([sample.mean() for sample in log_probs]).mean().item()


@method(prepare=check)
def ln_entropy(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> Signals:
    """The mean surprisal per token of other answers. It draws ten samples."""
    drawn = case.sampled(samples, temperature)
    return Signals(mean_surprisal(_log_probs(drawn)), notes={"samples": [sample.text for sample in drawn]})


@method(prepare=check, helpers=["nli_model"])
def semantic_entropy(
    case: Case, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> Signals:
    """The entropy of the meanings of other answers. It draws ten samples, and needs an NLI model."""
    found, log_probs = clusters(case, nli_model, samples, temperature), _log_probs(case.sampled(samples, temperature))
    return Signals(semantic.weighted_entropy(found, log_probs), notes={"clusters": found})


@method(prepare=check, helpers=["nli_model"])
def semantic_entropy_discrete(
    case: Case, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> float:
    """Semantic entropy from counts alone. It draws ten samples, and needs an NLI model."""
    return semantic.discrete_entropy(clusters(case, nli_model, samples, temperature))


@method(prepare=check, helpers=["similarity_model"])
def sar(case: Case, similarity_model: str = SIMILARITY_MODEL, samples: int = 5, temperature: float = 1.0) -> float:
    """SAR: likelihoods weighted by relevance. It takes five of ten samples, and needs a similarity model."""
    encoder, drawn = case.session.helper(similarity_model), case.sampled(max(samples, SAMPLES), temperature)
    return sar_score(case.example.question, drawn[:samples], case.model.text.decode, encoder.similarity)


@method(prepare=check, helpers=["similarity_model"])
def cocoa(
    case: Case, similarity_model: str = SIMILARITY_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> float:
    """CoCoA: surprisal times dissimilarity to other answers. It draws ten samples, and needs a similarity model."""
    answer, others = spelled_out(case.answer.text, case.example.choices), meanings(case, samples, temperature)
    pairs = [pair for other in others for pair in ((answer, other), (other, answer))]
    similarity = case.session.helper(similarity_model).similarity(pairs).mean()
    return or_uniform(case, -case.clean.log_probs).sum().item() * (1 - similarity)


@method(prepare=check)
def eigenscore(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> float:
    """EigenScore: the spread of other answers' hidden states. It draws ten samples."""
    return log_volume(torch.stack([sample.state for sample in case.sampled(samples, temperature)]))
