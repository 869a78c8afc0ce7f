"""An intervention as data. The engine applies it to rows of a batch, and `Edit.hooks` to a plain model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.errors import MechuqError, require_choice
from mechuq.hooks.passes import Indices, Mask, Padding, PassCounter, is_generating
from mechuq.hooks.sites import (
    BY_HEAD,
    MODULES,
    PATTERNS,
    Hook,
    hook_name,
    is_in_blocks,
    parse_site,
    positions_first,
    require_axes,
    require_real,
    written,
)

OPERATIONS = ("set", "add", "scale")
_BY_KEY_HEAD = ("k", "v", "rot_k", "k_normed", "k_input", "v_input")
Layers = int | Iterable[int]


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to the activations at one site.

    Attributes:
        site: Such as "resid_pre", "attn_out", "mlp_out", "z" (heads), "post" (neurons) or "embed". A full hook name
            also gives the layer.
        layers: One or several, counted from 0.
        operation: "set" the activation to `value`, "add" that to it, or "scale" it by that.
        value: A number, or a tensor that broadcasts to `[layer, position, *unit]` over what is chosen. A unit is
            `[width]`, or `[head, d_head]` at a site with heads.
        positions: Tokens counted from the prompt's first, or back from its end: -1 is the prompt's last token.
            `slice(7, None)` also covers all that are generated.
        heads: At a site with heads. At `k` and `v` they are key heads, which may be fewer. The default is all.
        neurons: Indices along the last axis. The default is all.
        strength: Multiplies `value`, or with "set" the way there: 0 changes nothing. It broadcasts as `value` does.
    """

    site: str
    layers: Any = 0
    operation: str = "set"
    value: Tensor | float = 0.0
    positions: Sequence[int] | slice | None = None
    heads: Sequence[int] | None = None
    neurons: Sequence[int] | None = None
    strength: Tensor | float = 1.0

    def __post_init__(self) -> None:
        require_choice("operation", self.operation, OPERATIONS)
        for name in ("layers", "positions", "heads", "neurons"):
            object.__setattr__(self, name, _as_indices(name, getattr(self, name)))
        self._settle_site()
        for name in ("value", "strength"):
            object.__setattr__(self, name, _as_numbers(name, getattr(self, name)))
            self._require_shape(getattr(self, name))

    @classmethod
    def noise(cls, tensor: Float[Tensor, "pos d_model"], start: int = 0) -> "Edit":
        """Add `tensor` to the embeddings, from position `start` on."""
        return cls("embed", 0, "add", tensor, range(start, start + len(tensor)))

    @classmethod
    def restore(cls, site: str, layer: int, clean: Float[Tensor, "pos ..."], start: int = 0) -> "Edit":
        """Put back the activations of another pass, from position `start` on."""
        return cls(site, layer, "set", clean, range(start, start + len(clean)))

    @classmethod
    def ablate(cls, site: str, layers: Layers, value: Tensor | float = 0.0, **where: Any) -> "Edit":
        """Set to zero, or to a `value` such as a mean. `where` is `positions`, `heads` or `neurons`."""
        return cls(site, layers, "set", value, **where)

    @classmethod
    def steer(cls, site: str, layers: Layers, vector: Tensor, strength: float = 1.0, **where: Any) -> "Edit":
        """Add a multiple of a vector."""
        return cls(site, layers, "add", vector, strength=strength, **where)

    @classmethod
    def dropout(
        cls, rate: float, layers: Sequence[int], positions: range, d_model: int, samples: int = 1, seed: int = 0
    ) -> list[list["Edit"]]:
        """For each sample, dropout on the outputs of attention and the MLP. It is the same on every device."""
        generator, shape = torch.Generator().manual_seed(seed), (samples, len(positions), d_model)
        kept = torch.stack([torch.rand(shape, generator=generator) >= rate for _ in layers for _ in MODULES])
        by_sample = kept.unflatten(0, (len(layers), len(MODULES))).permute(2, 1, 0, 3, 4)
        scaled = partial(cls, layers=layers, operation="scale", positions=positions, strength=1 / (1 - rate))
        return [[scaled(site, value=mask) for site, mask in zip(MODULES, masks, strict=True)] for masks in by_sample]

    def hooks(self, attention_mask: Mask | None = None, *, generating: bool = False) -> list[Hook]:
        """The same edit as TransformerLens hooks, for one pass or for `generate`.

        Args:
            attention_mask: That of a padded batch.
            generating: For a generation loop of your own, whose first passes may end before the edit's positions.
        """
        padding = Padding(attention_mask)

        def edit(activation: Tensor, hook: object, layer: int, counter: PassCounter) -> Tensor:
            require_real(self.site, hook)
            edited = positions_first(self.site, activation).clone()
            rows, count = edited.shape[:2]
            start = counter.start(count)
            if not (start or generating or self.is_within(count) or is_generating()):
                self.require_within(count)
            prompt_columns = (counter.prompt or 1) if padding.mask is None else padding.mask.shape[1]
            for row, (real, pads) in enumerate(zip(padding.tokens(rows, count), padding.pads(rows), strict=True)):
                reached, chosen = self.placed(prompt_columns - pads).reach(start - pads if start else 0, len(real))
                tokens = real[reached]
                value, strength = (self.at(self.by_layer(x)[layer], chosen) for x in (self.value, self.strength))
                edited[row, tokens] = self.apply(edited[row, tokens], value, strength)
            return written(self.site, activation, edited)

        return [
            (hook_name(self.site, layer), partial(edit, layer=layer, counter=PassCounter())) for layer in self.layers
        ]

    @property
    def unit_axes(self) -> int:
        return 2 if self.site in BY_HEAD else 1

    @property
    def counts_from_end(self) -> bool:
        """Whether some position is negative, and so depends on the prompt's length."""
        if isinstance(self.positions, slice):
            return min(self.positions.start or 0, self.positions.stop or 0) < 0
        return isinstance(self.positions, tuple) and min(self.positions) < 0

    def placed(self, prompt_length: int | None) -> "Edit":
        """The same edit for a prompt of this length, with every position counted from the first token."""
        if self.positions is None or not self.counts_from_end:
            return self
        if prompt_length is None:
            raise MechuqError(
                f"An edit at the positions {self.positions} counts from the prompt's end, and this pass does not say "
                "where that is: count from the first token."
            )
        if isinstance(self.positions, slice):
            ends = (self.positions.start, self.positions.stop)
            start, stop = (max(0, prompt_length + end) if end and end < 0 else end for end in ends)
            return replace(self, positions=slice(start, stop, self.positions.step))
        if (first := min(self.positions)) < -prompt_length:
            raise MechuqError(f"The prompt has {prompt_length} tokens, so there is no position {first} to edit.")
        return replace(self, positions=[at + prompt_length if at < 0 else at for at in self.positions])

    def is_within(self, length: int) -> bool:
        """Whether a sequence of so many tokens has every listed position, or the start of a slice."""
        if isinstance(self.positions, slice):
            return (self.positions.start or 0) < length
        return max(self.positions or [0]) < length

    def require_within(self, length: int) -> None:
        if not self.is_within(length):
            raise MechuqError(
                f"An edit of {self.site} at the positions {self.positions!r:.60} lies past the end of {length} tokens."
            )

    def reach(self, start: int, count: int) -> tuple[Indices, Indices]:
        """Which of `count` tokens from position `start` on are edited, and the place of each among `positions`."""
        wanted = self.positions
        if wanted is None or isinstance(wanted, slice):
            wanted = range(max(0, start + count))[wanted or slice(None)]
        offsets = np.asarray(wanted, dtype=np.int64) - start
        places = np.flatnonzero((offsets >= 0) & (offsets < count))
        return offsets[places], places

    def by_layer(self, given: Tensor | float) -> dict[int, Tensor | float]:
        """The value or the strength in each layer."""
        if not isinstance(given, Tensor) or given.ndim < self.unit_axes + 2:
            return dict.fromkeys(self.layers, given)
        return dict(zip(self.layers, given.expand(len(self.layers), *given.shape[1:]).unbind(), strict=True))

    def at(self, given: Tensor | float, places: Indices) -> Tensor | float:
        """One layer's value or strength, at some of the `positions`."""
        if not isinstance(given, Tensor) or given.ndim <= self.unit_axes or len(given) in (1, len(places)):
            return given
        return given[places]

    def apply(self, tokens: Float[Tensor, "token ..."], value: Tensor | float, strength: Tensor | float) -> Tensor:
        """The edited activations of some tokens, as a new tensor."""
        self._require_fit(tuple(tokens.shape[1:]))
        value, strength = (
            x.to(tokens.device, non_blocking=tokens.is_cuda) if isinstance(x, Tensor) else x for x in (value, strength)
        )
        if self.heads is None and self.neurons is None:
            return _combine(self.operation, tokens, value, strength)
        heads = slice(None) if self.heads is None else torch.tensor(self.heads, dtype=torch.long)
        neurons = slice(None) if self.neurons is None else torch.tensor(self.neurons, dtype=torch.long)
        if isinstance(heads, Tensor) and isinstance(neurons, Tensor):
            heads = heads[:, None]
        units = (slice(None), heads, neurons) if self.heads is not None else (..., neurons)
        edited = tokens.clone()
        edited[units] = _combine(self.operation, tokens[units], value, strength)
        return edited

    def _settle_site(self) -> None:
        site, layer = parse_site(self.site)
        if layer is not None and tuple(self.layers) not in ((0,), (layer,)):
            raise MechuqError(f"The hook point {self.site} names its layer: for others, write the site as {site}.")
        if not is_in_blocks(site) and tuple(self.layers) != (0,):
            raise MechuqError(f"The site {site} has no layers.")
        if site in PATTERNS and self.neurons is not None:
            raise MechuqError(f"The site {site} has no neurons: its last axis is the tokens attended to.")
        require_axes(site, self.positions, self.heads)
        object.__setattr__(self, "site", site)
        object.__setattr__(self, "layers", self.layers if layer is None else (layer,))

    def _require_fit(self, unit: tuple[int, ...]) -> None:
        """`unit` is the shape of one token's activation in this model."""
        if not unit or (self.heads is not None and len(unit) < 2):
            raise MechuqError(f"In this model {self.site} has no {'heads' if unit else 'activations'} to edit.")
        chosen, heads = list(unit), "key heads" if self.site in _BY_KEY_HEAD else "heads"
        for axis, what, indices in ((0, heads, self.heads), (-1, "neurons", self.neurons)):
            if indices is not None:
                if max(indices, default=0) >= unit[axis]:
                    raise MechuqError(f"{self.site} has {unit[axis]} {what}, counted from 0, so not {max(indices)}.")
                chosen[axis] = len(indices)
        for given in (self.value, self.strength):
            if isinstance(given, Tensor) and not _broadcasts(given.shape[-self.unit_axes :], chosen):
                shapes = f"{tuple(chosen)} at each token, which a tensor of {tuple(given.shape)} does not fit"
                raise MechuqError(f"This edit of {self.site} changes {shapes}.")

    def _require_shape(self, given: Tensor | float) -> None:
        leading = given.shape[: -self.unit_axes] if isinstance(given, Tensor) else ()
        chosen = (len(self.layers), len(self.positions) if isinstance(self.positions, Sequence) else 1)
        if not _broadcasts(leading, chosen):
            raise MechuqError(
                f"An edit of {chosen[0]} layers and {chosen[1]} listed positions cannot take a tensor whose leading "
                f"axes are {tuple(leading)}: they stand for [layer, position]."
            )


def _combine(operation: str, activation: Tensor, value: Tensor | float, strength: Tensor | float) -> Tensor:
    is_whole = not isinstance(strength, Tensor) and strength == 1
    if operation == "set" and not is_whole:
        # In float32, since the gradient of the strength is a sum of many small terms.
        return activation + (strength * (value - activation.float())).to(activation.dtype)
    if not isinstance(value, Tensor):
        value = activation.new_full((), value)
    value = value.to(activation.dtype) if is_whole else (strength * value.to(activation.dtype)).to(activation.dtype)
    if operation == "set":
        return value.expand_as(activation)
    return activation + value if operation == "add" else activation * value


def _as_indices(name: str, given: Any) -> Any:
    """Indices as a tuple, range or slice, or None for all. Only positions may be negative."""
    if given is None and name != "layers":
        return None
    if isinstance(given, slice) and name == "positions":
        return _as_slice(given)
    if isinstance(given, range) and given and min(given[0], given[-1]) >= 0:
        return given
    listed = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    indices = tuple(listed) if isinstance(listed, Iterable) else (listed,)
    if not indices:
        raise MechuqError(f"An edit with no {name} would change nothing.")
    may_be_negative = name == "positions" and not (isinstance(given, range) and max(given) >= 0)
    if not all(map(_is_whole, indices)) or (min(indices) < 0 and not may_be_negative):
        raise MechuqError(f"An edit's {name} are whole numbers counted from 0, not {given!r:.60}.")
    if len(set(indices)) < len(indices):
        raise MechuqError(f"An edit's {name} must differ from each other, unlike {indices!r:.60}.")
    return indices


def _as_slice(given: slice) -> slice:
    start, stop, step = given.start or 0, given.stop, 1 if given.step is None else given.step
    if not all(map(_is_whole, (start, stop or 0, step))) or step < 1:
        raise MechuqError(f"An edit's positions are whole numbers that rise, not {given}.")
    if stop is not None and (stop == 0 or (stop <= start and (start < 0) == (stop < 0))):
        raise MechuqError(f"An edit with no positions would change nothing: {given} is empty.")
    return given


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _broadcasts(shape: Sequence[int], onto: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, count) for size, count in pairs)


def _as_numbers(name: str, given: Any) -> Any:
    if isinstance(given, Tensor):
        return given
    if isinstance(given, Real):
        return float(given)
    try:
        return torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MechuqError(f"An edit's {name} is a number or a tensor, not {given!r:.60}.") from error
