"""Choosing a model's device and dtype, how much memory there is, and getting values on and off a GPU."""

import logging
import os
import re
import subprocess
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechuq.errors import MechuqError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Place = str | dict[str, int | str]
_log = logging.getLogger(__name__)

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}  # in versions 2 and 1
_FIRST_WITH_BFLOAT16 = (8, 0)
_OUT_OF_MEMORY = re.compile(
    "CUDA error: out of memory|STATUS_ALLOC_FAILED"  # the driver; cuBLAS, cuDNN and cuSOLVER
    "|MPS backend out of memory|Invalid buffer size"
    "|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|^bad allocation"  # Linux and Windows
)


def chosen_device(device: object = None, can_spread: bool = True) -> str:
    """The default is CUDA where there is one. So is "auto" for a model that is not to be spread over GPUs."""
    if device in (None, "", "auto"):
        if not torch.cuda.is_available() and (problem := _unusable_gpu()):
            _log.warning("Running on the CPU. %s", problem)
        if device == "auto" and can_spread:
            return "auto"
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.ones(1, device=str(device))  # which takes a kernel, and torch may have none for this card
    except (RuntimeError, AssertionError, ImportError) as error:
        if is_out_of_memory(error):
            raise MechuqError(f"The device {str(device)!r} has no free memory: see what else is using it.") from error
        problem = _unusable_gpu() if re.fullmatch("cuda(:0)?", str(device)) else ""
        raise MechuqError(f"The device {str(device)!r} is unknown or not available here. {problem}".strip()) from error
    return str(device)


@cache
def _unusable_gpu() -> str:
    """For when CUDA does not work: what to do, if NVIDIA's driver has a card that this process may use."""
    listed = ""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=10, stderr=subprocess.DEVNULL)
    if not (card := re.match(r"GPU \d+: ([^(\n]+)", listed)):
        return ""
    built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return (
        f"There is a GPU ({card[1].strip()}), but torch {torch.__version__}, built {built}, cannot use it: "
        "install one that suits the card and its driver, from https://pytorch.org/get-started."
    )


def gpus_of(place: Place) -> list[torch.device]:
    """The CUDA devices that a model would be loaded on."""
    if place == "auto":
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    names = [*place.values()] if isinstance(place, dict) else [place]
    named = dict.fromkeys(f"cuda:{name}" if isinstance(name, int) else str(name) for name in names)
    return [torch.device(name) for name in named if name.startswith("cuda")]


def chosen_dtype(
    dtype: str | torch.dtype | None, place: Place, saved: torch.dtype | None, count_weights: Callable[[], int]
) -> str | torch.dtype:
    """The default on CUDA is the checkpoint's own ("auto"), which its configuration gives as `saved`.

    A card that only emulates bfloat16, such as a T4, gets float32 if that leaves room to work, and else float16.
    """
    if not (gpus := gpus_of(place)):
        return dtype or torch.float32
    if all(torch.cuda.get_device_capability(gpu) >= _FIRST_WITH_BFLOAT16 for gpu in gpus):
        return dtype or "auto"
    if dtype in ("bfloat16", torch.bfloat16):
        advice = "which is slow and takes far more memory: prefer float16 or float32"
        warnings.warn(f"This GPU only emulates bfloat16, {advice}.", stacklevel=4)
    if dtype or saved in (torch.float16, torch.float32):
        return dtype or "auto"
    room = sum(torch.cuda.mem_get_info(gpu)[1] for gpu in gpus) // 2  # not what is free, so that the choice repeats
    return torch.float32 if count_weights() * torch.float32.itemsize <= room else torch.float16


def log_loaded(name: str, model: "PreTrainedModel") -> None:
    """Commands show this line."""
    devices = dict.fromkeys("disk" if weight.is_meta else str(weight.device) for weight in model.parameters())
    _log.info("Loaded %s on %s, in %s.", name, " and ".join(devices), str(model.dtype).removeprefix("torch."))


def is_out_of_memory(error: BaseException) -> bool:
    is_told = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def requiring_room(name: str, place: Place) -> Iterator[None]:
    """For loading a model."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        sizes = [f"{gpu}, which has {torch.cuda.mem_get_info(gpu)[1] / 1e9:.0f} GB" for gpu in gpus_of(place)]
        others = ', more GPUs (device "auto") or the CPU' if sizes else " or a machine with more"
        raise MechuqError(
            f"The model {name!r} does not fit in the free memory of {' and '.join(sizes) or place}: "
            f"use a 16-bit dtype, a quantised checkpoint{others}."
        ) from error


@cache
def total_memory() -> int:
    """The bytes that this process may hold: the machine's, or fewer in a container or a Slurm job."""
    # Some clusters enforce a job's limit by watching it, and not by a control group.
    job = {name: int(value) for name, value in os.environ.items() if name.startswith("SLURM_") and value.isdecimal()}
    megabytes = job.get("SLURM_MEM_PER_NODE") or job.get("SLURM_MEM_PER_CPU", 0) * job.get("SLURM_CPUS_ON_NODE", 1)
    return min(filter(None, [psutil.virtual_memory().total, megabytes * 2**20, *_cgroup_limits()]))


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's group and of all above it. A container sees its own group as the root."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for name in _LIMIT_FILES.get(controller, ()):
                for folder in (group, *group.parents):
                    with suppress(OSError, ValueError):  # no such file, or "max"
                        yield int((_CGROUPS / controller / folder / name).read_text())


def available_memory() -> int:
    """What is left of `total_memory` now."""
    return min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss)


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
    elif device.type == "mps":
        torch.mps.synchronize()
