"""The fast path: a model's own blocks, without their bridges, on the tokens of many rows end to end.

The bridge computes eager attention on a padded batch, and costs about a millisecond a layer. These blocks share the
model's weights and code. Only their attention, their matrix products and the taps at their sites are ours.

No family is listed. A block can learn of other tokens only through its mask, its cache and the attention that it calls.
All three are ours here, and each fails on what it does not know. `self_test` then compares the sites with the bridge's.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

from mechuq.engine.attention import Attention, Scoring
from mechuq.engine.cache import Entries, KVCache
from mechuq.engine.projection import Projection, no_weight_gradients
from mechuq.engine.recurrence import mix
from mechuq.engine.rows import Packed, Row
from mechuq.engine.taps import Taps
from mechuq.hooks import hook_name
from mechuq.hooks.sites import PATTERNS
from mechuq.model import lens as lenses
from mechuq.model.architectures import (
    Reach,
    StandIn,
    are_apart,
    bare,
    config_for,
    decoder_of,
    is_adapted,
    joint_projections,
    layouts,
    owners,
    reaches,
    unwrapped,
)
from mechuq.model.device import device_of, send
from mechuq.model.lens import Lens, Resid
from mechuq.model.network import Network

_IMPLEMENTATION = "mechuq_packed"
_SITES = ("resid_pre", "q", "k", "v", "z", "attn_out", "resid_mid", "mlp.in", "post", "mlp_out", "resid_post")
# What blocks pass to attention that has no bearing on it here. The mask has the window, as it does in eager attention.
_WITHOUT_EFFECT = {"dropout", "position_ids", "sliding_window", "use_cache", "is_causal"}

_built: WeakKeyDictionary[Network, "Blocks"] = WeakKeyDictionary()


@dataclass
class Pass:
    """What the modules of one pass share.

    Attributes:
        calls: What the model would pass to each block beside its input, such as the rotary angles.
        shared: By kind of layer, the keys and values that Gemma 4's upper layers take from a lower one.
        layer: The one that is running, on `resid_pre`.
    """

    taps: Taps
    attention: Attention
    reaches: list[Reach | None]
    positions: Int[Tensor, " token"]
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    shared: dict[str, Entries] = field(default_factory=dict)
    layer: int | None = None
    resid_pre: Packed = field(init=False)


current: ContextVar[Pass] = ContextVar("pass")


def blocks_of(model: Network) -> "Blocks":
    if model not in _built:
        _built[model] = Blocks(model)
    return _built[model]


class Blocks:
    """Making one, or running it, raises an error for a model whose blocks need what the fast path lacks.

    Attributes:
        hook_names: Those of the hook points that it has.
        pattern_names: Those of the attention patterns and scores that it has too, for one row at a time.
        sites: Those that it has in every layer.
    """

    def __init__(self, model: Network) -> None:
        self.lens = lens = model.lens
        inner = lenses.hugging_face_model(lens)
        if not type(inner).__module__.startswith("transformers.") or any(x.is_meta for x in inner.parameters()):
            raise NotImplementedError("The fast path takes only models of transformers' own that are not offloaded.")
        self.config, self.reaches = config_for(lens, _IMPLEMENTATION), reaches(lens)
        self._substitutes: dict[nn.Module, nn.Module] = {}
        self._groups = 1
        for joint, parts in joint_projections(lens):
            groups = _groups(lens, joint, [*map(bare, parts)])
            self._groups = groups if len(parts) == 3 else self._groups
            if not is_adapted(joint):
                self._substitutes[joint] = _JointProjection(joint, [*map(bare, parts)], self._copy, groups)

        points, self._taps = lens.hook_dict, dict[str, nn.Module]()
        mixers = lenses.mixers(lens)
        for layer, block in enumerate(lens.blocks):
            if layer in mixers:
                self._substitutes[bare(mixers[layer])] = _Mixer(self._copy(mixers[layer]), layer)
            else:
                self._tap_heads(block, layer, model.sites.shapes)
            self._tap_modules(block, layer, points, model.sites.shapes)
        self.layers = [self._copy(block) for block in lens.blocks]
        reached = {module for block in self.layers for module in block.modules()}
        self.hook_names = {hook_name("embed"), *(name for name, tap in self._taps.items() if tap in reached)}
        layers = range(len(self.layers))
        self.hook_names |= {hook_name(site, layer) for site in ("resid_pre", "resid_post") for layer in layers}
        self.hook_names -= model.sites.refusals.keys()
        self.sites = ["embed", *(site for site in _SITES if {hook_name(site, i) for i in layers} <= self.hook_names)]
        self.pattern_names = {hook_name(site, layer) for site in PATTERNS for layer in model.layers_with(site)}
        self.pattern_names -= model.sites.read_only
        self.final_norm, self.unembed = self._copy(lens.ln_final), self._copy(lens.unembed)

        # The rest of the model embeds the tokens, and tells the stand-ins for its blocks what it would pass them.
        stand_in = StandIn(lambda *call: current.get().calls.append(call))
        self._substitutes |= {bare(block): stand_in for block in lens.blocks} | {bare(lens.ln_final): nn.Identity()}
        self._tap(lens.embed, TapAfter, "embed", 0, getattr(lens.embed, "_output_contribution_scale", 1.0))
        self.stem = self._copy(decoder_of(lens))

    def run(self, rows: Sequence[Row], taps: Taps, cache: KVCache, device: torch.device, recompute: bool) -> Packed:
        """The final `resid_post`. Rows come in the order of their first layers.

        With `recompute`, autograd keeps only each block's input, and runs the block again on the way back.
        """
        positions = send(np.concatenate([row.positions for row in rows]), device)
        state = Pass(taps, Attention(rows, cache), self.reaches, positions)
        ids = send(torch.cat([row.ids for row in rows]), device)
        options = {"position_ids": positions[None], "past_key_values": _NoCache(), "use_cache": True}
        embedded = _within(state, self.stem, ids[None], **options)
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
        device = next(self.final_norm.parameters(), resid).device  # OLMo's has no weights
        return lenses.capped(self.lens, self.unembed(self.final_norm(resid.to(device))))

    def _tap_heads(self, block: Any, layer: int, shapes: dict[str, tuple[int, ...]]) -> None:
        """After the projections to queries, keys and values, or after the joint one, and before that of the output."""
        projections = block.attn._modules
        if (name := hook_name("z", layer)) in shapes:
            self._tap(projections["o"], partial(TapMixedValues, shape=shapes[name]), "z", layer)
        for name in ["qkv"] if "qkv" in projections else "qkv":
            names = [hook_name(site, layer) for site in name]
            if name in projections and all(one in shapes for one in names):
                own = {site: shapes[hook_name(site, layer)] for site in name}
                tap = TapHeads(self._copy(projections[name]), layer, own, self._groups)
                self._substitutes[bare(projections[name])] = tap
                self._taps |= dict.fromkeys(names, tap)

    def _tap_modules(self, block: Any, layer: int, points: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
        """Where the bridge has its hook points. One that scales what the modules add keeps those points itself."""
        owner_of = owners(block)
        owner = {site: owner_of.get(points.get(hook_name(site, layer))) for site in ("post", "attn_out", "mlp_out")}
        if hook_name("post", layer) in shapes and owner["post"]:
            self._tap(owner["post"][0], TapBefore if owner["post"][1] == "hook_in" else TapAfter, "post", layer)
        if layer == len(self.lens.blocks) - 1:
            self._substitutes[bare(block.mlp)] = OnlyWhereRead(self._copy(block.mlp))
        scale = getattr(block, "residual_contribution_scale", 1.0)
        self._tap((owner["mlp_out"] or [block.mlp])[0], TapAfter, "mlp_out", layer, scale)
        if hook_name("mlp.in", layer) in points:
            self._tap(block.mlp, TapBefore, "mlp.in", layer)
        tap = self._tap((owner["attn_out"] or [block.attn])[0], TapAttention, "attn_out", layer, scale)
        if hook_name("resid_mid", layer) in points and not self.lens.cfg.parallel_attn_mlp:
            self._taps[hook_name("resid_mid", layer)] = tap

    def _tap(
        self, bridge: nn.Module, kind: Callable[..., "_Tap"], site: str, layer: int, scale: float = 1.0
    ) -> nn.Module:
        tap = kind(self._copy(bridge), site, layer, scale)
        self._substitutes[bare(bridge)] = self._taps[hook_name(site, layer)] = tap
        return tap

    def _step(self, layer: int, resid: Packed) -> Packed:
        state, block = current.get(), self.layers[layer]
        state.layer = layer
        state.resid_pre = resid = state.taps("resid_pre", layer, resid.to(device_of(block)))
        arguments, options = state.calls[layer]
        if len(resid) < state.taps.starts[-1] or resid.device != device_of(self.stem):
            arguments, options = _leading(state.calls[layer], resid)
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


def _leading(given: Any, resid: Packed) -> Any:
    """A block's arguments, for only the tokens of `resid` and on its device."""
    if isinstance(given, Tensor):
        return given[:, : len(resid)].to(resid.device)
    if type(given) is dict:
        return {name: _leading(value, resid) for name, value in given.items()}
    return tuple(_leading(value, resid) for value in given) if type(given) is tuple else given


def _groups(lens: Lens, joint: Any, parts: list[Any]) -> int:
    """Into how many runs of its parts a joint projection's outputs fall: one, or one for each head."""
    whole, last = (
        joint.weight.T if isinstance(getattr(joint, "base_layer", joint), Conv1D) else joint.weight,
        parts[-1].weight,
    )
    for layout in layouts(lens, [len(part.weight) for part in parts]):
        if torch.equal(whole[layout[-1][0]], last[0]):
            return len(last) // int((layout[-1] - layout[-1][0] == torch.arange(len(last))).sum())
    raise NotImplementedError("The bridge's parts are not those of the joint projection.")


class _NoCache:
    """What blocks get for a cache. One that keeps more than keys and values there, but in a `_Mixer`, fails."""

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, layer: int = 0) -> Int[Tensor, " token"]:
        """Llama 4 adds this to a count of its tokens, to scale queries by position. The sum is then their positions."""
        state = current.get()
        positions = state.positions
        if state.layer is not None:
            positions = positions[: len(state.resid_pre)].to(state.resid_pre.device)
        return positions - torch.arange(len(positions), device=positions.device)


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: None,
    scaling: float,
    softcap: float | None = None,
    s_aux: Float[Tensor, " head"] | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "1 token head d_head"], None]:
    """What transformers calls in place of its own attention."""
    state = current.get()
    layer = state.layer
    unknown = {name for name, value in others.items() if value is not None and value is not False} - _WITHOUT_EFFECT
    assert layer is not None
    if (reach := state.reaches[layer]) is None or attention_mask is not None or unknown:
        raise NotImplementedError(f"The fast path does not know this attention's mask, or its settings {unknown}.")
    queries, keys, values = (x[0].transpose(0, 1) for x in (queries, keys, values))
    only_last = layer == len(state.calls) - 1 and not state.taps.sees_every_token
    if getattr(module, "is_kv_shared_layer", False):
        entries = state.shared[module.layer_type].to(queries.device)
    else:
        entries = state.attention.entries(layer, keys, values)
    if getattr(module, "store_full_length_kv", False):
        state.shared[module.layer_type] = entries
    scoring = Scoring(scaling, reach, softcap, s_aux)
    attention, taps = state.attention, state.taps
    mixed, patterns = attention(queries, entries, scoring, only_last), {}
    for row, own in taps.at_patterns(layer).items():
        tokens = slice(*taps.starts[row : row + 2])
        mixed[tokens], pattern = attention.tapped(queries[tokens], entries, scoring, row, partial(own, layer=layer))
        if row in taps.summaries:
            patterns[row] = [pattern[-taps.rows[row].last :].transpose(0, 1)]
    taps.summarise(lambda row: patterns.get(row) or attention.patterns(queries, entries, scoring, row))
    return mixed[None], None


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


class _Mixer(nn.Module):
    """A hybrid's linear attention or convolution, which would take the packed rows for one sequence."""

    def __init__(self, module: nn.Module, layer: int) -> None:
        super().__init__()
        self.module, self.layer = module, layer

    def forward(self, hidden_states: Resid, **options: Any) -> Resid:
        state = current.get()
        return mix(self.module, self.layer, hidden_states[0], state.taps.rows, state.attention.cache)[None]


class _SiLUInPlace(nn.Module):
    """The input is a product that nothing else reads, and one of a layer's largest tensors."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(x, inplace=not x.requires_grad)


class _Tap(nn.Module):
    """The site holds `scale` times the activation, which is what the model goes on to add to the stream."""

    def __init__(self, module: nn.Module, site: str, layer: int, scale: float) -> None:
        super().__init__()
        self.module, self.site, self.layer, self.scale = module, site, layer, scale

    @property
    def weight(self) -> Any:
        return self.module.weight

    def tap(self, activation: Resid) -> Resid:
        """A mixture of experts may have dropped the axis of the batch."""
        if not self.is_touched():
            return activation
        packed = activation.flatten(0, -2)
        if self.scale == 1:
            return self.tapped(packed).view_as(activation)
        return activation + ((self.tapped(packed * self.scale) - packed * self.scale) / self.scale).view_as(activation)

    def is_touched(self) -> bool:
        return current.get().taps.touches(self.site, self.layer)

    def tapped(self, packed: Packed) -> Packed:
        return current.get().taps(self.site, self.layer, packed)


class TapBefore(_Tap):
    def forward(self, activation: Resid, *arguments: Any, **options: Any) -> Any:
        return self.module(self.tap(activation), *arguments, **options)


class TapMixedValues(TapBefore):
    """`z`, which is taken here since Qwen3.5 gates what its attention gives. `shape` is (heads, d_head)."""

    def __init__(self, module: nn.Module, site: str, layer: int, scale: float, shape: tuple[int, ...]) -> None:
        super().__init__(module, site, layer, scale)
        self.shape = shape

    def tapped(self, packed: Packed) -> Packed:
        return super().tapped(packed.unflatten(-1, self.shape)).flatten(1)


class TapAfter(_Tap):
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self.module(*arguments, **options)
        return (self.tap(output[0]), *output[1:]) if isinstance(output, tuple) else self.tap(output)


class TapAttention(TapAfter):
    """The block adds this to its input itself, so a change to `resid_mid` is made here."""

    def is_touched(self) -> bool:
        return super().is_touched() or current.get().taps.touches("resid_mid", self.layer)

    def tapped(self, packed: Packed) -> Packed:
        state, added = current.get(), super().tapped(packed)
        if not state.taps.touches("resid_mid", self.layer):
            return added
        return state.taps("resid_mid", self.layer, state.resid_pre + added) - state.resid_pre


class TapHeads(nn.Module):
    """After a projection whose output is `groups` runs of the sites' heads. `shapes` is (heads, d_head)."""

    def __init__(self, module: nn.Module, layer: int, shapes: dict[str, tuple[int, ...]], groups: int) -> None:
        super().__init__()
        self.module, self.layer, self.shapes, self.groups = module, layer, shapes, groups

    def forward(self, resid: Resid) -> Resid:
        taps, output = current.get().taps, self.module(resid)
        if not any(taps.touches(site, self.layer) for site in self.shapes):
            return output
        sizes = [heads * d_head // self.groups for heads, d_head in self.shapes.values()]
        parts = output[0].unflatten(-1, (self.groups, -1)).split(sizes, dim=2)
        tapped = [
            taps(site, self.layer, part.reshape(-1, *shape)).reshape_as(part)
            for (site, shape), part in zip(self.shapes.items(), parts, strict=True)
        ]
        return torch.cat(tapped, dim=2).view_as(output)


class OnlyWhereRead(nn.Module):
    """The last MLP, on only the tokens whose final states are wanted. No later layer reads the others."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, resid: Resid) -> Any:
        taps = current.get().taps
        if taps.sees_every_token:
            return self.module(resid)
        read = taps.last_index(resid.device)[: np.searchsorted(taps.last_tokens, resid.shape[1])]
        output = self.module(resid.index_select(1, read))
        own = (output[0] if isinstance(output, tuple) else output).view(1, -1, resid.shape[-1])
        whole = torch.zeros_like(resid).index_copy_(1, read, own.to(resid.dtype))
        return (whole, *output[1:]) if isinstance(output, tuple) else whole
