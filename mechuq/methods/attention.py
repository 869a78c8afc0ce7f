"""Scores from attention patterns and the states of every token: LLM-Check and ICR."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import hooks
from mechuq.engine import NO_PAST, Past
from mechuq.errors import MechuqError
from mechuq.hooks import hook_name
from mechuq.methods.volume import log_volume_on_device
from mechuq.model import Model
from mechuq.model.devices import send, stack_on_cpu

# Patterns need eager attention, which holds a score for each head, query and key. So queries go in blocks.
_BLOCK = 512
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Inspection:
    """What eager attention shows of a sequence.

    Attributes:
        states: The stream before the first layer, and after each.
        self_attention: The log of each position's attention to itself, summed over heads.
        last_attention: The attention of the last positions, averaged over heads.
        past: The keys and values, to continue from.
    """

    states: Float[Tensor, "layer+1 pos d_model"]
    self_attention: Float[Tensor, "layer pos"]
    last_attention: Float[Tensor, "layer last pos"]
    past: Past


@torch.no_grad()
def inspect(model: Model, ids: Int[Tensor, " pos"], last: int, before: Inspection | None = None) -> Inspection:
    """Inspect a sequence. `before` is the inspection of a prefix, which is then not run again."""
    if not model.has_site("pattern"):
        raise MechuqError(f"{model.name} does not show its attention patterns.")
    if model.shortcuts.cache and not model.has_user_hooks:
        for end in range((before.past.length if before else 0) + _BLOCK, len(ids) - last, _BLOCK):
            before = _extend(model, ids[:end], 0, before)
    return _extend(model, ids, last, before)


def _extend(model: Model, ids: Int[Tensor, " pos"], last: int, before: Inspection | None) -> Inspection:
    past, layers = NO_PAST if before is None else before.past, range(model.n_layers)
    seen: dict[str, Tensor] = {}
    own: dict[int, Tensor] = {}
    rows: dict[int, Tensor] = {}

    def summarise(pattern: Float[Tensor, "1 head query key"], hook: object, layer: int) -> None:
        diagonal = pattern[0].diagonal(past.length, -2, -1).float()
        own[layer] = diagonal.clamp_min(torch.finfo().tiny).log().sum(0)
        rows[layer] = pattern[0, :, pattern.shape[2] - last :].float().mean(0)

    watch = hooks.record(seen, [0], ["resid_pre"]) + hooks.record(seen, layers, ["resid_post"])
    watch += [(hook_name("pattern", layer), partial(summarise, layer=layer)) for layer in layers]
    _, after = model.advance(ids, watch, past)
    states, self_attention = stack_on_cpu(seen.values())[:, 0], stack_on_cpu(own.values())
    if before is not None and past.length:
        states = torch.cat([before.states, states], dim=1)
        self_attention = torch.cat([before.self_attention, self_attention], dim=1)
    return Inspection(states, self_attention, stack_on_cpu(rows.values()), after)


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
