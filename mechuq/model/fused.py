"""A faster forward pass for Llama-like models: the model's own modules, around fused attention.

The bridge always computes eager attention and costs about a millisecond a layer. This pass calls the hooks that
tracing and FLUE use, under their TransformerLens names, and no others. `Model` takes it only when it has given the
bridge's result on this very model, and the user has no hook of their own on it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from mechuq.hooks import Hook, hook_name
from mechuq.model.lens import Lens, Resid, hugging_face_model
from mechuq.model.past import Continuation, Heads, KeysValues, join

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
_SITES = ("embed", "resid_pre", "z", "attn_out", "mlp_out", "resid_post")
# Up to this many queries a row, copying the shared keys and values for each row costs more than attending to them.
_FEW_QUERIES = 32

Mask = Float[Tensor, "query key"]


class Fused:
    def __init__(self, lens: Lens) -> None:
        inner = hugging_face_model(lens)
        self.embed, self.rotary = _bare(inner.model.embed_tokens), _bare(inner.model.rotary_emb)
        self.blocks = [_Block(layer, inner.config) for layer in inner.model.layers]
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
        positions = torch.arange(past.past.length + ids.shape[1], device=resid.device)
        cos, sin = self.rotary(resid, positions[None, past.past.length :])
        mask_for = cache(lambda window, device: _mask(positions.to(device), ids.shape[1], window, cos.dtype))
        for layer, block in enumerate(self.blocks[first_layer:], first_layer):
            resid = fire("resid_pre", layer, resid.to(block.device))
            wanted = last if block is self.blocks[-1] else ids.shape[1]
            queries, keys, values = block.project(resid, cos.to(block.device), sin.to(block.device))
            shared, own = past.split(layer, (keys, values))
            mask = mask_for(block.window, block.device)[-wanted:]
            z = fire("z", layer, _attend(queries[:, :, -wanted:], shared, own, mask, block.scale))
            resid = resid[:, -wanted:] + fire("attn_out", layer, block.out(z.flatten(2)))
            resid = resid + fire("mlp_out", layer, block.mlp(resid))
            resid = fire("resid_post", layer, resid)
        return resid


class _Block:
    """The modules of one layer, out of their bridges."""

    def __init__(self, layer: Any, config: Any) -> None:
        layer = _bare(layer)
        attention, mlp = _bare(layer.self_attn), _bare(layer.mlp)
        self.attention_norm, self.mlp_norm = _bare(layer.input_layernorm), _bare(layer.post_attention_layernorm)
        self.query, self.key, self.value, self.out = (_bare(getattr(attention, f"{name}_proj")) for name in "qkvo")
        self.query_norm, self.key_norm = (_bare(getattr(attention, f"{name}_norm", nn.Identity())) for name in "qk")
        self.gate, self.up, self.down = _bare(mlp.gate_proj), _bare(mlp.up_proj), _bare(mlp.down_proj)
        self.activation, self.d_head, self.scale = mlp.act_fn, attention.head_dim, attention.scaling
        self.window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)

    @property
    def device(self) -> torch.device:
        return self.attention_norm.weight.device

    def project(self, resid: Resid, cos: Tensor, sin: Tensor) -> tuple[Heads, ...]:
        normed = self.attention_norm(resid)
        queries, keys, values = (
            projection(normed).unflatten(-1, (-1, self.d_head)) for projection in (self.query, self.key, self.value)
        )
        queries, keys = (_rotate(x, cos, sin) for x in (self.query_norm(queries), self.key_norm(keys)))
        return queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)

    def mlp(self, resid: Resid) -> Resid:
        normed = self.mlp_norm(resid)
        return self.down(self.activation(self.gate(normed)).mul_(self.up(normed)))


def _bare(module: Any) -> Any:
    return getattr(module, "original_component", module)


def _rotate(x: Float[Tensor, "batch pos head d_head"], cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    rotated = x * cos[:, :, None]
    rotated[..., :half].addcmul_(x[..., half:], sin[:, :, None, :half], value=-1)
    rotated[..., half:].addcmul_(x[..., :half], sin[:, :, None, half:])
    return rotated


def _mask(positions: Int[Tensor, " key"], queries: int, window: int | None, dtype: torch.dtype) -> Mask:
    distance = positions[-queries:, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(positions)))
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend(
    queries: Heads, shared: KeysValues | None, own: KeysValues, mask: Mask, scale: float
) -> Float[Tensor, "batch pos head d_head"]:
    if shared is not None and queries.shape[2] <= _FEW_QUERIES:
        return _attend_in_place(queries, shared, own, mask, scale)
    z = scaled_dot_product_attention(queries, *join(shared, own), attn_mask=mask, scale=scale, enable_gqa=True)
    return z.transpose(1, 2)


def _attend_in_place(
    queries: Heads, shared: KeysValues, own: KeysValues, mask: Mask, scale: float
) -> Float[Tensor, "batch pos head d_head"]:
    """Attention that reads the shared keys and values where they lie, for all rows in one product."""
    (shared_keys, shared_values), (own_keys, own_values) = shared, own
    queries = (queries * scale).unflatten(1, (own_keys.shape[1], -1))  # batch, key head, its query heads, pos, d
    to_shared = torch.einsum("bhgqd,hkd->bhgqk", queries, shared_keys[0])
    to_own = torch.einsum("bhgqd,bhkd->bhgqk", queries, own_keys)
    pattern = (torch.cat([to_shared, to_own], dim=-1) + mask).softmax(-1, dtype=torch.float32).to(queries.dtype)
    on_shared, on_own = pattern.split([to_shared.shape[-1], to_own.shape[-1]], dim=-1)
    z = torch.einsum("bhgqk,hkd->bhgqd", on_shared, shared_values[0])
    return rearrange(z + torch.einsum("bhgqk,bhkd->bhgqd", on_own, own_values), "b h g q d -> b q (h g) d")
