"""The fields of an edit, as people give them."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechuq.errors import MechuqError


def as_indices(name: str, indices: Any) -> Any:
    """Indices as a tuple, range or slice, or None for all."""
    if isinstance(indices, slice) and name == "positions":
        ends = [indices.start or 0, indices.stop or 0, indices.step or 1]
    elif isinstance(indices, range):
        ends = [indices.start, indices.stop + 1]
    elif indices is None and name != "layers":
        return None
    else:
        indices = indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
        ends = list(indices) if isinstance(indices, Iterable) else [indices]
        indices = tuple(ends)
    if not all(isinstance(end, Integral) and not isinstance(end, bool) and int(end) >= 0 for end in ends):
        raise MechuqError(f"An edit's {name} are whole numbers counted from 0, not {indices!r:.60}.")
    if isinstance(indices, tuple) and len(set(indices)) < len(indices):
        raise MechuqError(f"An edit's {name} must differ from each other, unlike {indices!r:.60}.")
    return indices


def broadcasts(shape: Sequence[int], onto: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, count) for size, count in pairs)


def as_numbers(name: str, given: Any) -> Any:
    if isinstance(given, Tensor):
        return given
    if isinstance(given, Real):
        return float(given)
    try:
        return torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MechuqError(f"An edit's {name} is a number or a tensor, not {given!r:.60}.") from error
