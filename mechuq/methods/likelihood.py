"""Scores from the probabilities of the answer's own tokens, and the control that only counts them."""

import math
import re

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.data.example import option_letter
from mechuq.engine.cache import common_length
from mechuq.engine.case import Case
from mechuq.engine.reading import shares_prefixes
from mechuq.methods.registry import Signals, built_in
from mechuq.model.tasks import task_name


def or_uniform(case: Case, nats: Float[Tensor, " token"]) -> Float[Tensor, " token"]:
    """An empty answer counts as one token drawn from a uniform distribution, so that it does not look certain."""
    return nats if len(nats) else torch.tensor([math.log(case.model.lens.cfg.d_vocab)])


@built_in(streams=True)
def perplexity(case: Case) -> Signals:
    """The exponential of the answer's mean surprisal. It needs no further pass."""
    surprisal = -case.clean.log_probs
    return Signals(math.exp(or_uniform(case, surprisal).mean()), arrays={"tokens": surprisal})


@built_in(streams=True)
def sequence_probability(case: Case) -> Signals:
    """The negative logarithm of the answer's probability. It needs no further pass."""
    surprisal = -case.clean.log_probs
    return Signals(or_uniform(case, surprisal).sum().item(), arrays={"tokens": surprisal})


@built_in(streams=True)
def least_likely_token(case: Case) -> Signals:
    """The largest surprisal of any token. It needs no further pass."""
    surprisal = -case.clean.log_probs
    return Signals(or_uniform(case, surprisal).max().item(), arrays={"tokens": surprisal})


@built_in(streams=True)
def token_entropy(case: Case) -> Signals:
    """The mean entropy of the distributions that the tokens came from. It needs no further pass."""
    return Signals(or_uniform(case, case.clean.entropy).mean().item(), arrays={"tokens": case.clean.entropy})


@built_in(streams=True)
def length(case: Case) -> float:
    """A control: the number of tokens in the answer."""
    return len(case.answer.ids)


@torch.no_grad()
def choice_probs(case: Case) -> list[float] | None:
    """The chance of each option's letter as the answer, out of all the letters.

    None where the letter is not what comes next: the model reasons first, or a templated prompt has no letters.
    """
    example, prompter, model = case.example, case.session.prompter, case.model
    if not example.choices or task_name(example) != "choice" or prompter.reasons_first(example):
        return None
    letters = [option_letter(index) for index in range(len(example.choices))]
    if example.templated and not all(re.search(rf"\b{letter}[.):]", example.question) for letter in letters):
        return None
    start, log_probs = case.prefill, []
    next_token = model.readout(start.state)[0, 0].log_softmax(-1)
    for prompt, letter in (prompter.answered(example, letter) for letter in letters):
        if len(letter.ids) == 1 and torch.equal(prompt.ids, start.ids):
            log_probs.append(next_token[int(letter.ids)])
        else:
            past = start.past.first(common_length(start.ids, prompt.ids[:-1]) if shares_prefixes(model) else 0)
            ids = torch.cat([prompt.ids, letter.ids[:-1]])
            states = model.states(ids, past=past, last=len(letter.ids), prompt_length=len(start.ids))
            log_probs.append(model.log_probs(states, letter.ids).sum())
    return torch.stack(log_probs).softmax(-1).tolist()
