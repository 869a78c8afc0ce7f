"""A faster forward pass for Llama-like models: the model's own modules, around fused attention.

The bridge always computes eager attention and costs about a millisecond a layer. This pass calls the hooks that
tracing and FLUE use, under their TransformerLens names, and no others. `Model` takes it only when it has given the
bridge's result on this very model, and the user has no hook of their own on it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from mechuq.hooks import MODULES, Hook, hook_name
from mechuq.model.lens import Lens, Resid, hugging_face_model
from mechuq.model.past import Continuation, Heads, KeysValues, join
from mechuq.model.projection import Projection

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_SITES = ("embed", "resid_pre", "z", "attn_out", "mlp_out", "resid_post")
# Up to this many queries a row, copying the shared keys and values for each row costs more than attending to them.
_FEW_QUERIES = 32
# Queries go in blocks, which skip the keys after their last query and keep the mask small.
_CPU_BLOCK, _GPU_BLOCK = 256, 1024

# Query heads that share a key head lie end to end. With `enable_gqa` and a mask, CUDA would store the whole pattern.
Mask = Float[Tensor, "#batch 1 group*query key"]
Mixed = Float[Tensor, "batch pos head d_head"]


class Fused:
    def __init__(self, lens: Lens) -> None:
        inner = hugging_face_model(lens)
        self.embed, self.rotary = _bare(inner.model.embed_tokens), _bare(inner.model.rotary_emb)
        self.blocks = [_Block(layer, inner.config) for layer in inner.model.layers]
        self.final_norm, self.unembed = _bare(inner.model.norm), _projection(inner.lm_head)
        self.group = inner.config.num_attention_heads // inner.config.num_key_value_heads
        self.hook_names = {hook_name(site, layer) for layer in range(len(self.blocks)) for site in _SITES}

    @staticmethod
    def suits(lens: Lens) -> bool:
        inner = hugging_face_model(lens)
        return (
            inner is not None
            and inner.config.model_type in ARCHITECTURES
            and not any(parameter.is_meta for parameter in inner.parameters())  # offloaded
        )

    def final_states(
        self, ids: Int[Tensor, "batch pos"], hooks: Sequence[Hook], past: Continuation, last: int, first_layer: int = 0
    ) -> Resid:
        """The last layer's `resid_post` at the `last` positions, which are all that this layer computes."""
        functions = defaultdict(list)
        for name, function in hooks:
            functions[name].append(function)

        def fire(site: str, layer: int, value: Tensor) -> Tensor:
            name = hook_name(site, layer)
            for function in functions.get(name, ()):
                result = function(value, hook=SimpleNamespace(name=name, layer=lambda: layer, ctx={}))
                value = value if result is None else result
            return value

        resid = fire("embed", 0, self.embed(ids))
        real = past.past.real(ids.shape[1], resid.device)
        cos, sin = self.rotary(resid, real.cumsum(-1)[:, past.past.length :] - 1)
        mask_for = cache(lambda window, device, count: _mask(real.to(device), count, self.group, window, cos.dtype))
        for layer, block in enumerate(self.blocks[first_layer:], first_layer):
            resid = fire("resid_pre", layer, resid.to(block.device))
            cos, sin = cos.to(block.device), sin.to(block.device)
            wanted = last if block is self.blocks[-1] else ids.shape[1]
            queries, keys, values = block.project(resid, cos, sin, wanted)
            masks = partial(mask_for, block.window, block.device)
            z = fire("z", layer, _attend(queries, *past.split(layer, (keys, values)), masks, block.scale))
            resid = _add(resid[:, -wanted:], fire("attn_out", layer, block.out(z.flatten(2))))
            resid = _add(resid, fire("mlp_out", layer, block.mlp(resid)))
            resid = fire("resid_post", layer, resid)
        return resid

    def readout(self, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
        return self.unembed(self.final_norm(resid.to(self.final_norm.weight.device)))


def late_fork(clean: Mapping[str, Tensor], layers: Iterable[int], positions: slice) -> list[Hook]:
    """As `hooks.fork` of attention and the MLP, for this pass alone.

    A branch joins after the module that it restores, and so does not compute what would be overwritten.
    """

    def branch(output: Resid, hook: Any) -> Resid:
        forked = torch.cat([output, output[:1]])
        forked[-1, positions] = clean[hook.name][0, -output.shape[1] :][positions].to(output)
        return forked

    return [(hook_name(site, layer), branch) for layer in layers for site in MODULES]


def _add(resid: Resid, output: Resid) -> Resid:
    """A row that `late_fork` has added continues from row 0."""
    return (resid if len(output) == len(resid) else torch.cat([resid, resid[:1]])) + output


class _Block:
    """The modules of one layer, out of their bridges."""

    def __init__(self, layer: Any, config: Any) -> None:
        layer = _bare(layer)
        attention, mlp = _bare(layer.self_attn), _bare(layer.mlp)
        self.attention_norm, self.mlp_norm = _bare(layer.input_layernorm), _bare(layer.post_attention_layernorm)
        self.query, self.key, self.value, self.out = (_projection(getattr(attention, f"{x}_proj")) for x in "qkvo")
        self.query_norm, self.key_norm = (_bare(getattr(attention, f"{name}_norm", nn.Identity())) for name in "qk")
        self.gate, self.up, self.down = map(_projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self.activation, self.d_head, self.scale = mlp.act_fn, attention.head_dim, attention.scaling
        self.window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)

    @property
    def device(self) -> torch.device:
        return self.attention_norm.weight.device

    def project(self, resid: Resid, cos: Tensor, sin: Tensor, last: int) -> tuple[Heads, ...]:
        """The queries of the `last` positions, and all keys and values."""
        normed, heads = self.attention_norm(resid), (-1, self.d_head)
        queries = self.query_norm(self.query(normed[:, -last:]).unflatten(-1, heads))
        keys, values = self.key_norm(self.key(normed).unflatten(-1, heads)), self.value(normed).unflatten(-1, heads)
        queries, keys = _rotate(queries, cos[:, -last:], sin[:, -last:]), _rotate(keys, cos, sin)
        return queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)

    def mlp(self, resid: Resid) -> Resid:
        normed = self.mlp_norm(resid)
        return self.down(self.activation(self.gate(normed)).mul_(self.up(normed)))


def _bare(module: Any) -> Any:
    return getattr(module, "original_component", module)


def _projection(module: Any) -> Projection:
    return Projection(_bare(module))


def _rotate(x: Float[Tensor, "batch pos head d_head"], cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    if x.requires_grad:  # autograd would copy the whole tensor for each write to a part of it
        return x * cos[:, :, None] + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin[:, :, None]
    rotated = x * cos[:, :, None]
    rotated[..., :half].addcmul_(x[..., half:], sin[:, :, None, :half], value=-1)
    rotated[..., half:].addcmul_(x[..., :half], sin[:, :, None, half:])
    return rotated


def _mask(real: Bool[Tensor, "#batch key"], queries: int, group: int, window: int | None, dtype: torch.dtype) -> Mask:
    """For the last `queries` positions. Without padding, its last columns serve any earlier block of that size."""
    positions = real.cumsum(-1, dtype=torch.int32)
    distance = positions[:, -queries:, None] - positions[:, None]
    hidden = (distance < 0) | (distance >= (window or real.shape[1])) | ~real[:, None]
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf).repeat(1, group, 1)[:, None]


def _attend(
    queries: Heads, shared: KeysValues | None, own: KeysValues, masks: Callable[[int], Mask], scale: float
) -> Mixed:
    count, key_heads = queries.shape[2], own[0].shape[1]

    def folded(block: Heads) -> Heads:
        return rearrange(block, "b (h g) q d -> b h (g q) d", h=key_heads)

    def unfolded(z: Heads) -> Mixed:
        return rearrange(z, "b h (g q) d -> b q (h g) d", g=queries.shape[1] // key_heads)

    if shared is not None and count <= _FEW_QUERIES:
        return unfolded(_attend_in_place(folded(queries) * scale, shared, own, masks(count)))
    keys, values = join(shared, own)
    seen, blocks = keys.shape[2] - count, []
    for block in queries.split(_CPU_BLOCK if queries.is_cpu else _GPU_BLOCK, dim=2):
        seen += block.shape[2]
        mask = masks(block.shape[2])[..., -seen:].contiguous()
        z = scaled_dot_product_attention(folded(block), keys[:, :, :seen], values[:, :, :seen], mask, scale=scale)
        blocks.append(unfolded(z))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


def _attend_in_place(queries: Heads, shared: KeysValues, own: KeysValues, mask: Mask) -> Heads:
    """Attention that reads the shared keys and values where they lie, for all rows in one product."""
    (shared_keys, shared_values), (own_keys, own_values) = shared, own
    to_shared, to_own = torch.einsum("bhqd,hkd->bhqk", queries, shared_keys[0]), queries @ own_keys.mT
    pattern = torch.cat([to_shared, to_own], dim=-1).add_(mask).softmax(-1, dtype=torch.float32).to(queries.dtype)
    on_shared, on_own = pattern.split([to_shared.shape[-1], to_own.shape[-1]], dim=-1)
    return torch.einsum("bhqk,hkd->bhqd", on_shared, shared_values[0]) + on_own @ own_values
