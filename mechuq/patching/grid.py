"""The cells of a sweep: its sites, layers, positions, and heads, neurons or directions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechuq.engine.model import Model
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES, Edit, hook_name
from mechuq.hooks.indices import Head, head_pairs, heads_by_layer
from mechuq.hooks.sites import BY_HEAD
from mechuq.model.device import send
from mechuq.patching.alignment import Columns
from mechuq.patching.branches import setting, unit_shapes
from mechuq.patching.directions import Directions
from mechuq.patching.receivers import Path, output_of

SITES = ("resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "post", "mlp_out", "resid_post")
AXES = ("position", "head", "neuron", "direction")
Index = tuple[int, ...]  # a place in a grid


class Cell(NamedTuple):
    """One patched pass: `unit` is its head or neuron, if it has only one."""

    site: str
    layers: range
    positions: Sequence[int]
    unit: int | None


@dataclass(frozen=True, eq=False)
class Grid:
    """All the cells of a sweep.

    `units` are the heads, neurons or `directions` that are patched: one at a time if `by` has their axis, and else
    together. `pairs` narrow the heads in each layer. `labels` name the columns of tokens. A `path` lets only its
    receivers see a patch.
    """

    model: Model
    sites: Sequence[str]
    layers: Sequence[int]
    window: int = 1
    by: Sequence[str] = ()
    units: Sequence[int] | None = None
    labels: Sequence[Any] = (0,)
    pairs: Sequence[Head] | None = None
    directions: Directions | None = None
    path: Path | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        labels: Sequence[Any],
        by: Any,
        sites: Any,
        layers: Any,
        window: int,
        heads: Any,
        neurons: Any,
        directions: Directions | None = None,
        path: Path | None = None,
    ) -> "Grid":
        axes = [axis for axis in (by.replace("_", " ").split() if isinstance(by, str) else by) if axis != "layer"]
        for axis in axes:
            require_choice("axis", axis, ("layer", *AXES))
        by_head, by_neuron = "head" in axes or heads is not None, "neuron" in axes or neurons is not None
        if (by_head and by_neuron) or len(set(axes)) < len(axes):
            raise MechuqError("A sweep goes by heads or by neurons, and not both, and by each axis once.")
        if window < 1 or (window > 1 and (path or directions)):
            raise MechuqError(f"A window has at least one layer, and only one with `to` or `along`: not {window}.")
        if directions:
            if by_head or "neuron" in axes:
                raise MechuqError('A sweep along directions has no heads or neurons: take by="direction".')
            site, layer = directions.home
            sites, layers, by_neuron = sites or site or "resid_pre", layer if layers is None else layers, False
        elif "direction" in axes:
            raise MechuqError("A sweep by direction needs them: give `along` a matrix, or a sparse autoencoder.")
        if pairs := head_pairs(heads):
            layers, heads = [*heads_by_layer(pairs)] if layers is None else layers, sorted({head for _, head in pairs})
            _among("layers", [*heads_by_layer(pairs)], model.n_layers)
        sites = [sites] if isinstance(sites, str) else sites
        sites = tuple((["z"] if by_head else ["post"] if by_neuron else MODULES) if sites is None else sites)
        if path and layers is None:
            layers = [at for at in range(model.n_layers) if any(path.after(site, at) for site in sites)] or None
        layers = _among("layers", layers, model.n_layers)
        if len({*sites}) < len(sites):
            raise MechuqError(f"A sweep has each site once, unlike {sites}.")
        for site in sites or [""]:
            require_choice("site", site, SITES)
            if not {*layers} & {*model.layers_with(site)}:
                model.sites.require([hook_name(site, layers[0])])
            model.sites.require_writable(hook_name(site, at) for at in {*layers} & {*model.layers_with(site)})
            if (by_head or by_neuron) and by_head != (site in BY_HEAD):
                raise MechuqError(
                    f"The site {site} has no {'heads: take z, q, k or v' if by_head else 'neurons: take post'}."
                )
        if path and not any(path.after(site, at) for site in sites for at in layers):
            raise MechuqError(f"Nothing at {' or '.join(sites)} in the layers {layers} lies {path}.")
        if directions:
            directions = _fitted(model, directions, sites, neurons)
            return cls(model, sites, layers, window, axes, directions.chosen, labels, None, directions, path)
        widest = max(shape[0] for site in sites for shape in unit_shapes(model, site).values())
        units = _among("heads" if by_head else "neurons", heads if by_head else neurons, widest)
        grid = cls(
            model, sites, layers, window, axes, units if by_head or by_neuron else None, labels, pairs, None, path
        )
        if pairs and not grid.exists.any():
            raise MechuqError(f"None of the heads {pairs!r:.60} lies in the layers {layers}.")
        return grid

    @cached_property
    def axes(self) -> dict[str, list[Any]]:
        chosen = {axis: list(self.labels if axis == "position" else self.units or ()) for axis in self.by}
        return {"site": list(self.sites), "layer": list(self.layers), **chosen}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def is_by_layer(self) -> bool:
        """Whether each cell is all of one site in one layer, and every layer has its cells."""
        return (
            not self.by and self.units is None and self.window == 1 and [*self.layers] == [*range(self.model.n_layers)]
        )

    @property
    def compared_sites(self) -> list[str]:
        """Those at which the unpatched pass is needed: to measure a change from it, or to freeze a module."""
        on_paths = [*MODULES, *map(output_of, self.sites)] if self.path else []
        return list(dict.fromkeys([*on_paths, *(self.sites if self.directions else ())]))

    @cached_property
    def unit_axis(self) -> str | None:
        return next((axis for axis in self.by if axis != "position"), None)

    @cached_property
    def unit_shapes(self) -> dict[str, dict[int, tuple[int, ...]]]:
        if self.directions:
            shapes = dict.fromkeys(range(self.model.n_layers), tuple(self.directions.vectors.shape[:1]))
            return dict.fromkeys(self.sites, shapes)
        return {site: unit_shapes(self.model, site) for site in [*self.sites, "z"]}

    def width(self, site: str, layers: Iterable[int] | None = None) -> int:
        """The most heads or neurons that a site has in these layers, or in any."""
        shapes = self.unit_shapes[site]
        return max(shapes.get(layer, (0,))[0] for layer in layers or shapes)

    @cached_property
    def exists(self) -> Bool[np.ndarray, "site layer ..."]:
        """False where a layer lacks the site, or a site the unit, as `k` and `v` do with fewer key heads."""
        widths = np.array([[self.width(site, self.span(layer)) for layer in self.layers] for site in self.sites])
        units = (
            self.along(self.unit_axis, self.units) if self.unit_axis else np.full(self.shape, min(self.units or [0]))
        )
        exists = units < widths.reshape(*widths.shape, *[1] * len(self.by))
        if self.pairs is None:
            return exists
        asked = np.array(
            [self._chosen(self.span(layer), max(map(self.width, self.sites))).any(0).numpy() for layer in self.layers]
        )
        layers = self.along("layer", range(len(self.layers)))
        return exists & (asked[layers, units] if self.unit_axis else asked.max(1)[layers])

    def passes(self, columns: Columns) -> Float[Tensor, "site layer ..."]:
        """How many patched passes of one prompt each cell is the mean of."""
        tokens = np.bincount(columns[columns >= 0], minlength=len(self.labels))
        return torch.tensor(
            self.exists * (self.along("position", tokens) if "position" in self.by else tokens.any())
        ).float()

    def along(self, axis: str, values: Any) -> np.ndarray:
        """A value for each label of one axis, repeated over the whole grid."""
        return np.broadcast_to(np.reshape(values, [-1 if name == axis else 1 for name in self.axes]), self.shape)

    def span(self, layer: int) -> range:
        """The window around a layer, as in ROME."""
        return range(max(0, layer - self.window // 2), min(self.model.n_layers, layer + math.ceil(self.window / 2)))

    def cells(self, index: Index, columns: Columns, positions: Sequence[int]) -> list[Cell]:
        """The passes that patch one prompt's `positions` at a place in the grid. A column has one for each token.

        Positions past the prompt's `columns` are in the pass of its last token.
        """
        if not positions or not self.exists[index]:
            return []
        at = dict(zip(self.axes, index, strict=True))
        site, layers = self.sites[at["site"]], self.span(self.layers[at["layer"]])
        unit = self.axes[self.unit_axis][at[self.unit_axis]] if self.unit_axis else None
        if "position" not in at:
            return [Cell(site, layers, positions, unit)]
        tokens = np.flatnonzero(columns == at["position"]).tolist()
        ends = {one: positions[-1] if one == len(columns) - 1 else one for one in tokens if one in positions}
        return [Cell(site, layers, range(one, end + 1), unit) for one, end in ends.items()]

    def edits(self, cell: Cell, value: Float[Tensor, "layer pos ..."], way: Tensor | None = None) -> list[Edit]:
        """Those that patch a cell, or move it some of the `way`. Along directions, `value` is their changes."""
        if self.directions:
            shift = self.directions.shift(value, cell.unit, way, each_alone=self.unit_axis is not None)
            return [Edit(cell.site, cell.layers, "add", shift, cell.positions)]
        strength: Tensor | float = 1.0 if way is None else way
        if self.units is not None:  # picked by a mask, so that the engine can apply the edits of all cells as one
            mask = self._chosen(cell.layers, self.width(cell.site), cell.unit)[:, None]
            mask = mask[..., None] if cell.site in BY_HEAD else mask
            strength = mask if way is None else way * send(mask, way.device)
        return setting(self.unit_shapes[cell.site], cell.site, cell.layers, value, cell.positions, strength)

    def _chosen(self, layers: range, width: int, unit: int | None = None) -> Float[Tensor, "#layer unit"]:
        """1 for those of a site's `width` units that are patched: this `unit`, or else all that were asked for."""
        mask = torch.zeros(1, width)
        mask[0, [one for one in self.units or () if one < width] if unit is None else unit] = 1
        if self.pairs is None:
            return mask
        return mask * torch.tensor([[(layer, head) in self.pairs for head in range(width)] for layer in layers])


def _fitted(model: Model, directions: Directions, sites: Sequence[str], chosen: Any) -> Directions:
    count, width = directions.vectors.shape
    for site in sites:
        if site in BY_HEAD:
            raise MechuqError(f"The site {site} has a space for each head: patch along directions at attn_out.")
        if model.width(site) != width:
            raise MechuqError(f"{site} has {model.width(site)} dimensions, and a direction {width}: they are the rows.")
    return replace(directions, chosen=_among("directions", chosen, count))


def _among(name: str, given: Any, count: int) -> Sequence[int]:
    if given is None or isinstance(given, slice):
        given = range(count)[given or slice(None)]
    given = given.tolist() if isinstance(given, Tensor) else given
    given = list(given) if isinstance(given, set | Iterator) else given
    chosen = np.ravel(given).tolist()
    are_distinct = len({*chosen}) == len(np.atleast_1d(given)) == len(chosen) > 0  # and are not rows, such as pairs
    if not are_distinct or not all(type(one) is int and 0 <= one < count for one in chosen):
        raise MechuqError(f"The {name} are distinct numbers from 0 to {count - 1}, so not {given!r:.60}.")
    return chosen
