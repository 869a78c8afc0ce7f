"""Choosing the device of a model."""

from mechuq.errors import MechuqError


def chosen_device(device: object = None, can_spread: bool = True) -> str:
    """The default is CUDA where there is one. So is "auto" for a model that is not to be spread over GPUs."""
    import torch

    if device == "auto" and can_spread:
        return "auto"
    if device in (None, "", "auto"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=str(device))
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MechuqError(f"The device {str(device)!r} is unknown or not available here.") from error
    return str(device)
