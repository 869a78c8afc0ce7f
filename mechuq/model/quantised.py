"""What a quantised checkpoint needs when it is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mechuq.model.device import is_out_of_memory


def keep_four_bits_unpacked(inner: Any) -> None:
    """On some CPUs, bitsandbytes would rewrite the weights for a kernel that rounds to bfloat16 and has no gradient."""
    for module in inner.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
            module.state_dict()  # which puts back weights that are already rewritten


@contextmanager
def blaming_quantisation(inner: Any) -> Iterator[None]:
    """Around the making of a bridge."""
    try:
        yield
    except RuntimeError as error:
        if not getattr(inner, "is_quantized", False) or is_out_of_memory(error):
            raise
        raise ValueError(
            "TransformerLens cannot read its quantised weights, as where queries, keys and values share one matrix, "
            "so use the unquantised checkpoint"
        ) from error
