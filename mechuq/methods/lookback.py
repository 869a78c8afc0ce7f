"""RAUQ and Lookback Lens, from one more reading of the answer that keeps two numbers of each head's attention."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq import engine
from mechuq.engine.case import Case
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.rows import Pattern
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.methods.batch import Need
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, method


class Glances(NamedTuple):
    """At each position that predicts an answer token: the attention on itself, and on all before the first of them."""

    own: Float[Tensor, "layer head token"]
    on_prompt: Float[Tensor, "layer head token"]


def _summarise(patterns: Iterable[Pattern], first: int) -> list[Tensor]:
    """The diagonal is copied, since a view of it would keep every chunk of the pattern in memory."""
    chunks = [
        (some.diagonal(some.shape[2] - some.shape[1], 1, 2).clone(), some[..., :first].sum(-1)) for some in patterns
    ]
    return [torch.cat(parts, dim=1) for parts in zip(*chunks, strict=True)]


def _glances(cases: Sequence[Case]) -> list[Glances]:
    model, rows = cases[0].model, []
    for case in cases:
        ids, first = torch.cat([case.prompt.ids, case.answer.ids[:-1]]), len(case.prompt.ids) - 1
        past = case.prefill.past.first(first if shares_prefixes(model) else 0)
        rows.append(
            engine.Row(ids[past.length :], past, last=len(ids) - first, summary=partial(_summarise, first=first))
        )
    return [Glances(*output.stacked_summaries()) for output in engine.forward(model, rows)]


_GLANCES = Need("glances", _glances, ["prefill", "answer"], size=lambda case: len(case.answer.ids) + 1)


def rauq_score(log_probs: Float[Tensor, " token"], own: Float[Tensor, "layer head token"], alpha: float) -> float:
    """Each token's confidence mixes its probability with the last one's, by one head's attention to that token."""
    middle = own[len(own) // 3 : math.ceil(len(own) * 2 / 3) + 1, :, 1:].double()
    weights = middle[torch.arange(len(middle)), middle.sum(-1).argmax(-1)]
    probabilities = log_probs.double().exp().clamp_min(torch.finfo(torch.double).tiny)
    confidences = [probabilities[0].expand(len(middle))]
    for probability, weight in zip(probabilities[1:], weights.T, strict=True):
        confidences.append(alpha * probability + (1 - alpha) * weight * confidences[-1])
    return 1 - torch.stack(confidences).log().mean(0).min().item()


def _check_alpha(session: Session, alpha: float) -> None:
    if not 0 < alpha <= 1:
        raise MechuqError(f"RAUQ's alpha must be above 0 and at most 1, not {alpha}.")


@method(prepare=_check_alpha, streams=True)
def rauq(case: Case, alpha: float = 0.2) -> float:
    """RAUQ: token probabilities, chained by attention to the previous token. It reads the answer again."""
    return rauq_score(-or_uniform(case, -case.clean.log_probs), case.get(_GLANCES).own, alpha)


@method(probe="linear", streams=True)
def lookback_lens(case: Case) -> Signals:
    """Lookback Lens: a probe on each head's share of attention on the prompt. It reads the answer again."""
    on_prompt = case.get(_GLANCES).on_prompt
    each_old = on_prompt / max(1, len(case.prompt.ids) - 1)
    each_new = (1 - on_prompt).clamp_min(0) / torch.arange(1, on_prompt.shape[-1] + 1)
    return Signals(features=(each_old / (each_old + each_new)).mean(-1).flatten())
