"""A linear layer of the fused pass, by the matrix product that is fastest for its size and processor."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import linear

# For so many rows, MKL multiplies up to twice as fast with the weights on the left.
_FEW_ROWS = range(4, 65)
# MKL, which torch uses for float32, leaves an AMD processor's AVX-512 idle. oneDNN does not, and is twice as fast.
MKL_IS_SLOW = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.cpu, "get_capabilities")  # an older torch does not name its processor
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)


class Projection:
    """Its weights stay out of autograd's graph, which then need not keep the inputs."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        is_plain = type(self.module) is nn.Linear and type(self.module.weight) is nn.Parameter
        if not is_plain or "forward" in vars(self.module):  # quantised, adapted or dispatched
            return self.module(x)
        weight, bias = self.module.weight.detach(), self.module.bias
        return product(x.to(weight.device).flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def product(
    rows: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "row d_out"]:
    if not rows.is_cpu or len(rows) < _FEW_ROWS.start or torch.is_autocast_enabled("cpu"):
        return linear(rows, weight, bias)
    if MKL_IS_SLOW and rows.dtype == torch.float32 and torch.backends.mkldnn.enabled:
        found = _OneDNN.apply(rows, weight)
    elif len(rows) in _FEW_ROWS:
        found = (weight @ rows.T).T.contiguous()
    else:
        return linear(rows, weight, bias)
    return found if bias is None else found + bias


class _OneDNN(torch.autograd.Function):
    """The product that `torch.compile` emits, which has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, ctx.weight.T), None
