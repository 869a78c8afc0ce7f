"""An intervention as data. The engine applies it to rows of a batch, and `Edit.hooks` to a plain model."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mechuq.errors import MechuqError, require_choice
from mechuq.hooks.indices import (
    OF_TOKENS,
    as_indices,
    counts_from_end,
    from_start,
    head_pairs,
    heads_by_layer,
    lie_within,
    listed,
)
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
DEPENDENT = 1e-5  # a singular value below this share of the largest is rounding
_BY_KEY_HEAD = ("k", "v", "rot_k", "k_normed", "k_input", "v_input")
Layers = int | Iterable[int] | None


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to the activations at one site.

    Attributes:
        site: Such as "resid_pre", "attn_out", "mlp_out", "z" (heads), "post" (neurons), "embed", "pattern" or
            "attn_scores" (the pattern before its softmax). A full hook name also gives the layer.
        layers: One or several, counted from 0.
        operation: "set" the activation to `value`, "add" that to it, or "scale" it by that.
        value: A number, or a tensor that broadcasts to `[layer, position, *unit]` over what is chosen. A unit is
            `[width]`, `[head, d_head]` at a site with heads, or `[head, key]` in a pattern.
        positions: Tokens counted from the prompt's first, or back from its end: -1 is the prompt's last token.
            `slice(7, None)` also covers all that are generated.
        heads: At a site with heads: the same in each layer, or `(layer, head)` pairs in place of `layers`. At `k` and
            `v` they are key heads, which may be fewer. The default is all.
        neurons: Indices along the last axis. The default is all.
        strength: Multiplies `value`, or with "set" the way there: 0 changes nothing. It broadcasts as `value` does.
        keys: In a pattern, the tokens that are attended to, counted as `positions` are. No edit lets a token attend to
            a later one, and an edited pattern is not normalised again.
        directions: A vector or a matrix of rows, along the last axis. Only the part within their span is changed.
        basis: Orthonormal rows with that span.
    """

    site: str
    layers: Any = 0
    operation: str = "set"
    value: Tensor | float = 0.0
    positions: Sequence[int] | slice | None = None
    heads: Any = None
    neurons: Sequence[int] | None = None
    strength: Tensor | float = 1.0
    keys: Sequence[int] | slice | None = None
    directions: Float[Tensor, "*direction width"] | None = None
    basis: Float[Tensor, "rank width"] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        require_choice("operation", self.operation, OPERATIONS)
        pairs = head_pairs(self.heads)
        for name in ("layers", "positions", "heads", "neurons", "keys"):
            object.__setattr__(
                self, name, pairs if pairs and name == "heads" else as_indices(name, getattr(self, name))
            )
        self._settle_site(tuple(heads_by_layer(pairs or ())))
        if self.directions is not None:
            object.__setattr__(self, "directions", as_directions(self.directions))
            object.__setattr__(self, "basis", _basis(self.directions))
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
    def ablate(cls, site: str, layers: Layers = None, value: Tensor | float = 0.0, **where: Any) -> "Edit":
        """Set to zero, or to a `value` such as a mean. `where` is `positions`, `heads`, `neurons` or `keys`."""
        return cls(site, layers, "set", value, **where)

    @classmethod
    def project(
        cls, site: str, layers: Layers, directions: Tensor, value: Tensor | float = 0.0, **where: Any
    ) -> "Edit":
        """Remove all that lies in the span of a vector or of a matrix's rows, or put there what `value` has of it."""
        return cls(site, layers, "set", value, directions=directions, **where)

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
        if self.parts != [self]:
            return [hook for part in self.parts for hook in part.hooks(attention_mask, generating=generating)]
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
                placed, first = self.placed(prompt_columns - pads), start - pads if start else 0
                reached, chosen = placed.reach(first, len(real))
                tokens = real[reached]
                value, strength = (self.at(self.by_layer(x)[layer], chosen) for x in (self.value, self.strength))
                if self.site in PATTERNS:  # a sliding window's cache has only the last keys
                    keys = padding.positions(rows, start + count)[row, -edited.shape[-1] :]
                    new = placed.apply_to_pattern(edited[row, tokens], value, strength, first + reached, keys)
                else:
                    new = self.apply(edited[row, tokens], value, strength)
                edited[row, tokens] = new
            return written(self.site, activation, edited)

        return [
            (hook_name(self.site, layer), partial(edit, layer=layer, counter=PassCounter())) for layer in self.layers
        ]

    @property
    def unit_axes(self) -> int:
        return 2 if self.site in BY_HEAD else 1

    @property
    def parts(self) -> list["Edit"]:
        """Edits with the same heads in all their layers, which together do what this one does."""
        if not (pairs := self.heads) or not isinstance(pairs[0], tuple):
            return [self]

        def of_layer(given: Tensor | float, layer: int) -> Tensor | float:
            own = self.by_layer(given)[layer]
            if not isinstance(own, Tensor) or own.ndim < 2 or own.shape[-2] == 1:
                return own
            if own.shape[-2] != len(pairs):
                raise MechuqError(f"An edit of {len(pairs)} heads cannot take a tensor of {tuple(own.shape)}.")
            return own[..., [place for place, pair in enumerate(pairs) if pair[0] == layer], :]

        return [
            replace(self, layers=at, heads=heads, value=of_layer(self.value, at), strength=of_layer(self.strength, at))
            for at, heads in heads_by_layer(pairs).items()
        ]

    @property
    def counts_from_end(self) -> bool:
        """Whether some position is negative, and so depends on the prompt's length."""
        return counts_from_end(self.positions) or counts_from_end(self.keys)

    def placed(self, prompt_length: int | None) -> "Edit":
        """The same edit for a prompt of this length, with every position counted from the first token."""
        if not self.counts_from_end:
            return self
        placed = copy(self)  # with its basis, so that the engine can apply it to all rows as one
        for name in OF_TOKENS:
            object.__setattr__(placed, name, as_indices(name, from_start(getattr(self, name), prompt_length)))
        return placed

    def is_within(self, length: int) -> bool:
        """Whether a sequence of so many tokens has every listed position, or the start of a slice."""
        return lie_within(self.positions, length) and lie_within(self.keys, length)

    def require_within(self, length: int) -> None:
        for name in OF_TOKENS:
            if not lie_within(tokens := getattr(self, name), length):
                raise MechuqError(
                    f"An edit of {self.site} at the {name} {tokens!r:.60} lies past the end of {length} tokens."
                )

    def reach(self, start: int, count: int) -> tuple[Indices, Indices]:
        """Which of `count` tokens from position `start` on are edited, and the place of each among `positions`."""
        wanted = listed(self.positions, max(0, start + count))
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
        self._require_fit(tuple(tokens.shape[1:]), value, strength)
        value, strength = (
            x.to(tokens.device, non_blocking=tokens.is_cuda) if isinstance(x, Tensor) else x for x in (value, strength)
        )
        if self.heads is None and self.neurons is None:
            return self._changed(tokens, value, strength)
        heads = slice(None) if self.heads is None else torch.tensor(self.heads, dtype=torch.long)
        neurons = slice(None) if self.neurons is None else torch.tensor(self.neurons, dtype=torch.long)
        if isinstance(heads, Tensor) and isinstance(neurons, Tensor):
            heads = heads[:, None]
        units = (slice(None), heads, neurons) if self.heads is not None else (..., neurons)
        edited = tokens.clone()
        edited[units] = self._changed(tokens[units], value, strength)
        return edited

    def apply_to_pattern(
        self,
        pattern: Float[Tensor, "query head key"],
        value: Tensor | float,
        strength: Tensor | float,
        queries: Indices,
        keys: Indices,
    ) -> Tensor:
        """As `apply`, given the position of each query and key. That of a pad is negative."""
        wanted = np.asarray(listed(self.keys, keys.max() + 1))
        columns, places = np.nonzero((keys[:, None] == wanted) & (wanted <= queries.max(initial=-1)))
        if not len(columns):
            return pattern

        def at_keys(given: Tensor | float) -> Tensor | float:
            if not isinstance(given, Tensor) or given.shape[-1:] in ((), (1,)):
                return given
            if places.max() >= given.shape[-1] or (isinstance(self.keys, Sequence) and len(wanted) != given.shape[-1]):
                raise MechuqError(f"An edit of {len(wanted)} keys cannot take a tensor of {tuple(given.shape)}.")
            return given[..., places]

        old = pattern[..., columns]
        is_hidden = torch.as_tensor(keys[columns] > queries[:, None, None]).to(old.device, non_blocking=old.is_cuda)
        if self.site == "attn_scores":  # by the model's own mask too, which may have a window
            is_hidden = is_hidden | (old < torch.finfo(old.dtype).min / 2)
        edited = pattern.clone()
        edited[..., columns] = old.where(is_hidden, self.apply(old, at_keys(value), at_keys(strength)))
        return edited

    def _changed(self, old: Tensor, value: Tensor | float, strength: Tensor | float) -> Tensor:
        if self.basis is None:
            return _combine(self.operation, old, value, strength)
        wide, basis = old.float(), self.basis.to(old.device, non_blocking=old.is_cuda)
        with torch.autocast(old.device.type, enabled=False):
            return (wide + (_combine(self.operation, wide, value, strength) - wide) @ basis.T @ basis).to(old.dtype)

    def _settle_site(self, layers_of_heads: tuple[int, ...]) -> None:
        site, layer = parse_site(self.site)
        if self.layers is None and layer is None and not layers_of_heads and is_in_blocks(site):
            raise MechuqError(f"An edit of {site} needs its layers, or heads as a list of (layer, head) pairs.")
        if layers_of_heads and tuple(self.layers or (0,)) not in ((0,), layers_of_heads):
            raise MechuqError(f"The heads {self.heads!r:.60} name their layers, which are not {self.layers}.")
        object.__setattr__(self, "layers", layers_of_heads or self.layers or (0,))
        if layer is not None and tuple(self.layers) != (layer,) and (layers_of_heads or tuple(self.layers) != (0,)):
            raise MechuqError(f"The hook point {self.site} names its layer: for others, write the site as {site}.")
        if not is_in_blocks(site) and tuple(self.layers) != (0,):
            raise MechuqError(f"The site {site} has no layers.")
        if site in PATTERNS and (self.neurons is not None or self.directions is not None):
            raise MechuqError(f"The site {site} has no neurons or directions: its last axis is its `keys`.")
        if site not in PATTERNS and self.keys is not None:
            raise MechuqError(f"The site {site} has no keys to choose: only pattern and attn_scores do.")
        require_axes(site, self.positions, self.heads)
        object.__setattr__(self, "site", site)
        object.__setattr__(self, "layers", self.layers if layer is None else (layer,))

    def _require_fit(self, unit: tuple[int, ...], *numbers: Tensor | float) -> None:
        """`unit` is the shape of one token's activation in this model."""
        if not unit or (self.heads is not None and len(unit) < 2):
            raise MechuqError(f"In this model {self.site} has no {'heads' if unit else 'activations'} to edit.")
        chosen, heads = list(unit), "key heads" if self.site in _BY_KEY_HEAD else "heads"
        for axis, what, indices in ((0, heads, self.heads), (-1, "neurons", self.neurons)):
            if indices is not None:
                if max(indices, default=0) >= unit[axis]:
                    raise MechuqError(f"{self.site} has {unit[axis]} {what}, counted from 0, so not {max(indices)}.")
                chosen[axis] = len(indices)
        if self.directions is not None and (width := self.directions.shape[-1]) != chosen[-1]:
            raise MechuqError(f"This edit of {self.site} changes {chosen[-1]} numbers, and a direction has {width}.")
        for given in numbers:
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


def as_directions(given: Any) -> Float[Tensor, "direction width"]:
    rows = torch.atleast_2d(torch.as_tensor(_as_numbers("directions", given))).detach()
    if rows.ndim != 2 or not rows.numel() or not rows.isfinite().all() or not rows.any():
        raise MechuqError(f"Directions are a vector or a matrix of rows, finite and not all 0, unlike {given!r:.60}.")
    return rows


def _basis(directions: Float[Tensor, "direction width"]) -> Float[Tensor, "rank width"]:
    """Orthonormal rows with the span of these, which may depend on each other."""
    _, sizes, rows = torch.linalg.svd(normalize(directions.cpu().double(), dim=-1), full_matrices=False)
    return rows[sizes > DEPENDENT * sizes[0]].float()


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
