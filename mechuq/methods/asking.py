"""Asking the model about an answer: P(True) (Kadavath et al., 2022) and a stated confidence (Xiong et al., 2024).

`p_true` takes its worked examples from the shots alone, each answered after the others, where its authors use up to 20.

`verbalized` asks for confidence in the run's answer, and gives the reply its first words, where its authors ask for an
answer and a confidence together. The reply's first number is out of 100, unless it has a scale of its own ("8/10") or
is a bare fraction ("0.9"). A reply with no number in range counts as a failure.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.data import Example
from mechuq.engine import NO_PAST, Generation, Prefill, PrefixCache, Record, Row, forward, memory
from mechuq.engine.cache import common_length, with_room
from mechuq.engine.case import Case, Need
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.samplers import Greedy
from mechuq.engine.session import Session
from mechuq.labels import judge
from mechuq.methods.registry import NoScore, Signals, built_in
from mechuq.methods.sampling import SAMPLES, check_sampling, sample_texts
from mechuq.model.chats import message
from mechuq.model.decoding import Decoding
from mechuq.model.prompts import Prompter
from mechuq.model.tasks import spelled_out, with_options

TRUE_OR_FALSE = "The candidate is:"
HOW_SURE = "How confident are you that your answer is right? Give a number from 0 to 100."
CONFIDENCE = "My confidence, from 0 to 100, is"
_REPLY = Decoding(max_new_tokens=6)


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


class Verdict(NamedTuple):
    """P(True)'s prompt followed by " A". `shared` tokens are the worked examples', and `asked` the prompt's."""

    ids: Int[Tensor, " pos"]
    shared: int
    asked: int


def verdict_on(model: Model, prompter: Prompter, worked: Sequence[Candidate], asked: Candidate) -> Verdict:
    turns = []
    for example in worked:
        verdict = f"{TRUE_OR_FALSE} {'A' if example.correct else 'B'}"
        turns += [message("user", str(example)), message("assistant", verdict)]
    chat = [*turns, message("user", str(asked))]
    ids, with_a = prompter.chat_ids(chat, TRUE_OR_FALSE), prompter.chat_ids(chat, f"{TRUE_OR_FALSE} A")
    model.require_fit(len(with_a), "The P(True) prompt")
    return Verdict(with_a, common_length(prompter.chat_ids([*turns, message("user", "")]), ids[:-1]), len(ids))


@torch.no_grad()
def chances_of_true(model: Model, prefix: PrefixCache, verdicts: Sequence[Verdict]) -> list[float]:
    """The probability of " A", out of the whole vocabulary. All have the same worked examples."""
    past = prefix.past(verdicts[0].ids[: min(verdict.shared for verdict in verdicts)])
    rows = [Row(ids[past.length : -1], past, last=len(ids) - asked, prompt_length=asked) for ids, _, asked in verdicts]
    states = torch.cat([output.final for output in forward(model, rows)])
    found = model.log_probs(states[None], torch.cat([ids[asked:] for ids, _, asked in verdicts]))[0].cpu()
    return [own.sum().exp().item() for own in found.split([row.last for row in rows])]


def how_sure(model: Model, prompter: Prompter, example: Example, answer: str) -> Int[Tensor, " pos"]:
    """The chat in which the model is asked, after its answer, how sure it is. The reply's first words are given."""
    ids = prompter.chat_ids([message("assistant", answer), message("user", HOW_SURE)], CONFIDENCE, after=example)
    model.require_fit(len(ids))
    return ids


@torch.no_grad()
def replies(model: Model, starts: Sequence[Prefill], chats: Sequence[Int[Tensor, " pos"]]) -> list[str]:
    """A few greedy tokens after each chat, which goes on from a prompt that has been read."""
    shares = shares_prefixes(model)
    known = [
        start.past.first(common_length(start.ids, ids) if shares else 0)
        for start, ids in zip(starts, chats, strict=True)
    ]
    unread = [ids[past.length :] for ids, past in zip(chats, known, strict=True)]
    cache, pasts = with_room(known, sum(len(ids) + _REPLY.max_new_tokens for ids in unread))
    rows = [
        Row(ids, past, cache.extend(past, len(ids)) if model.shortcuts.cache else None, prompt_length=len(chat))
        for ids, past, chat in zip(unread, pasts, chats, strict=True)
    ]
    follow_ups = [
        Prefill(ids, output.final[None], row.after or NO_PAST)
        for ids, row, output in zip(chats, rows, forward(model, rows), strict=True)
    ]
    # Without the checkpoint's repetition penalty, which would count against the question's own 0 and 100.
    return [reply.draft.answer().text for reply in Generation(model, follow_ups, _REPLY, Greedy(), Record()).finish()]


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
    key = ("p_true", case.method, samples, temperature)

    def verdict(one: Case) -> Verdict:
        one = one.seen_by(case.method, case.prepared)  # so that only the cases of this method are sampled
        return one.share(
            (*key, "prompt"),
            lambda: verdict_on(one.model, session.prompter, worked, _candidate(one, samples, temperature)),
        )

    verdict(case)  # charges this method for the samples. `applies` leaves out the waiting cases whose prompts fail
    need = Need(
        key,
        lambda cases: chances_of_true(case.model, session.prefix("p_true"), [*map(verdict, cases)]),
        applies=lambda one: verdict(one) is not None,
        size=lambda one: len(verdict(one).ids) - verdict(one).shared,
    )
    return 1 - case.get(need)


def _follow_up(case: Case) -> Int[Tensor, " pos"]:
    return case.share("how sure", lambda: how_sure(case.model, case.session.prompter, case.example, case.answer.text))


@built_in(probability=True)
def verbalized(case: Case) -> Signals:
    """The model is asked how sure it is. It generates one more short reply."""
    _follow_up(case)
    need = Need(
        "stated confidence",
        lambda cases: replies(case.model, [one.prefill for one in cases], [*map(_follow_up, cases)]),
        after=["prefill", "answer"],
        applies=lambda one: _follow_up(one) is not None,
        size=lambda one: len(_follow_up(one)),
        most=memory.budget(case.model) / 2 / memory.cache_bytes(case.model),
        effort=lambda reply: 1,
    )
    reply = case.get(need)
    confidence = parse_confidence(reply)
    if confidence is None:
        raise NoScore(f"The reply has no number from 0 to 100: {reply!r}")
    return Signals(1 - confidence, notes={"reply": reply})
