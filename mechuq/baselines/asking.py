"""Asking the model about an answer: P(True) (Kadavath et al., 2022) and a stated confidence (Xiong et al., 2024)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mechuq.data import Example
from mechuq.model import Decoding, Model, PrefixCache, Prompter, generation
from mechuq.model.prefix import common_length
from mechuq.text.prompts import Message, message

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
def p_true(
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
    return model.log_probs(model.states(with_a[:-1], past=past, last=len(option)), option).sum().exp().item()


def stated_confidence(
    model: Model, prompter: Prompter, start: generation.Prefill, chat: Example | Sequence[Message], answer: str
) -> str:
    """What the model writes when asked, after its answer, how sure it is. The reply's first words are given."""
    turns = [message("assistant", answer), message("user", HOW_SURE)]
    if isinstance(chat, Example):
        ids = prompter.chat_ids(turns, CONFIDENCE, after=chat)
    else:
        ids = prompter.chat_ids([*chat, *turns], CONFIDENCE)
    follow_up = generation.prefill(model, ids, start.past.first(common_length(start.ids, ids)))
    # Not `greedy`: a checkpoint's repetition penalty would count against the question's own 0 and 100.
    [(reply, _)] = generation.write(model, follow_up, Decoding(max_new_tokens=6), lambda ids, logits: logits.argmax(-1))
    return reply.text


def parse_confidence(reply: str) -> float | None:
    """The first number in a reply, as a share of 100. None where there is none in range."""
    number = re.search(r"-?\d+(?:\.\d+)?", reply)
    return float(number[0]) / 100 if number and 0 <= float(number[0]) <= 100 else None
