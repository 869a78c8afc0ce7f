"""Choosing a model's device, and getting values on and off a GPU, for which every transfer back is a wait."""

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechuq.errors import MechuqError


def chosen_device(device: object = None, can_spread: bool = True) -> str:
    """The default is CUDA where there is one. So is "auto" for a model that is not to be spread over GPUs."""
    if device == "auto" and can_spread:
        return "auto"
    if device in (None, "", "auto"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=str(device))
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MechuqError(f"The device {str(device)!r} is unknown or not available here.") from error
    return str(device)


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def gpus_in_use() -> range:
    """None until CUDA has started, since touching one would start it."""
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def free_memory(gpu: torch.device) -> int:
    """The driver counts as used what torch has freed but keeps for later."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def stack_on_cpu(tensors: Iterable[Float[Tensor, "..."]]) -> Float[Tensor, "count ..."]:
    """Stack in float32, in one transfer, tensors that may lie on several devices."""
    first, *others = tensors
    return torch.stack([first, *(tensor.to(first.device) for tensor in others)]).cpu().float()


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Put values on a device without waiting for the work that is queued there."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
