"""A linear layer of the fast path, by the matrix product that is fastest for its size and processor."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from mechuq.model.device import available_memory, total_memory
from mechuq.model.precision import is_widening, widened_product

# For so many rows, MKL multiplies up to twice as fast with the weights on the left.
_FEW_ROWS = range(4, 65)
_USUAL_ROWS = 256


def _has_one_dnn() -> bool:
    """torch has only private calls for oneDNN's product. If they are gone or have changed, MKL does the work."""
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        laid_out = torch.ops.mkldnn._reorder_linear_weight(ones, _USUAL_ROWS)
        return torch.equal(torch.ops.mkldnn._linear_pointwise(ones, laid_out, None, "none", [], ""), 2 * ones)
    except (AttributeError, RuntimeError, TypeError):
        return False


# MKL, which torch uses for float32, leaves an AMD processor's AVX-512 idle. oneDNN does not, and is twice as fast.
MKL_IS_SLOW = (
    torch.backends.mkl.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.cpu, "get_capabilities")  # an older torch does not name its processor
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and _has_one_dnn()
)
_packed: ContextVar[dict["Projection", Tensor] | None] = ContextVar("packed", default=None)
_without_gradients: ContextVar[bool] = ContextVar("without_gradients", default=False)


@contextmanager
def fixed_weights() -> Iterator[None]:
    """Promise that no weight changes inside, so that oneDNN may keep copies in its own layout.

    It otherwise lays them out anew for each product, which with few rows takes nearly as long as multiplying.
    """
    outer = _packed.get()
    token = _packed.set({} if outer is None else outer)
    try:
        yield
    finally:
        _packed.reset(token)


@contextmanager
def no_weight_gradients() -> Iterator[None]:
    """Promise that no gradient of a weight is wanted inside, so that autograd need not keep the inputs of products."""
    token = _without_gradients.set(True)
    try:
        yield
    finally:
        _without_gradients.reset(token)


def wants_weight_gradients() -> bool:
    return torch.is_grad_enabled() and not _without_gradients.get()


class Projection(nn.Module):
    def __init__(self, module: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        weight, bias = self.module.weight, self.module.bias
        is_quantised = type(weight) is not nn.Parameter
        if is_quantised or (weight.requires_grad and wants_weight_gradients()):
            return self.module(x.to(weight.device))
        weight = weight.detach().T if isinstance(self.module, Conv1D) else weight.detach()
        bias, x = None if bias is None else bias.detach(), x.to(weight.device)
        if is_widening():
            return widened_product(product, x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
        if _suits_one_dnn(x) and (packed := self._laid_out(weight)).is_mkldnn:
            return _one_dnn(x, weight, bias, packed)
        return product(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])

    def _laid_out(self, weight: Tensor) -> Tensor:
        if (packed := _packed.get()) is None:
            return weight
        if self not in packed:
            has_room = available_memory() > total_memory() / 2
            packed[self] = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if has_room else weight
        return packed[self]


def use_projections(helper: nn.Module) -> None:
    """Give a helper model the products of the fast path. Its layers stay, since its code may read their weights."""
    for module in helper.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = Projection(copy.copy(module))


def product(
    rows: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "row d_out"]:
    if len(rows) >= _FEW_ROWS.start and _suits_one_dnn(rows):
        return _one_dnn(rows, weight, bias, weight)
    if rows.is_cpu and len(rows) in _FEW_ROWS and not torch.is_autocast_enabled("cpu"):
        found = (weight @ rows.T).T.contiguous()
        return found if bias is None else found + bias
    return linear(rows, weight, bias)


def _suits_one_dnn(rows: Tensor) -> bool:
    is_allowed = MKL_IS_SLOW and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    return is_allowed and rows.is_cpu and rows.numel() > 0 and rows.dtype in (torch.float32, torch.bfloat16)


def _one_dnn(x: Tensor, weight: Tensor, bias: Tensor | None, laid_out: Tensor) -> Tensor:
    """The product that `torch.compile` emits."""
    if x.requires_grad and torch.is_grad_enabled():
        return _WithGradient.apply(x, weight, bias, laid_out)
    return torch.ops.mkldnn._linear_pointwise(x, laid_out, bias, "none", [], "")


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, laid_out: Tensor) -> Tensor:
        ctx.weight = weight
        return _one_dnn(x, weight, bias, laid_out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return product(gradient.flatten(0, -2), ctx.weight.T).unflatten(0, gradient.shape[:-1]), None, None, None
