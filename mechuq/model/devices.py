"""Getting results off a GPU, for which every transfer is a wait."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor


def stack_on_cpu(tensors: Iterable[Float[Tensor, "..."]]) -> Float[Tensor, "count ..."]:
    """Stack in float32, in one transfer, tensors that may lie on several devices."""
    first, *others = tensors
    return torch.stack([first, *(tensor.to(first.device) for tensor in others)]).cpu().float()
