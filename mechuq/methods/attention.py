"""Scores from attention patterns and the states of every token: LLM-Check, ICR and LapEigvals."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechuq.engine import NO_PAST, Past, Record, Row, forward
from mechuq.engine.cache import copied
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.rows import Pattern
from mechuq.errors import MechuqError
from mechuq.methods.volume import log_volume_on_device
from mechuq.model import Model
from mechuq.model.devices import send, stack_on_cpu

# The slow path holds a score for each head, query and key. So queries go in blocks.
_BLOCK = 512
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Inspection:
    """What attention shows of a whole sequence.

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
def inspect(model: Model, ids: Int[Tensor, " pos"], last: int, before: Inspection | None = None) -> Inspection:
    """Inspect a sequence. `before` is the inspection of a prefix, which is then not run again."""
    if not model.has_site("pattern"):
        raise MechuqError(f"{model.name} does not show its attention patterns.")
    if shares_prefixes(model):
        for end in range((before.past.length if before else 0) + _BLOCK, len(ids) - last, _BLOCK):
            before = _extend(model, ids[:end], 0, before)
    return _extend(model, ids, last, before)


def _extend(model: Model, ids: Int[Tensor, " pos"], last: int, before: Inspection | None) -> Inspection:
    new = ids[before.past.length if before else 0 :]
    cache, [past] = copied([before.past if before else NO_PAST], len(new))
    after = cache.extend(past, len(new)) if model.shortcuts.cache else None
    row = Row(new, past, after, last=len(new), summary=partial(_summarise, length=len(ids), last=last))
    [output] = forward(model, [row], Record(sites=["resid_pre"]))
    states = torch.cat([output.by_site["resid_pre"], output.final[None]]).float().cpu()
    own, received, last_attention = output.stacked_summaries()
    if before is not None and past.length:
        states, own = torch.cat([before.states, states], dim=1), torch.cat([before.own, own], dim=-1)
        received = received + pad(before.received, (0, len(new)))
    return Inspection(states, own, received, last_attention, after or NO_PAST)


def _summarise(patterns: Iterable[Pattern], length: int, last: int) -> list[Tensor]:
    own, received, last_rows = [], torch.zeros(()), []
    for some in patterns:
        queries, keys = some.shape[1:]
        own.append(some.diagonal(keys - queries, 1, 2).clone())
        received = received + pad(some.sum(1), (0, length - keys))
        last_rows.append(pad(some[:, max(0, length - last - keys + queries) :].mean(0), (0, length - keys)))
    return [torch.cat(own, dim=1), received, torch.cat(last_rows)]


def laplacian_eigenvalues(found: Inspection, top_k: int) -> Float[Tensor, "layer head top_k"]:
    """The largest of each head (Binkowski et al., 2025). The Laplacian is triangular, so they are its diagonal."""
    diagonal = found.received / torch.arange(found.own.shape[-1], 0, -1) - found.own
    return pad(diagonal.sort(descending=True).values[..., :top_k], (0, max(0, top_k - diagonal.shape[-1])))


def llm_check(
    states: Float[Tensor, "layer pos d_model"], self_attention: Float[Tensor, "layer pos"], device: torch.device = _CPU
) -> Float[Tensor, "2 layer"]:
    """Each layer's attention score and hidden score (Sriramanan et al., 2024). The latter is factorised on `device`."""
    device = _CPU if device.type == "mps" else device  # which has no float64
    volumes = stack_on_cpu(log_volume_on_device(send(layer, device)) for layer in states)
    return torch.stack([-self_attention.mean(-1), volumes])


def icr(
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
