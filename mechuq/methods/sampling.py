"""Methods that sample other answers, or ask the model about this one. All share one batch of samples."""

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


def check(session: Session, nli_model: str = "", similarity_model: str = "", samples: int = 1, **others: Any) -> None:
    """Refuse a helper model of the wrong kind before the first example."""
    if not 1 <= samples <= Case.SAMPLES:
        raise MechuqError(f"A method can use from 1 to {Case.SAMPLES} samples, not {samples}.")
    if nli_model:
        session.helper(nli_model).relations([("a", "a")])
    if similarity_model:
        session.helper(similarity_model).similarity([("a", "a")])


def clusters(case: Case, nli_model: str) -> list[int]:
    nli = case.session.helper(nli_model)
    return case.share(
        ("clusters", nli_model),
        lambda: semantic.cluster(case.example.question, [sample.text for sample in case.samples], nli.relations),
    )


def _log_probs(samples: list[Sample]) -> list[torch.Tensor]:
    return [sample.log_probs for sample in samples]


@method
def ln_entropy(case: Case) -> Signals:
    texts = [sample.text for sample in case.samples]
    return Signals(sampled.ln_entropy(_log_probs(case.samples)), notes={"samples": texts})


@method(prepare=check, helpers=["nli_model"])
def semantic_entropy(case: Case, nli_model: str = NLI_MODEL) -> Signals:
    found = clusters(case, nli_model)
    return Signals(semantic.weighted_entropy(found, _log_probs(case.samples)), notes={"clusters": found})


@method(prepare=check, helpers=["nli_model"])
def semantic_entropy_discrete(case: Case, nli_model: str = NLI_MODEL) -> float:
    return semantic.discrete_entropy(clusters(case, nli_model))


@method(prepare=check, helpers=["similarity_model"])
def sar(case: Case, similarity_model: str = SIMILARITY_MODEL, samples: int = 5) -> float:
    encoder = case.session.helper(similarity_model)
    return sar_score(case.example.question, case.samples[:samples], case.model.text.decode, encoder.similarity)


@method
def eigenscore(case: Case) -> float:
    return sampled.log_volume(torch.stack([sample.state for sample in case.samples]))


def _answer_the_shots(session: Session) -> list[dict[str, Any]]:
    """P(True)'s worked examples: each shot, answered after the other shots, and judged against its references."""
    shots, worked = session.prompter.shots, []
    for shot in shots:
        others = [other for other in shots if other is not shot]
        prompter = Prompter(session.model.text, session.prompter.style, others, session.prompter.today)
        case = Case(Session(session.model, prompter, session.decoding, session.seed, [], {}), shot)
        candidate = _candidate(case)
        [correct] = judge(shot.label_rule, [candidate.answer], [shot.references], [shot.question])
        worked.append(vars(candidate) | {"correct": correct})
    return worked


def _candidate(case: Case) -> asking.Candidate:
    return asking.Candidate(case.example.question, [sample.text for sample in case.samples], case.answer.text)


@method(prepare=_answer_the_shots, probability=True)
def p_true(case: Case) -> float:
    worked, session = [asking.Candidate(**example) for example in case.prepared], case.session
    return 1 - asking.p_true(case.model, session.prompter, session.prefix("p_true"), worked, _candidate(case))


@method(probability=True)
def verbalized(case: Case) -> Signals:
    prompter = case.session.prompter
    chat = prompter.messages(prompter.fitted(case.example))
    reply = asking.stated_confidence(case.model, prompter, case.prefill, chat, case.answer.text)
    confidence = asking.parse_confidence(reply)
    if confidence is None:
        raise NoScore(f"The reply has no number from 0 to 100: {reply!r}")
    return Signals(1 - confidence, notes={"reply": reply})
