"""Methods that read attention patterns.

LLM-Check, ICR and LapEigvals share one more pass over the prompt and the answer. RAUQ and Lookback Lens share one
over the answer alone. Neither pass keeps a whole pattern. Of a hybrid, they use the layers that have patterns.

Attention to a sink counts for no token.

- `llm_check` reads the prompt too, unless `answer_only`.
- `icr` takes the `top_k` of all earlier positions, and all heads. Its authors' code masks the prompt.
- `lap_eigvals` takes the whole prompt and answer.
- `rauq` is as lm-polygraph computes it. A token's confidence is `alpha` times its probability, plus the rest times the
  last token's confidence and the attention on that token, from the layer's head that attends to it most. The score is 1
  minus the mean log confidence, in the worst layer of the middle third.
- `lookback_lens` takes a head's mean attention to a prompt token, as a share of that plus its mean attention to a new
  token, averaged over the answer. The prompt's last token counts as new.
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
from mechuq.engine.cache import common_length, with_room
from mechuq.engine.case import Case, Need
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.rows import Pattern
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in
from mechuq.methods.sampling import log_volume
from mechuq.model.device import send, stack_on_cpu

# The slow path holds a score for each head, query and key. So queries go in blocks.
_BLOCK = 512
_STATE_BYTES = 2**29  # of the hidden states that a batch leaves on the CPU for its waiting cases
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

    def after(self, before: "AttentionStats | None") -> "AttentionStats":
        """Those of the whole sequence, if these are of the tokens that follow `before`."""
        if before is None:
            return self
        states, own = torch.cat([before.states, self.states], dim=1), torch.cat([before.own, self.own], dim=-1)
        received = self.received + pad(before.received, (0, self.own.shape[-1]))
        return AttentionStats(states, own, received, self.last_attention, self.past)


class Unread(NamedTuple):
    """A sequence whose `last` tokens are the answer. `before` has the stats of a prefix, which is not run again."""

    ids: Int[Tensor, " pos"]
    last: int = 0
    before: AttentionStats | None = None

    @property
    def past(self) -> Past:
        return self.before.past if self.before else NO_PAST


Parts = tuple[AttentionStats, AttentionStats | None]  # those of a sequence's last tokens, and of all before them


@torch.no_grad()
def attention_stats(model: Model, sequences: Sequence[Unread], keep: bool = False) -> list[Parts]:
    """The parts are left apart, so that a batch holds its prefix once. With `keep`, others can continue from them."""
    sequences = [_up_to_the_last_block(model, one) for one in sequences] if shares_prefixes(model) else sequences
    return list(zip(_read(model, sequences, keep), (one.before for one in sequences), strict=True))


def _up_to_the_last_block(model: Model, sequence: Unread) -> Unread:
    ids, last, before = sequence
    for end in range(sequence.past.length + _BLOCK, len(ids) - last, _BLOCK):
        before = _read(model, [Unread(ids[:end], 0, before)], keep=True)[0].after(before)
    return Unread(ids, last, before)


def _read(model: Model, sequences: Sequence[Unread], keep: bool) -> list[AttentionStats]:
    room = sum(len(one.ids) - one.past.length for one in sequences) if keep else 0
    cache, pasts = with_room([one.past for one in sequences], room)
    rows = []
    for (ids, last, _), past in zip(sequences, pasts, strict=True):
        new, summary = ids[past.length :], partial(_summarise, length=len(ids), last=last)
        after = cache.extend(past, len(new)) if keep else None
        rows.append(Row(new, past, after, last=len(new), summary=summary, prompt_length=len(ids) - last))
    found = []
    for row, output in zip(rows, forward(model, rows, Record(sites=["resid_pre"])), strict=True):
        states = torch.cat([output.by_site["resid_pre"], output.final[None]]).float().cpu()
        own, received, last_attention = output.stacked_summaries()
        found.append(AttentionStats(states, own, received, last_attention, row.after or NO_PAST))
    return found


def _summarise(patterns: Iterable[Pattern], length: int, last: int) -> list[Tensor]:
    own, received, last_rows = [], torch.zeros(()), []
    for some in patterns:
        queries, keys = some.shape[1:]
        own.append(some.diagonal(keys - queries, 1, 2).clone())
        received = received + pad(some.sum(1), (0, length - keys))
        last_rows.append(pad(some[:, max(0, length - last - keys + queries) :].mean(0), (0, length - keys)))
    return [torch.cat(own, dim=1), received, torch.cat(last_rows)]


def _stats_of_prefix(session: Session, ids: Int[Tensor, " pos"]) -> AttentionStats | None:
    """Only one is kept, since a file of chats may have a different one in every example."""
    if not (len(ids) and shares_prefixes(session.model)):
        return None
    latest: dict[str, Any] = session.once("attention stats of the prefix", dict)
    if "ids" not in latest or not torch.equal(latest["ids"], ids):
        [(own, before)] = attention_stats(session.model, [Unread(ids)], keep=True)
        latest |= {"ids": ids, "stats": own.after(before)}
    return latest["stats"]


def _attention_layers(case: Case) -> list[int]:
    """Those with patterns. In a hybrid, the others have linear attention or a convolution."""
    if not (layers := case.model.layers_with("pattern")):
        raise MechuqError(f"{case.method} reads attention patterns, which {case.model.name} does not show.")
    return list(layers)


def _stats_of(case: Case) -> AttentionStats:
    _attention_layers(case)
    model = case.model

    def shared(one: Case) -> int:
        return min(case.prompt.query_start, one.prompt.query_start, common_length(case.prompt.ids, one.prompt.ids))

    def work(cases: Sequence[Case]) -> list[Parts]:
        before = _stats_of_prefix(case.session, case.prompt.ids[: min(map(shared, cases))])
        return attention_stats(model, [Unread(one.ids, len(one.answer.ids), before) for one in cases])

    need = Need(
        "parts of attention stats",
        work,
        after=["prompt", "answer"],
        applies=lambda one: len(one.ids) <= model.window,
        size=lambda one: len(one.ids) - shared(one),
        most=_STATE_BYTES / (model.n_layers * model.d_model * torch.float32.itemsize),
    )
    return case.share("attention stats", lambda: AttentionStats.after(*case.get(need)))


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
    states, self_attention = found.states[1:, first:][_attention_layers(case)], found.self_attention[:, first:]
    return Signals(features=llm_check_scores(states, self_attention, case.model.device))


def icr_scores(
    states: Float[Tensor, "layer+1 pos d_model"],
    attention: Float[Tensor, "attending last pos"],
    top_k: int = 20,
    layers: Sequence[int] | None = None,
) -> Float[Tensor, "attending last"]:
    """How far each update's alignment with earlier states is from its attention to them (Zhang et al., 2025).

    `layers` are those that have attention, if not all do.
    """
    own = torch.tensor(layers or range(len(attention)))
    total, last = states.shape[1], attention.shape[1]
    scores = torch.zeros(attention.shape[:2])
    for index, position in enumerate(range(total - last, total)):
        weights, sources = attention[:, index, : position + 1].topk(min(top_k, position + 1))
        update = states[own + 1, position] - states[own, position]
        attended = states[own[:, None], sources]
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
    scores = icr_scores(found.states, found.last_attention, top_k, _attention_layers(case))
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
    """At each position that predicts an answer token: the attention on itself, on all before the first of them,
    and on the rest. With a sink, the last two do not add up to one.
    """

    own: Float[Tensor, "layer head token"]
    on_prompt: Float[Tensor, "layer head token"]
    on_answer: Float[Tensor, "layer head token"]


def _self_and_prompt(patterns: Iterable[Pattern], first: int) -> list[Tensor]:
    """The diagonal is copied, since a view of it would keep every chunk of the pattern in memory."""
    chunks = [
        (
            some.diagonal(some.shape[2] - some.shape[1], 1, 2).clone(),
            some[..., :first].sum(-1),
            some[..., first:].sum(-1),
        )
        for some in patterns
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


def _attention_of_answer(case: Case) -> AnswerAttention:
    _attention_layers(case)
    return case.get(_ANSWER_ATTENTION)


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
    return rauq_score(-or_uniform(case, -case.clean.log_probs), _attention_of_answer(case).own, alpha)


@built_in(probe="linear", streams=True)
def lookback_lens(case: Case) -> Signals:
    """Lookback Lens: a probe on each head's share of attention on the prompt. It reads the answer again."""
    _, on_prompt, on_answer = _attention_of_answer(case)
    each_old = on_prompt / max(1, len(case.prompt.ids) - 1)
    each_new = on_answer / torch.arange(1, on_prompt.shape[-1] + 1)
    return Signals(features=(each_old / (each_old + each_new)).mean(-1).flatten())
