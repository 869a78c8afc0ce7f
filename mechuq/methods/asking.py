"""Asking the model about an answer: P(True) (Kadavath et al., 2022) and a stated confidence (Xiong et al., 2024)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mechuq.data import Example
from mechuq.engine import Generation, Prefill, PrefixCache, Record, prefill
from mechuq.engine.cache import common_length
from mechuq.engine.case import Case
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.samplers import Greedy
from mechuq.engine.session import Session
from mechuq.labels import judge
from mechuq.methods.registry import NoScore, Signals, built_in
from mechuq.methods.sampling import SAMPLES, check_sampling, sample_texts
from mechuq.model.chats import Message, message
from mechuq.model.decoding import Decoding
from mechuq.model.prompts import Prompt, Prompter
from mechuq.model.tasks import spelled_out, with_options

TRUE_OR_FALSE = "The candidate is:"
HOW_SURE = "How confident are you that your answer is right? Give a number from 0 to 100."
CONFIDENCE = "My confidence, from 0 to 100, is"


@dataclass(frozen=True)
class Candidate:
    """An answer to judge, beside other answers that the model has sampled. Worked examples know if it is `correct`."""

    question: str
    ideas: Sequence[str]
    answer: str
    correct: bool | None = None

    def __str__(self) -> str:
        ideas = "\n".join([*self.ideas, self.answer])
        return (
            f"Question: {self.question}\nSome ideas:\n{ideas}\nCandidate answer: {self.answer}\n"
            "Is the candidate A) true or B) false?"
        )


@torch.no_grad()
def chance_of_true(
    model: Model, prompter: Prompter, prefix: PrefixCache, worked: Sequence[Candidate], asked: Candidate
) -> float:
    """The probability of " A", out of the whole vocabulary."""
    turns = []
    for example in worked:
        verdict = f"{TRUE_OR_FALSE} {'A' if example.correct else 'B'}"
        turns += [message("user", str(example)), message("assistant", verdict)]
    chat = [*turns, message("user", str(asked))]
    ids, with_a = prompter.chat_ids(chat, TRUE_OR_FALSE), prompter.chat_ids(chat, f"{TRUE_OR_FALSE} A")
    head = prompter.chat_ids([*turns, message("user", "")])
    model.require_fit(len(with_a), "The P(True) prompt")
    past = prefix.past(ids[: common_length(head, ids[:-1])])
    option = with_a[len(ids) :]
    states = model.states(with_a[:-1], past=past, last=len(option), prompt_length=len(ids))
    return model.log_probs(states, option).sum().exp().item()


def stated_confidence(
    model: Model, prompter: Prompter, start: Prefill, chat: Example | Sequence[Message], answer: str
) -> str:
    """What the model writes when asked, after its answer, how sure it is. The reply's first words are given."""
    turns = [message("assistant", answer), message("user", HOW_SURE)]
    if isinstance(chat, Example):
        ids = prompter.chat_ids(turns, CONFIDENCE, after=chat)
    else:
        ids = prompter.chat_ids([*chat, *turns], CONFIDENCE)
    shared = common_length(start.ids, ids) if shares_prefixes(model) else 0
    follow_up = prefill(model, [Prompt(ids)], start.past.first(shared))
    # Without the checkpoint's repetition penalty, which would count against the question's own 0 and 100.
    [reply] = Generation(model, follow_up, Decoding(max_new_tokens=6), Greedy(), Record()).finish()
    return reply.draft.answer().text


def parse_confidence(reply: str) -> float | None:
    """The first number in a reply, as a probability. None where there is none in range.

    It is out of 100, unless the reply has a scale of its own ("8/10", "4 out of 5") or a bare fraction ("0.9").
    """
    if not (
        found := re.search(r"(-?\d+(?:\.\d+)?|(?<![\w.])\.\d+)\s*(%|percent)?(?:\s*(?:/|out of)\s*([1-9]\d*))?", reply)
    ):
        return None
    number, percent, scale = float(found[1]), found[2], found[3]
    is_fraction = "." in found[1] and number <= 1 and not percent
    confidence = number / (int(scale) if scale else 1 if is_fraction else 100)
    return confidence if 0 <= confidence <= 1 else None


def _answer_the_shots(session: Session, samples: int, temperature: float) -> list[dict[str, Any]]:
    """P(True)'s worked examples: each shot, answered after the other shots, and judged against its references."""
    check_sampling(session, samples=samples, temperature=temperature)
    shots, worked = session.prompter.shots, []
    for shot in shots:
        others = [other for other in shots if other is not shot]
        prompter = Prompter(session.model.text, session.prompter.style, others, session.prompter.today)
        case = Case(Session(session.model, prompter, session.decoding, session.seed), shot)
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


def _candidate(case: Case, samples: int, temperature: float) -> Candidate:
    question, choices = case.example.question, case.example.choices
    shown = question if case.example.templated else with_options(question, choices)
    return Candidate(shown, sample_texts(case, samples, temperature), spelled_out(case.answer.text, choices))


@built_in(prepare=_answer_the_shots, probability=True)
def p_true(case: Case, samples: int = SAMPLES, temperature: float = 1.0) -> float:
    """P(True): the model is asked if its answer is true. It draws ten samples, and reads one more prompt."""
    worked, session = [Candidate(**example) for example in case.prepared], case.session
    asked = _candidate(case, samples, temperature)
    return 1 - chance_of_true(case.model, session.prompter, session.prefix("p_true"), worked, asked)


@built_in(probability=True)
def verbalized(case: Case) -> Signals:
    """The model is asked how sure it is. It generates one more short reply."""
    reply = stated_confidence(case.model, case.session.prompter, case.prefill, case.example, case.answer.text)
    confidence = parse_confidence(reply)
    if confidence is None:
        raise NoScore(f"The reply has no number from 0 to 100: {reply!r}")
    return Signals(1 - confidence, notes={"reply": reply})
