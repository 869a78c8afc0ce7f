"""Passes in float32 through a model whose weights have 16 bits, without a float32 copy of it.

Embeddings are widened as they are looked up. From there on, an operation that meets a float32 tensor gets float32
copies of its 16-bit ones, which last only as long as it does, and a cast back to 16 bits is left out. So the numbers
are those of `model.float()`, whatever code the architecture has.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.overrides import TorchFunctionMode

from mechuq.model.lens import all_modules

_NARROW = frozenset({torch.bfloat16, torch.float16})
_CPU_WEIGHTS, _GPU_WEIGHTS = 2**20, 2**26  # widened at once. On a CPU, larger parts spend their time in page faults.
_is_widening: ContextVar[bool] = ContextVar("is_widening", default=False)


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """For a model of TransformerLens or Hugging Face. TF32 is off inside, whatever the model's dtype.

    Keys, values and states from outside do not mix with those from inside. Autograd would keep every widened weight,
    so take no gradients inside. Most quantised models stay in their own precision.
    """
    modules = all_modules(model)
    narrow = [
        (module, name, weight.dtype, weight.device.type)
        for module in modules
        for name, weight in module._parameters.items()
        if weight is not None and weight.dtype in _NARROW
    ]
    with ExitStack() as stack:
        _switch_off_tf32(stack)
        if narrow and not is_widening() and _takes_float32(modules):
            stack.callback(_is_widening.reset, _is_widening.set(True))
            stack.callback(_narrow_again, narrow)
            for device in {device for *_, device in narrow} - {"meta"}:
                stack.enter_context(torch.autocast(device, enabled=False))
            stack.enter_context(_Widening())
        yield


def is_widening() -> bool:
    return _is_widening.get()


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    """What a pass now computes in, with weights of this dtype."""
    return torch.float32 if is_widening() else weights


def widened_product(
    product: Callable[..., Tensor],
    input: Float[Tensor, "... d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "... d_out"]:
    """A linear layer, a part at a time: in float32, an unembedding alone can take several gigabytes."""
    rows = max(1, (_CPU_WEIGHTS if weight.is_cpu else _GPU_WEIGHTS) // weight.shape[1])
    parts = [product(input, part.float()) for part in weight.split(rows)]
    found = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return found if bias is None else found + bias


def _takes_float32(modules: Sequence[nn.Module]) -> bool:
    """The kernels of a quantised model may take only 16 bits. Those for bitsandbytes' 4 bits take any input."""
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    if packed := [weight for weight in weights if type(weight) is not nn.Parameter]:
        return all(hasattr(weight, "quant_state") and weight.dtype == torch.uint8 for weight in packed)
    return not any(vars(module).get("is_quantized") for module in modules)


def _switch_off_tf32(stack: ExitStack) -> None:
    try:
        if (before := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
    except RuntimeError:  # torch refuses to answer once its newer switches have been used
        for switch in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"


def _narrow_again(weights: Sequence[tuple[nn.Module, str, torch.dtype, str]]) -> None:
    """bitsandbytes casts a layer's bias to the dtype of its input, and leaves it so."""
    for module, name, dtype, _ in weights:
        if (weight := getattr(module, name)).dtype != dtype:
            weight.data = weight.data.to(dtype)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        given = [one for part in (*arguments, *options.values()) for one in (part if _is_list(part) else [part])]
        dtypes = {one.dtype if isinstance(one, Tensor) else one for one in given if isinstance(one, _Typed)}
        if function in (Tensor.half, Tensor.bfloat16) and torch.float32 in dtypes:
            return arguments[0]
        if dtypes.isdisjoint(_NARROW) or _writes_narrow(function, given):
            return function(*arguments, **options)
        if torch.float32 not in dtypes:  # such as a view of a weight
            found = function(*arguments, **options)
            return found.float() if _is_lookup(function, given) else found
        if function is linear:
            return widened_product(linear, _widened(arguments[0]), *arguments[1:], **options)
        return function(*map(_widened, arguments), **{name: _widened(one) for name, one in options.items()})


_Typed = Tensor | torch.dtype


def _is_list(argument: object) -> bool:
    return type(argument) in (list, tuple)


def _widened(argument: Any) -> Any:
    if _is_list(argument):
        return type(argument)(map(_widened, argument))
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype in _NARROW else argument
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _NARROW else argument


def _writes_narrow(function: Any, given: Sequence[Any]) -> bool:
    """In place, as `add_` and `__setitem__` do. A widened copy would take the write in place of the tensor."""
    name = getattr(function, "__name__", "")
    writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
    return writes and getattr(given[0], "dtype", None) in _NARROW


def _is_lookup(function: Any, given: Sequence[Any]) -> bool:
    """A HookedTransformer embeds tokens by indexing its weights."""
    is_indexed = function is Tensor.__getitem__ and isinstance(given[0], nn.Parameter)
    return function is embedding or (is_indexed and any(isinstance(one, Tensor) and one.ndim for one in given[1:]))
