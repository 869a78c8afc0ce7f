"""Scores from the answer's own probabilities, and the control that only counts its tokens."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.methods.registry import Signals, method


def or_uniform(case: Case, nats: Float[Tensor, " token"]) -> Float[Tensor, " token"]:
    """An empty answer counts as one token drawn from a uniform distribution, so that it does not look certain."""
    return nats if len(nats) else torch.tensor([math.log(case.model.lens.cfg.d_vocab)])


@method(streams=True)
def perplexity(case: Case) -> Signals:
    """The exponential of the answer's mean surprisal. It needs no further pass."""
    surprisal = -case.clean.log_probs
    return Signals(math.exp(or_uniform(case, surprisal).mean()), arrays={"tokens": surprisal})


@method(streams=True)
def sequence_probability(case: Case) -> Signals:
    """The negative logarithm of the answer's probability. It needs no further pass."""
    surprisal = -case.clean.log_probs
    return Signals(or_uniform(case, surprisal).sum().item(), arrays={"tokens": surprisal})


@method(streams=True)
def least_likely_token(case: Case) -> Signals:
    """The largest surprisal of any token. It needs no further pass."""
    surprisal = -case.clean.log_probs
    return Signals(or_uniform(case, surprisal).max().item(), arrays={"tokens": surprisal})


@method(streams=True)
def token_entropy(case: Case) -> Signals:
    """The mean entropy of the distributions that the tokens came from. It needs no further pass."""
    return Signals(or_uniform(case, case.clean.entropy).mean().item(), arrays={"tokens": case.clean.entropy})


@method(streams=True)
def length(case: Case) -> float:
    """A control: the number of tokens in the answer."""
    return len(case.answer.ids)
