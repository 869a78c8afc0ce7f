"""The fast path: a model's own blocks, without their bridges, on the tokens of many rows end to end.

The bridge computes eager attention on a padded batch, and costs about a millisecond a layer. These blocks share the
model's weights and code. Only their attention, their matrix products and the taps at their sites are ours.
"""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

from mechuq.engine.attention import Attention, Scoring
from mechuq.engine.cache import KVCache
from mechuq.engine.projection import Projection, no_weight_gradients
from mechuq.engine.rows import Packed, Row
from mechuq.engine.taps import Taps
from mechuq.hooks import hook_name
from mechuq.model import lens as lenses
from mechuq.model.architectures import architecture_of, are_apart, bare, is_adapted, joint_projections, unwrapped
from mechuq.model.device import device_of, send
from mechuq.model.lens import Lens, Resid
from mechuq.model.network import Network

_IMPLEMENTATION = "mechuq_packed"
_SITES = ["embed", "resid_pre", "z", "attn_out", "mlp_out", "resid_post"]


_built: WeakKeyDictionary[Network, "Blocks"] = WeakKeyDictionary()


@dataclass
class Pass:
    """`calls` holds what the model would pass to each block beside its input, such as the rotary angles."""

    taps: Taps
    attention: Attention
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    resid_pre: Packed = field(init=False)


current: ContextVar[Pass] = ContextVar("pass")


def blocks_of(model: Network) -> "Blocks":
    if model not in _built:
        _built[model] = Blocks(model.lens)
    return _built[model]


class Blocks:
    def __init__(self, lens: Lens) -> None:
        inner, architecture = lenses.hugging_face_model(lens), architecture_of(lens)
        assert architecture is not None
        self.lens, self.config = lens, copy.deepcopy(inner.config.get_text_config())
        self.config._attn_implementation = _IMPLEMENTATION
        heads = lens.cfg.n_heads if architecture.qkv_by_head else 1
        self._substitutes: dict[nn.Module, nn.Module] = {}
        for joint, parts in joint_projections(lens):
            if not is_adapted(joint):
                self._substitutes[joint] = _JointProjection(joint, [*map(bare, parts)], self._copy, heads)
        by_head = self._tap_heads(heads)

        self.layers = [self._copy(block) for block in lens.blocks]
        has_heads = by_head <= {module for block in self.layers for module in block.modules()}
        has_middle = hook_name("resid_mid") in lens.hook_dict and not lens.cfg.parallel_attn_mlp
        optional = {"post": architecture.down, "q": has_heads, "k": has_heads, "v": has_heads, "resid_mid": has_middle}
        self.sites = [*_SITES, *(site for site, exists in optional.items() if exists)]
        self.hook_names = {hook_name(site, layer) for site in self.sites for layer in range(len(self.layers))}
        for layer, block in enumerate(self.layers):
            if architecture.down:
                _wrap(block.mlp, architecture.down, partial(TapBefore, site="post", layer=layer))
            if block is self.layers[-1]:
                _wrap(block, "mlp", OnlyWhereRead)
            _wrap(block, architecture.attn_out, partial(TapAttention, site="attn_out", layer=layer))
            _wrap(block, architecture.mlp_out, partial(TapAfter, site="mlp_out", layer=layer))
        self.final_norm, self.unembed = self._copy(lens.ln_final), self._copy(lens.unembed)

        # The rest of the model embeds the tokens, and tells the stand-ins for its blocks what it would pass them.
        self._substitutes |= {bare(block): _StandIn() for block in lens.blocks} | {bare(lens.ln_final): nn.Identity()}
        self._substitutes[bare(lens.embed)] = TapAfter(self._copy(lens.embed), "embed", 0)
        self.stem = self._copy(inner.get_decoder())

    def run(self, rows: Sequence[Row], taps: Taps, cache: KVCache, device: torch.device, recompute: bool) -> Packed:
        """The final `resid_post`. Rows come in the order of their first layers.

        With `recompute`, autograd keeps only each block's input, and runs the block again on the way back.
        """
        state = Pass(taps, Attention(rows, cache))
        ids = send(torch.cat([row.ids for row in rows]), device)
        positions = np.concatenate([np.arange(row.past.length, row.past.length + row.count) for row in rows])
        embedded = _within(state, self.stem, ids[None], position_ids=send(positions, device)[None], use_cache=False)
        resid = embedded.last_hidden_state[0, : sum(row.count for row in rows if not row.entry)]

        for layer in range(len(self.layers)):
            if len(resid):
                step = partial(_within, state, self._step, layer)
                resid = _recomputing(step, resid) if recompute else step(resid)
            if joining := [
                row.entry.resid.to(resid.device) for row in rows if row.entry and row.entry.layer == layer + 1
            ]:
                resid = torch.cat([resid, *joining])
        return resid

    def readout(self, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
        return lenses.capped(self.lens, self.unembed(self.final_norm(resid.to(device_of(self.final_norm)))))

    def _tap_heads(self, groups: int) -> set[nn.Module]:
        """Taps after the projections to queries, keys and values, or after the joint one."""
        cfg, taps = self.lens.cfg, set[nn.Module]()
        heads = {"q": cfg.n_heads} | dict.fromkeys("kv", cfg.n_key_value_heads or cfg.n_heads)
        for layer, block in enumerate(self.lens.blocks):
            for name in ["qkv"] if "qkv" in block.attn._modules else "qkv":
                projection, counts = block.attn._modules[name], {site: heads[site] for site in name}
                tap = TapHeads(self._copy(projection), layer, counts, groups, cfg.d_head)
                self._substitutes[bare(projection)] = tap
                taps.add(tap)
        return taps

    def _step(self, layer: int, resid: Packed) -> Packed:
        state, block = current.get(), self.layers[layer]
        state.resid_pre = resid = state.taps("resid_pre", layer, resid.to(device_of(block)))
        arguments, options = state.calls[layer]
        if len(resid) < state.taps.starts[-1] or resid.device != device_of(self.stem):
            arguments, options = tree_map_only(
                Tensor, lambda x: x[:, : len(resid)].to(resid.device), state.calls[layer]
            )
        return state.taps("resid_post", layer, block(resid[None], *arguments, **options)[0])

    def _copy(self, module: nn.Module) -> Any:
        return unwrapped(module, self.config, self._substitute)

    def _substitute(self, module: nn.Module) -> nn.Module | None:
        if module in self._substitutes:
            return self._substitutes[module]
        if type(module) in (nn.Linear, Conv1D):
            return Projection(module)
        if type(module) in (nn.SiLU, SiLUActivation):
            return _SiLUInPlace()
        if type(module) is NewGELUActivation:  # the same function, in one operation and not eight
            return nn.GELU("tanh")
        return nn.Identity() if isinstance(module, nn.Dropout) else None


def _within(state: Pass, function: Any, *arguments: Any, **options: Any) -> Any:
    token = current.set(state)
    try:
        return function(*arguments, **options)
    finally:
        current.reset(token)


def _recomputing(step: Callable[[Packed], Packed], resid: Packed) -> Packed:
    """A GPU runs the step again in a thread of its own, so both runs are told the same about the weights."""
    return checkpoint(
        step, resid, use_reentrant=False, context_fn=lambda: (no_weight_gradients(), no_weight_gradients())
    )


def _wrap(parent: nn.Module, name: str, wrapper: Any) -> None:
    setattr(parent, name, wrapper(getattr(parent, name)))


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "1 token head d_head"], None]:
    """What transformers calls in place of its own attention."""
    state, layer = current.get(), module.layer_idx
    queries, keys, values = (x[0].transpose(0, 1) for x in (queries, keys, values))
    only_last = layer == len(state.calls) - 1 and not state.taps.sees_every_token
    entries, scoring = state.attention.entries(layer, keys, values), Scoring(scaling, sliding_window, softcap)
    state.taps.summarise(partial(state.attention.patterns, queries, entries, scoring))
    return state.taps("z", layer, state.attention(queries, entries, scoring, only_last))[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)


class _JointProjection(nn.Module):
    """One product while the bridge's parts are views of the joint projection, and otherwise one for each part."""

    def __init__(self, joint: nn.Module, parts: list[nn.Module], fast: Callable[[Any], nn.Module], heads: int) -> None:
        super().__init__()
        self.joint, self.parts, self.heads = fast(joint), nn.ModuleList(map(fast, parts)), heads
        self.are_apart = partial(are_apart, joint, parts)

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        if not self.are_apart():
            return self.joint(x)
        return torch.cat([part(x).unflatten(-1, (self.heads, -1)) for part in self.parts], dim=-1).flatten(-2)


class _StandIn(nn.Module):
    def forward(self, resid: Resid, *arguments: Any, **options: Any) -> Resid:
        current.get().calls.append((arguments, options))
        return resid


class _SiLUInPlace(nn.Module):
    """The input is a product that nothing else reads, and one of a layer's largest tensors."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(x, inplace=not x.requires_grad)


class _Tap(nn.Module):
    def __init__(self, module: nn.Module, site: str, layer: int) -> None:
        super().__init__()
        self.module, self.site, self.layer = module, site, layer

    def tap(self, activation: Resid) -> Resid:
        return current.get().taps(self.site, self.layer, activation[0])[None]


class TapBefore(_Tap):
    def forward(self, activation: Resid) -> Resid:
        return self.module(self.tap(activation))


class TapAfter(_Tap):
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self.module(*arguments, **options)
        return (self.tap(output[0]), *output[1:]) if isinstance(output, tuple) else self.tap(output)


class TapAttention(TapAfter):
    """The block adds this to its input itself, so a change to `resid_mid` is made here."""

    def tap(self, activation: Resid) -> Resid:
        state, added = current.get(), super().tap(activation)
        if not state.taps.touches("resid_mid", self.layer):
            return added
        return (state.taps("resid_mid", self.layer, state.resid_pre + added[0]) - state.resid_pre)[None]


class TapHeads(nn.Module):
    """After a projection whose output is `groups` runs of the sites' heads. `counts` has each site's number of them."""

    def __init__(self, module: nn.Module, layer: int, counts: dict[str, int], groups: int, d_head: int) -> None:
        super().__init__()
        self.module, self.layer, self.counts, self.groups, self.d_head = module, layer, counts, groups, d_head

    def forward(self, resid: Resid) -> Resid:
        taps, output = current.get().taps, self.module(resid)
        if not any(taps.touches(site, self.layer) for site in self.counts):
            return output
        sizes = [count // self.groups for count in self.counts.values()]
        parts = output[0].unflatten(-1, (self.groups, -1, self.d_head)).split(sizes, dim=2)
        tapped = [
            taps(site, self.layer, part.flatten(1, 2)).reshape_as(part)
            for site, part in zip(self.counts, parts, strict=True)
        ]
        return torch.cat(tapped, dim=2).view_as(output)


class OnlyWhereRead(nn.Module):
    """The last MLP, on only the tokens whose final states are wanted. No later layer reads the others."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, resid: Resid) -> Resid:
        taps = current.get().taps
        if taps.sees_every_token:
            return self.module(resid)
        read = taps.last_index(resid.device)[: np.searchsorted(taps.last_tokens, resid.shape[1])]
        return torch.zeros_like(resid).index_copy_(1, read, self.module(resid.index_select(1, read)).to(resid.dtype))
