"""Where a patched path ends: the inputs of heads and MLPs, or the logits.

Modules are ordered by depth. A layer's attention is at twice its number, and its MLP one deeper, or beside it if the
two are parallel. The logits come after all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from mechuq.engine.model import Model
from mechuq.engine.wiring import HEAD_INPUTS
from mechuq.errors import MechuqError
from mechuq.hooks import MODULES, Edit, hook_name
from mechuq.hooks.indices import head_pairs

LOGITS = "logits"
_STREAM = {"resid_pre": 0, "resid_mid": 1, "resid_post": 2}
_FORMS = '("q", layer, head), the same with "k", "v" or "qkv", ("mlp", layer), "logits", or a list of those'


class Receiver(NamedTuple):
    """Its `site` is the first that depends on its input alone: `q`, `k`, `v`, `mlp_out`, or the logits.

    It is `z` for all the inputs of a head that shares its keys and values, whose neighbours must not see the change.
    """

    depth: int
    site: str
    layer: int
    heads: tuple[int, ...] | None = None

    def setting(self, seen: Tensor, positions: range) -> Edit:
        """The edit that gives it what its site held in another pass."""
        value = seen if self.heads is None else seen[:, self.heads]
        return Edit(self.site, self.layer, "set", value, positions, self.heads)

    def __str__(self) -> str:
        if self.heads is None:
            return "the logits" if self.site == LOGITS else f"MLP {self.layer}"
        return f"{'qkv' if self.site == 'z' else self.site} of " + " ".join(
            f"{self.layer}.{head}" for head in self.heads
        )


@dataclass(frozen=True)
class Path:
    """The `receivers` by depth, and whether the MLPs on the way to them pass a change on."""

    receivers: Sequence[Receiver]
    through_mlps: bool
    is_parallel: bool

    @classmethod
    def of(cls, model: Model, to: Any, through_mlps: bool) -> "Path":
        for site in MODULES:
            model.require_site(site)
        is_parallel, heads = bool(model.lens.cfg.parallel_attn_mlp), defaultdict[Receiver, set[int]](set)
        for receiver in _receivers(model, to, is_parallel):
            heads[receiver._replace(heads=None)].update(receiver.heads or ())
        receivers = [one._replace(heads=tuple(sorted(heads[one])) or None) for one in sorted(heads)]
        if not receivers:
            raise MechuqError(f"A path goes to {_FORMS}, and not to nothing.")
        if through_mlps and len(receivers) > 1 and receivers[-1].site == LOGITS:
            raise MechuqError("Through the MLPs, a path to the logits would overwrite all others: patch it alone.")
        return cls(receivers, through_mlps, is_parallel)

    def after(self, site: str, layer: int) -> list[Receiver]:
        """The receivers that a patch here can reach."""
        return [one for one in self.receivers if one.depth >= _first_reader(site, layer)]

    def stages(self, site: str, layer: int) -> list[list[Receiver]]:
        """Those, in groups that get the change together. Each group also sees what the groups before have done."""
        groups = groupby(self.after(site, layer), lambda one: self.through_mlps or one.depth)
        return [list(group) for _, group in groups]

    def frozen(self, site: str, layer: int, n_layers: int) -> dict[str, range]:
        """The layers in which each module's output is kept from seeing a patch here."""
        first = _first_reader(site, layer)
        starts = {"attn_out": (first + 1) // 2, "mlp_out": (first + self.is_parallel) // 2}
        return {module: range(starts[module], n_layers) for module in (MODULES[:1] if self.through_mlps else MODULES)}

    def __str__(self) -> str:
        way = "the paths through MLPs" if self.through_mlps else "the direct path"
        return f"on {way} to {', '.join(map(str, self.receivers))}"


def output_of(site: str) -> str:
    """Where a patch at this site enters the stream."""
    return site if site in _STREAM else "mlp_out" if site in ("post", "mlp_out") else "attn_out"


def _first_reader(site: str, layer: int) -> int:
    return 2 * layer + (_STREAM | {"attn_out": 1, "mlp_out": 2})[output_of(site)]


def _receivers(model: Model, to: Any, is_parallel: bool) -> Iterator[Receiver]:
    match to:
        case pd.DataFrame():  # such as a sweep's `top`, whose site may say which input
            for site, rows in to.assign(site=to.get("site", "z")).groupby("site"):
                heads = [(site if site in HEAD_INPUTS else "qkv", *pair) for pair in head_pairs(rows) or ()]
                yield from _receivers(model, heads, is_parallel)
        case Tensor() | np.ndarray() | zip():
            yield from _receivers(model, head_pairs(to), is_parallel)
        case "logits":
            yield Receiver(2 * model.n_layers, LOGITS, model.n_layers)
        case ("mlp", Integral() as layer):
            model.sites.require([hook_name("mlp_out", int(layer))])
            yield Receiver(2 * int(layer) + (not is_parallel), "mlp_out", int(layer))
        case (str() as sites, Integral() as layer, *heads) if sites and {*sites} <= {*"qkv"}:
            yield from (_of_heads(model, site, int(layer), heads) for site in _inputs(model, sites, layer, heads))
        case tuple((Integral() as layer, Integral() as head)):
            yield from _receivers(model, ("qkv", layer, head), is_parallel)
        case [*several] if not any(isinstance(one, Integral) for one in several):
            yield from (receiver for one in several for receiver in _receivers(model, one, is_parallel))
        case _:
            raise MechuqError(f"A path goes to {_FORMS}, and not to {to!r:.60}.")


def _inputs(model: Model, sites: str, layer: Any, heads: Sequence[Any]) -> str:
    """Under grouped-query attention, a number is that of a head at `q`, and of a key head at `k` and `v`."""
    counts = {model.sites.shapes.get(hook_name(site, int(layer)), (0,))[0] for site in sites}
    if not heads or "q" not in sites or len(counts) == 1:
        return sites
    if {*sites} != {*HEAD_INPUTS}:
        raise MechuqError(f'Heads share their keys and values here, so take "qkv", or "q" apart, and not {sites!r}.')
    return "z"


def _of_heads(model: Model, site: str, layer: int, heads: Sequence[Any]) -> Receiver:
    model.sites.require([name := hook_name(site, layer)])
    count = model.sites.shapes[name][0]
    if not all(isinstance(head, Integral) and 0 <= int(head) < count for head in heads):
        raise MechuqError(f"Layer {layer} has {count} {'key ' if site in 'kv' else ''}heads at {site}, so not {heads}.")
    return Receiver(2 * layer, site, layer, tuple(map(int, heads or range(count))))
