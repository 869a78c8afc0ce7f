"""The way from a head or a neuron to the logits, which is linear once each norm's scale is held.

Weights are read as they are, with nothing folded, and a norm is known by what it does. All results are in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechuq.model.architectures import bare
from mechuq.model.lens import hugging_face_model
from mechuq.model.network import Network
from mechuq.model.precision import activation_dtype

Vectors = Float[Tensor, "row d_model"]
Units = Float[Tensor, "row unit"]  # a layer's neurons, or its heads' outputs end to end
_WIDENED_AT_ONCE = 2**24
_ABOVE_EPSILON = 128.0  # whose square fits float16


def _called(model: Network, module: nn.Module, rows: Float[Tensor, "row d_in"]) -> Float[Tensor, "row d_out"]:
    weight = next(module.parameters(), rows)  # OLMo's norms have none
    device = model.device if weight.is_meta else weight.device
    return module(rows[None].to(device, activation_dtype(model.dtype)))[0].to(model.device).float()


class Norm:
    """A LayerNorm or an RMSNorm: `gain * centred(x) / scale(x) + bias`."""

    def __init__(self, model: Network, module: nn.Module) -> None:
        self.model, self.module = model, module
        signs = 1.0 - 2 * (torch.arange(model.d_model, device=model.device) % 2)
        self.bias, level, uneven = self(_ABOVE_EPSILON * torch.stack([0 * signs, signs.abs(), signs]))
        self.centres = bool((level - self.bias).norm() < (uneven - self.bias).norm() / 2)
        self.gain = (uneven - self.bias) * signs

    def __call__(self, x: Vectors) -> Vectors:
        return _called(self.model, self.module, x)

    def centred(self, x: Vectors) -> Vectors:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def inverse_scale(self, x: Vectors) -> Float[Tensor, "row 1"]:
        unscaled = self.gain * self.centred(x)
        return ((self(x) - self.bias) * unscaled).sum(-1, True) / unscaled.square().sum(-1, True).clamp_min(1e-30)

    def held(self, x: Vectors, at: Vectors) -> Vectors:
        """Its output for `x`, at the scale that it has for another input."""
        return self.gain * self.centred(x) * self.inverse_scale(at) + self.bias

    def back(self, directions: Vectors, at: Vectors) -> Vectors:
        """The directions of its input that read as these of its output do, at the scale that it has for `at`."""
        return self.centred(self.gain * directions) * self.inverse_scale(at)


@dataclass(frozen=True)
class Affine:
    """A linear layer. Its `weight` is the model's own tensor where that is a plain one, and so may have 16 bits."""

    weight: Float[Tensor, "d_out d_in"]
    bias: Float[Tensor, " d_out"]

    @classmethod
    def of(cls, model: Network, module: Any, d_in: int) -> "Affine":
        """One that is quantised, adapted or offloaded is measured, on each unit vector."""
        inner, bias = bare(module), _called(model, module, torch.zeros(1, d_in))[0]
        if isinstance(inner, nn.Linear | Conv1D) and type(inner.weight) is nn.Parameter and not inner.weight.is_meta:
            return cls(inner.weight.T if isinstance(inner, Conv1D) else inner.weight, bias)
        return cls((_called(model, module, torch.eye(d_in)) - bias).T, bias)

    def parts(self) -> Iterator[Float[Tensor, "some d_in"]]:
        """The weight, some rows at a time: in float32, an unembedding can take several gigabytes."""
        return (part.to(self.bias) for part in self.weight.split(self._rows))

    def __call__(self, x: Float[Tensor, "row d_in"]) -> Float[Tensor, "row d_out"]:
        return torch.cat([x @ part.T for part in self.parts()], dim=1) + self.bias

    def back(self, directions: Float[Tensor, "row d_out"]) -> Float[Tensor, "row d_in"]:
        pairs = zip(directions.split(self._rows, dim=1), self.parts(), strict=True)
        return torch.stack([some @ part for some, part in pairs]).sum(0)

    @property
    def _rows(self) -> int:
        return max(1, _WIDENED_AT_ONCE // self.weight.shape[1])


@dataclass(frozen=True)
class Writer:
    """How a layer's heads or neurons become its `attn_out` or `mlp_out`: a projection, any post-norm, and a factor."""

    projection: Affine
    norm: Norm | None
    multiplier: float

    @classmethod
    def of(cls, model: Network, site: str, layer: int, units: int) -> "Writer":
        """The site is "z" or "post"."""
        block = model.lens.blocks[layer]
        module, norm = (block.attn, "ln1") if site == "z" else (block.mlp, "ln2")
        # TransformerLens 3 gives OLMo 2's post-norms the names of pre-norms.
        is_misnamed = str(getattr(block._modules.get("ln1"), "name", "")).startswith("post_")
        norm += "" if is_misnamed else "_post"
        if hugging_face_model(model.lens) is None:
            weight, bias = (module.W_O.flatten(0, 1), module.b_O) if site == "z" else (module.W_out, module.b_out)
            projection = Affine(weight.T, bias.to(model.device).float())
        else:
            name = next(name for name in ("o", "out", "dense_out") if name in module._modules)
            projection = Affine.of(model, module._modules[name], units)
        after = Norm(model, block._modules[norm]) if norm in block._modules else None
        return cls(projection, after, getattr(block, "residual_contribution_scale", 1.0))

    def __call__(self, units: Units) -> Vectors:
        projected = self.projection(units)
        return self.multiplier * (self.norm(projected) if self.norm else projected)

    def back(self, directions: Vectors, at: Units) -> Units:
        """How far each unit moves the output along these directions, with the post-norm's scale held."""
        read = self.norm.back(directions, self.projection(at)) if self.norm else directions
        return self.multiplier * self.projection.back(read)


def unembedding(model: Network) -> Affine:
    unembed = model.lens.unembed
    if hugging_face_model(model.lens) is None:
        return Affine(unembed.W_U.T, unembed.b_U.to(model.device).float())
    return Affine.of(model, unembed, model.d_model)


def stream_factor(model: Network, layer: int) -> float:
    """By which a layer multiplies the whole stream at its end, as Gemma 4's do."""
    return float(getattr(bare(model.lens.blocks[layer]), "layer_scalar", 1.0))
