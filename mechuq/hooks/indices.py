"""Choices of layers, tokens, heads and neurons, from the forms in which users write them."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from mechuq.errors import MechuqError

OF_TOKENS = ("positions", "keys")
Head = tuple[int, int]  # its layer, and its number there
Tokens = Sequence[int] | slice | None


def head_pairs(heads: Any) -> tuple[Head, ...] | None:
    """Heads that were given as `(layer, head)` pairs, or as a table with those columns. None for any other form."""
    if hasattr(heads, "columns"):
        if not {"layer", "head"} <= {*heads.columns}:
            raise MechuqError(f"A table of heads has the columns layer and head, unlike {[*heads.columns]}.")
        heads = heads[["layer", "head"]].drop_duplicates().to_numpy()  # a head may have rows for several positions
    if isinstance(heads, Tensor | np.ndarray | zip):
        heads = list(heads) if isinstance(heads, zip) else heads.tolist()
    if not isinstance(heads, list | tuple | set) or not any(map(np.ndim, heads)):
        return None
    pairs = tuple(tuple(np.ravel(one).tolist()) for one in heads)
    if not all(len(one) == 2 and all(map(_is_whole, one)) and min(one) >= 0 for one in pairs):
        raise MechuqError(f"Heads are whole numbers counted from 0, or (layer, head) pairs of them, not {heads!r:.60}.")
    if len({*pairs}) < len(pairs):
        raise MechuqError(f"Heads must differ from each other, unlike {heads!r:.60}.")
    return pairs


def heads_by_layer(pairs: Iterable[Head]) -> dict[int, list[int]]:
    """The layers rise, and each one's heads keep their order."""
    found: dict[int, list[int]] = {}
    for layer, head in sorted(pairs, key=lambda pair: pair[0]):
        found.setdefault(layer, []).append(head)
    return found


def counts_from_end(tokens: Tokens) -> bool:
    if isinstance(tokens, slice):
        return min(tokens.start or 0, tokens.stop or 0) < 0
    return isinstance(tokens, tuple) and min(tokens) < 0


def from_start(tokens: Tokens, prompt_length: int | None) -> Tokens:
    """The same tokens of a prompt of this length, counted from its first."""
    if tokens is None or not counts_from_end(tokens):
        return tokens
    if prompt_length is None:
        raise MechuqError(
            f"An edit at the positions {tokens} counts from the prompt's end, and this pass does not say where that "
            "is: count from the first token."
        )
    if isinstance(tokens, slice):
        start, stop = (max(0, prompt_length + end) if end and end < 0 else end for end in (tokens.start, tokens.stop))
        return slice(start, stop, tokens.step)
    if (first := min(tokens)) < -prompt_length:
        raise MechuqError(f"The prompt has {prompt_length} tokens, so there is no position {first} to edit.")
    return [at + prompt_length if at < 0 else at for at in tokens]


def lie_within(tokens: Tokens, length: int) -> bool:
    """Whether a sequence of so many tokens has every listed one, or the start of a slice."""
    return ((tokens.start or 0) if isinstance(tokens, slice) else max(tokens or [0])) < length


def listed(tokens: Tokens, length: int) -> Sequence[int]:
    """A slice, or None for all, ends with a sequence of this length."""
    return range(length)[tokens or slice(None)] if tokens is None or isinstance(tokens, slice) else tokens


def as_indices(name: str, given: Any) -> Any:
    """Indices as a tuple, range or slice, or None for all. Only those of tokens may be negative."""
    if given is None:
        return None
    if isinstance(given, slice) and name in OF_TOKENS:
        return _as_slice(name, given)
    if isinstance(given, range) and given and min(given[0], given[-1]) >= 0:
        return given
    plain = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    indices = tuple(plain) if isinstance(plain, Iterable) else (plain,)
    if not indices:
        raise MechuqError(f"An edit with no {name} would change nothing.")
    may_be_negative = name in OF_TOKENS and not (isinstance(given, range) and max(given) >= 0)
    if not all(map(_is_whole, indices)) or (min(indices) < 0 and not may_be_negative):
        raise MechuqError(f"An edit's {name} are whole numbers counted from 0, not {given!r:.60}.")
    if len(set(indices)) < len(indices):
        raise MechuqError(f"An edit's {name} must differ from each other, unlike {indices!r:.60}.")
    return indices


def _as_slice(name: str, given: slice) -> slice:
    start, stop, step = given.start or 0, given.stop, 1 if given.step is None else given.step
    if not all(map(_is_whole, (start, stop or 0, step))) or step < 1:
        raise MechuqError(f"An edit's {name} are whole numbers that rise, not {given}.")
    if stop is not None and (stop == 0 or (stop <= start and (start < 0) == (stop < 0))):
        raise MechuqError(f"An edit with no {name} would change nothing: {given} is empty.")
    return given


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)
