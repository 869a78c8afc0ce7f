"""The cells of a sweep: which sites, layers, heads, neurons and positions, and the edit that each cell stands for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechuq.engine.memory import mlp_width
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES, Edit
from mechuq.hooks.sites import BY_HEAD
from mechuq.model.model import Model
from mechuq.patching.alignment import Alignment, Columns

SITES = ("resid_pre", "q", "k", "v", "z", "attn_out", "resid_mid", "post", "mlp_out", "resid_post")
AXES = ("position", "head", "neuron")


class Cell(NamedTuple):
    """One patched pass: `unit` is its head or neuron, if it has only one."""

    site: str
    layers: range
    positions: Sequence[int]
    unit: int | None


@dataclass(frozen=True, eq=False)
class Grid:
    """`units` are the heads or neurons that are patched: one at a time if `by` has their axis, and else together."""

    model: Model
    sites: Sequence[str]
    layers: Sequence[int]
    window: int
    by: Sequence[str]
    units: Sequence[int] | None
    alignment: Alignment

    @classmethod
    def of(
        cls, model: Model, alignment: Alignment, by: Any, sites: Any, layers: Any, window: int, heads: Any, neurons: Any
    ) -> "Grid":
        axes = [axis for axis in (by.replace("_", " ").split() if isinstance(by, str) else by) if axis != "layer"]
        for axis in axes:
            require_choice("axis", axis, ("layer", *AXES))
        by_head, by_neuron = "head" in axes or heads is not None, "neuron" in axes or neurons is not None
        if (by_head and by_neuron) or len(set(axes)) < len(axes):
            raise MechuqError("A sweep goes by heads or by neurons, and not both, and by each axis once.")
        sites = [sites] if isinstance(sites, str) else sites
        sites = tuple((["z"] if by_head else ["post"] if by_neuron else MODULES) if sites is None else sites)
        for site in sites or [""]:
            require_choice("site", site, SITES)
            if not model.has_site(site):
                raise MechuqError(f"{model.name} has no site {site}.")
            if (by_head or by_neuron) and by_head != (site in BY_HEAD):
                raise MechuqError(
                    f"The site {site} has no {'heads: take z, q, k or v' if by_head else 'neurons: take post'}."
                )
        if window < 1:
            raise MechuqError(f"A window has at least one layer, not {window}.")
        widest = max(width(model, site) for site in sites)
        units = _among("heads" if by_head else "neurons", heads if by_head else neurons, widest)
        layers = _among("layers", layers, model.n_layers)
        return cls(model, sites, layers, window, axes, units if by_head or by_neuron else None, alignment)

    @cached_property
    def axes(self) -> dict[str, list[Any]]:
        chosen = {axis: list(self.alignment.labels if axis == "position" else self.units or ()) for axis in self.by}
        return {"site": list(self.sites), "layer": list(self.layers), **chosen}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @cached_property
    def unit_axis(self) -> str | None:
        return next((axis for axis in self.by if axis != "position"), None)

    @cached_property
    def exists(self) -> Bool[np.ndarray, "site layer ..."]:
        """False where a site lacks the unit, as `k` and `v` do with fewer key heads."""
        widths = self.along("site", [width(self.model, site) for site in self.sites])
        return (self.along(self.unit_axis, self.units) if self.unit_axis else min(self.units or [0])) < widths

    def passes(self, columns: Columns) -> Float[Tensor, "site layer ..."]:
        """How many patched passes of one prompt each cell is the mean of."""
        tokens = np.bincount(columns[columns >= 0], minlength=len(self.alignment.labels))
        return torch.tensor(
            self.exists * (self.along("position", tokens) if "position" in self.by else tokens.any())
        ).float()

    def along(self, axis: str, values: Any) -> np.ndarray:
        """A value for each label of one axis, repeated over the whole grid."""
        return np.broadcast_to(np.reshape(values, [-1 if name == axis else 1 for name in self.axes]), self.shape)

    def span(self, layer: int) -> range:
        """The window around a layer, as in ROME."""
        return range(max(0, layer - self.window // 2), min(self.model.n_layers, layer - (-self.window // 2)))

    def cells(self, index: tuple[int, ...], columns: Columns) -> list[Cell]:
        """The passes of one prompt at a place in the grid. A column of several tokens has one for each."""
        at = dict(zip(self.axes, index, strict=True))
        site, layers = self.sites[at["site"]], self.span(self.layers[at["layer"]])
        unit = self.axes[self.unit_axis][at[self.unit_axis]] if self.unit_axis else None
        if not self.exists[index]:
            return []
        if "position" in at:
            return [Cell(site, layers, [one], unit) for one in np.flatnonzero(columns == at["position"]).tolist()]
        positions = np.flatnonzero(columns >= 0).tolist()
        return [Cell(site, layers, positions, unit)] if positions else []

    def edit(self, cell: Cell, donor: Float[Tensor, "layer pos ..."]) -> Edit:
        """Units are picked by a mask, so that the engine can apply the edits of all cells as one."""
        first, last = cell.positions[0], cell.positions[-1]
        where = slice(first, last + 1) if last - first + 1 == len(cell.positions) else list(cell.positions)
        value = donor[cell.layers.start : cell.layers.stop, where]
        return Edit(cell.site, cell.layers, "set", value, cell.positions, strength=self.mask(cell.site, cell.unit))

    def mask(self, site: str, unit: int | None = None) -> Tensor | float:
        """1 at one unit, or at all that are patched."""
        if self.units is None:
            return 1.0
        mask = torch.zeros(width(self.model, site))
        mask[[one for one in self.units if one < len(mask)] if unit is None else unit] = 1
        return mask[:, None] if site in BY_HEAD else mask


def width(model: Model, site: str) -> int:
    """How many heads or neurons a site has."""
    cfg = model.lens.cfg
    if site in BY_HEAD:
        return (cfg.n_key_value_heads or cfg.n_heads) if site in ("k", "v") else cfg.n_heads
    return mlp_width(model) if site == "post" else model.d_model


def _among(name: str, given: Any, count: int) -> Sequence[int]:
    chosen = (
        list(range(count))
        if given is None
        else np.ravel(list(given) if isinstance(given, set | Iterator) else given).tolist()
    )
    if not chosen or len({*chosen}) < len(chosen) or not all(type(one) is int and 0 <= one < count for one in chosen):
        raise MechuqError(f"The {name} are distinct numbers from 0 to {count - 1}, so not {given!r:.60}.")
    return chosen
