"""A linear layer of the fused pass, by the matrix product that is fastest for its size and processor."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import linear

# For so many rows, MKL multiplies up to twice as fast with the weights on the left.
_FEW_ROWS = range(4, 65)
_USUAL_ROWS = 256
# MKL, which torch uses for float32, leaves an AMD processor's AVX-512 idle. oneDNN does not, and is twice as fast.
MKL_IS_SLOW = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.cpu, "get_capabilities")  # an older torch does not name its processor
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
_packed: ContextVar[dict["Projection", Tensor] | None] = ContextVar("packed", default=None)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """Promise that no weight changes inside, so that oneDNN may keep copies in its own layout.

    It otherwise lays them out anew for each product, which with few rows takes nearly as long as multiplying.
    """
    token = _packed.set({})
    try:
        yield
    finally:
        _packed.reset(token)


class Projection:
    """Its weights stay out of autograd's graph, which then need not keep the inputs."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        is_plain = type(self.module) is nn.Linear and type(self.module.weight) is nn.Parameter
        if not is_plain or "forward" in vars(self.module):  # quantised, adapted or dispatched
            return self.module(x)
        weight, bias = self.module.weight.detach(), self.module.bias
        rows = x.to(weight.device).flatten(0, -2)
        if not rows.requires_grad and _suits_one_dnn(rows):
            weight = self._laid_out(weight)
        return product(rows, weight, bias).unflatten(0, x.shape[:-1])

    def _laid_out(self, weight: Tensor) -> Tensor:
        if (packed := _packed.get()) is None:
            return weight
        if self not in packed:
            memory = psutil.virtual_memory()
            has_room = memory.available > memory.total / 2
            packed[self] = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if has_room else weight
        return packed[self]


def product(
    rows: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "row d_out"]:
    if weight.is_mkldnn or (len(rows) >= _FEW_ROWS.start and _suits_one_dnn(rows)):
        found = _OneDNN.apply(rows, weight)
    elif rows.is_cpu and len(rows) in _FEW_ROWS and not torch.is_autocast_enabled("cpu"):
        found = (weight @ rows.T).T.contiguous()
    else:
        return linear(rows, weight, bias)
    return found if bias is None else found + bias


def _suits_one_dnn(rows: Tensor) -> bool:
    is_allowed = MKL_IS_SLOW and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return is_allowed and rows.is_cpu and len(rows) > 0 and rows.dtype in (torch.float32, torch.bfloat16)


class _OneDNN(torch.autograd.Function):
    """The product that `torch.compile` emits, which has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, ctx.weight.T), None
