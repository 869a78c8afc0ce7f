"""Methods that sample other answers, or ask the model about this one. Those with like settings share their samples."""

import math
from typing import Any

import torch

from mechuq.baselines import asking, semantic
from mechuq.baselines import sampling as sampled
from mechuq.baselines.sampling import Sample
from mechuq.baselines.sar import sar as sar_score
from mechuq.errors import MechuqError
from mechuq.labels import NLI_MODEL, SIMILARITY_MODEL, judge
from mechuq.methods.case import Case, Session
from mechuq.methods.registry import NoScore, Signals, method
from mechuq.model import Prompter
from mechuq.text.tasks import spelled_out, with_options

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
        return semantic.cluster(case.example.question, _meanings(case, samples, temperature), nli.relations)

    nli = case.session.helper(nli_model)
    return case.share(("clusters", nli_model, samples, temperature), work)


def _meanings(case: Case, samples: int, temperature: float) -> list[str]:
    return [spelled_out(sample.text, case.example.choices) for sample in case.sampled(samples, temperature)]


def _log_probs(samples: list[Sample]) -> list[torch.Tensor]:
    return [sample.log_probs for sample in samples]


@method(prepare=check)
def ln_entropy(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> Signals:
    drawn = case.sampled(samples, temperature)
    return Signals(sampled.ln_entropy(_log_probs(drawn)), notes={"samples": [sample.text for sample in drawn]})


@method(prepare=check, helpers=["nli_model"])
def semantic_entropy(
    case: Case, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> Signals:
    found, log_probs = clusters(case, nli_model, samples, temperature), _log_probs(case.sampled(samples, temperature))
    return Signals(semantic.weighted_entropy(found, log_probs), notes={"clusters": found})


@method(prepare=check, helpers=["nli_model"])
def semantic_entropy_discrete(
    case: Case, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> float:
    return semantic.discrete_entropy(clusters(case, nli_model, samples, temperature))


@method(prepare=check, helpers=["similarity_model"])
def sar(case: Case, similarity_model: str = SIMILARITY_MODEL, samples: int = 5, temperature: float = 1.0) -> float:
    """It takes its few samples from the ten that the other methods draw."""
    encoder, drawn = case.session.helper(similarity_model), case.sampled(max(samples, SAMPLES), temperature)
    return sar_score(case.example.question, drawn[:samples], case.model.text.decode, encoder.similarity)


@method(prepare=check)
def eigenscore(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> float:
    return sampled.log_volume(torch.stack([sample.state for sample in case.sampled(samples, temperature)]))


def _answer_the_shots(session: Session, samples: int, temperature: float) -> list[dict[str, Any]]:
    """P(True)'s worked examples: each shot, answered after the other shots, and judged against its references."""
    check(session, samples=samples, temperature=temperature)
    shots, worked = session.prompter.shots, []
    for shot in shots:
        others = [other for other in shots if other is not shot]
        prompter = Prompter(session.model.text, session.prompter.style, others, session.prompter.today)
        case = Case(Session(session.model, prompter, session.decoding, session.seed, [], {}), shot)
        [correct] = judge(
            shot.label_rule,
            [case.answer.text],
            [shot.references],
            [shot.question],
            choices=[shot.choices],
            wrong_references=[shot.wrong_references],
        )
        worked.append(vars(_candidate(case, samples, temperature)) | {"correct": correct})
    return worked


def _candidate(case: Case, samples: int, temperature: float) -> asking.Candidate:
    question, choices = case.example.question, case.example.choices
    shown = question if case.example.templated else with_options(question, choices)
    return asking.Candidate(shown, _meanings(case, samples, temperature), spelled_out(case.answer.text, choices))


@method(prepare=_answer_the_shots, probability=True)
def p_true(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> float:
    worked, session = [asking.Candidate(**example) for example in case.prepared], case.session
    asked = _candidate(case, samples, temperature)
    return 1 - asking.p_true(case.model, session.prompter, session.prefix("p_true"), worked, asked)


@method(probability=True)
def verbalized(case: Case) -> Signals:
    reply = asking.stated_confidence(case.model, case.session.prompter, case.prefill, case.example, case.answer.text)
    confidence = asking.parse_confidence(reply)
    if confidence is None:
        raise NoScore(f"The reply has no number from 0 to 100: {reply!r}")
    return Signals(1 - confidence, notes={"reply": reply})
