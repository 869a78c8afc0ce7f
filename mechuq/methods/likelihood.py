"""Scores from the answer's own probabilities, and the control that only counts its tokens."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.methods.case import Case
from mechuq.methods.registry import Signals, method


def or_uniform(case: Case, nats: Float[Tensor, " token"]) -> Float[Tensor, " token"]:
    """An empty answer counts as one token drawn from a uniform distribution, so that it does not look certain."""
    return nats if len(nats) else torch.tensor([math.log(case.model.lens.cfg.d_vocab)])


@method(streams=True)
def perplexity(case: Case) -> Signals:
    surprisal = -case.clean.log_probs
    return Signals(math.exp(or_uniform(case, surprisal).mean()), arrays={"tokens": surprisal})


@method(streams=True)
def sequence_probability(case: Case) -> Signals:
    """The negative logarithm of it, so that higher means more likely wrong."""
    surprisal = -case.clean.log_probs
    return Signals(or_uniform(case, surprisal).sum().item(), arrays={"tokens": surprisal})


@method(streams=True)
def token_entropy(case: Case) -> Signals:
    return Signals(or_uniform(case, case.clean.entropy).mean().item(), arrays={"tokens": case.clean.entropy})


@method(streams=True)
def length(case: Case) -> float:
    return len(case.answer.ids)
