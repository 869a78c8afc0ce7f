"""Methods that read attention patterns.

LLM-Check, ICR and LapEigvals share one more pass over the prompt and the answer. RAUQ and Lookback Lens share one
over the answer alone. Neither pass keeps a whole pattern.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechuq.engine import NO_PAST, Past, Record, Row, forward
from mechuq.engine.cache import copied
from mechuq.engine.case import Case
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.rows import Pattern
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.methods.batch import Need
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in
from mechuq.methods.sampling import log_volume
from mechuq.model.device import send, stack_on_cpu

# The slow path holds a score for each head, query and key. So queries go in blocks.
_BLOCK = 512
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class AttentionStats:
    """The hidden states of a whole sequence, and summaries of its attention patterns.

    Attributes:
        states: The stream before the first layer, and after each.
        own: Each position's attention to itself.
        received: The attention on each position, summed over it and those after it.
        last_attention: The attention of the last positions, averaged over heads.
        past: The keys and values, to continue from.
    """

    states: Float[Tensor, "layer+1 pos d_model"]
    own: Float[Tensor, "layer head pos"]
    received: Float[Tensor, "layer head pos"]
    last_attention: Float[Tensor, "layer last pos"]
    past: Past

    @property
    def self_attention(self) -> Float[Tensor, "layer pos"]:
        """The log of `own`, summed over heads."""
        return self.own.clamp_min(torch.finfo().tiny).log().sum(1)


@torch.no_grad()
def attention_stats(
    model: Model, ids: Int[Tensor, " pos"], last: int, before: AttentionStats | None = None
) -> AttentionStats:
    """Read a sequence whose `last` tokens are the answer. `before` is that of a prefix, which is not run again."""
    if not model.has_site("pattern"):
        raise MechuqError(f"{model.name} does not show its attention patterns.")
    if shares_prefixes(model):
        for end in range((before.past.length if before else 0) + _BLOCK, len(ids) - last, _BLOCK):
            before = _extend(model, ids[:end], 0, before)
    return _extend(model, ids, last, before)


def _extend(model: Model, ids: Int[Tensor, " pos"], last: int, before: AttentionStats | None) -> AttentionStats:
    new = ids[before.past.length if before else 0 :]
    cache, [past] = copied([before.past if before else NO_PAST], len(new))
    after = cache.extend(past, len(new)) if model.shortcuts.cache else None
    summary = partial(_summarise, length=len(ids), last=last)
    row = Row(new, past, after, last=len(new), summary=summary, prompt_length=len(ids) - last)
    [output] = forward(model, [row], Record(sites=["resid_pre"]))
    states = torch.cat([output.by_site["resid_pre"], output.final[None]]).float().cpu()
    own, received, last_attention = output.stacked_summaries()
    if before is not None and past.length:
        states, own = torch.cat([before.states, states], dim=1), torch.cat([before.own, own], dim=-1)
        received = received + pad(before.received, (0, len(new)))
    return AttentionStats(states, own, received, last_attention, after or NO_PAST)


def _summarise(patterns: Iterable[Pattern], length: int, last: int) -> list[Tensor]:
    own, received, last_rows = [], torch.zeros(()), []
    for some in patterns:
        queries, keys = some.shape[1:]
        own.append(some.diagonal(keys - queries, 1, 2).clone())
        received = received + pad(some.sum(1), (0, length - keys))
        last_rows.append(pad(some[:, max(0, length - last - keys + queries) :].mean(0), (0, length - keys)))
    return [torch.cat(own, dim=1), received, torch.cat(last_rows)]


def _stats_of(case: Case) -> AttentionStats:
    def work() -> AttentionStats:
        model, ids = case.model, case.prompt.ids
        head, before = ids[: case.prompt.query_start], None
        # Only one prefix is kept, since a file of chats may have a different one in every example.
        latest: dict[str, Any] = case.session.once("attention stats of the prefix", dict)
        if len(head) and shares_prefixes(model):
            if "ids" not in latest or not torch.equal(latest["ids"], head):
                latest |= {"ids": head, "stats": attention_stats(model, head, 0)}
            before = latest["stats"]
        return attention_stats(model, torch.cat([ids, case.answer.ids]), len(case.answer.ids), before)

    return case.share("attention stats", work)


def llm_check_scores(
    states: Float[Tensor, "layer pos d_model"], self_attention: Float[Tensor, "layer pos"], device: torch.device = _CPU
) -> Float[Tensor, "2 layer"]:
    """Each layer's attention score and hidden score (Sriramanan et al., 2024). The latter is factorised on `device`."""
    device = _CPU if device.type == "mps" else device  # which has no float64
    volumes = stack_on_cpu(log_volume(send(layer, device)) for layer in states)
    return torch.stack([-self_attention.mean(-1), volumes])


@built_in(probe="signed_column", streams=True)
def llm_check(case: Case, answer_only: bool = False) -> Signals:
    """LLM-Check: the log-determinant of one layer's attention or states. It reads question and answer again."""
    found = _stats_of(case)
    first = -max(1, len(case.answer.ids)) if answer_only else 0
    states, self_attention = found.states[1:, first:], found.self_attention[:, first:]
    return Signals(features=llm_check_scores(states, self_attention, case.model.device))


def icr_scores(
    states: Float[Tensor, "layer+1 pos d_model"], attention: Float[Tensor, "layer last pos"], top_k: int = 20
) -> Float[Tensor, "layer last"]:
    """How far each update's alignment with earlier states is from its attention to them (Zhang et al., 2025)."""
    total, last = states.shape[1], attention.shape[1]
    scores = torch.zeros(attention.shape[:2])
    for index, position in enumerate(range(total - last, total)):
        weights, sources = attention[:, index, : position + 1].topk(min(top_k, position + 1))
        update = states[1:, position] - states[:-1, position]
        attended = states[torch.arange(len(update))[:, None], sources]
        projections = (attended @ update[..., None])[..., 0] / (attended.norm(dim=-1) + 1e-8)
        scores[:, index] = divergence(projections, weights)
    return scores


def divergence(first: Float[Tensor, "... k"], second: Float[Tensor, "... k"]) -> Float[Tensor, "..."]:
    """The Jensen-Shannon divergence between the softmaxes of two z-scored vectors."""
    p, q = (
        ((x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)).nan_to_num(0, 0, 0).softmax(-1)
        for x in (first, second)
    )
    middle = (p + q) / 2
    return (torch.xlogy(p, p / middle) + torch.xlogy(q, q / middle)).sum(-1) / 2


def _check_icr(session: Session, top_k: int) -> None:
    if top_k < 2:
        raise MechuqError(f"ICR compares at least two positions, so top_k cannot be {top_k}.")


@built_in(probe="icr", prepare=_check_icr, streams=True)
def icr(case: Case, top_k: int = 20) -> Signals:
    """ICR: a probe on how each layer's update follows its attention. It reads question and answer again."""
    found = _stats_of(case)
    scores = icr_scores(found.states, found.last_attention, top_k)
    return Signals(features=scores.sum(-1) / max(1, scores.shape[1]), arrays={"token_features": scores.T})


def laplacian_eigenvalues(found: AttentionStats, top_k: int) -> Float[Tensor, "layer head top_k"]:
    """The largest of each head (Binkowski et al., 2025). The Laplacian is triangular, so they are its diagonal."""
    diagonal = found.received / torch.arange(found.own.shape[-1], 0, -1) - found.own
    return pad(diagonal.sort(descending=True).values[..., :top_k], (0, max(0, top_k - diagonal.shape[-1])))


def _check_lap_eigvals(session: Session, top_k: int) -> None:
    if top_k < 1:
        raise MechuqError(f"LapEigvals takes at least one eigenvalue a head, so top_k cannot be {top_k}.")


@built_in(probe="pca_linear", prepare=_check_lap_eigvals, streams=True)
def lap_eigvals(case: Case, top_k: int = 10) -> Signals:
    """LapEigvals: a probe on the spectrum of each head's attention. It reads question and answer again."""
    return Signals(features=laplacian_eigenvalues(_stats_of(case), top_k).flatten())


class AnswerAttention(NamedTuple):
    """At each position that predicts an answer token: the attention on itself, and on all before the first of them."""

    own: Float[Tensor, "layer head token"]
    on_prompt: Float[Tensor, "layer head token"]


def _self_and_prompt(patterns: Iterable[Pattern], first: int) -> list[Tensor]:
    """The diagonal is copied, since a view of it would keep every chunk of the pattern in memory."""
    chunks = [
        (some.diagonal(some.shape[2] - some.shape[1], 1, 2).clone(), some[..., :first].sum(-1)) for some in patterns
    ]
    return [torch.cat(parts, dim=1) for parts in zip(*chunks, strict=True)]


def _answer_attention(cases: Sequence[Case]) -> list[AnswerAttention]:
    model, rows = cases[0].model, []
    for case in cases:
        ids, first = torch.cat([case.prompt.ids, case.answer.ids[:-1]]), len(case.prompt.ids) - 1
        past = case.prefill.past.first(first if shares_prefixes(model) else 0)
        summary = partial(_self_and_prompt, first=first)
        rows.append(Row(ids[past.length :], past, last=len(ids) - first, summary=summary, prompt_length=first + 1))
    return [AnswerAttention(*output.stacked_summaries()) for output in forward(model, rows)]


_ANSWER_ATTENTION = Need(
    "answer attention", _answer_attention, ["prefill", "answer"], size=lambda case: len(case.answer.ids) + 1
)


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


@built_in(prepare=_check_alpha, streams=True)
def rauq(case: Case, alpha: float = 0.2) -> float:
    """RAUQ: token probabilities, chained by attention to the previous token. It reads the answer again."""
    return rauq_score(-or_uniform(case, -case.clean.log_probs), case.get(_ANSWER_ATTENTION).own, alpha)


@built_in(probe="linear", streams=True)
def lookback_lens(case: Case) -> Signals:
    """Lookback Lens: a probe on each head's share of attention on the prompt. It reads the answer again."""
    on_prompt = case.get(_ANSWER_ATTENTION).on_prompt
    each_old = on_prompt / max(1, len(case.prompt.ids) - 1)
    each_new = (1 - on_prompt).clamp_min(0) / torch.arange(1, on_prompt.shape[-1] + 1)
    return Signals(features=(each_old / (each_old + each_new)).mean(-1).flatten())
