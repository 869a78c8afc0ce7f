"""Which hook points hold a model's real heads and neurons.

A bridge gives every model the same names, whatever they hold. Under a mixture of experts, `post` is the MLP's output.
Latent attention has its heads before its positions, and gated attention mixes its gates among its queries. So each of
these sites is measured once, and one that holds something else is refused.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks import hook_name
from mechuq.model import lens as lenses
from mechuq.model.architectures import bare
from mechuq.model.lens import Lens

_QUERIES, _KEYS, _NEURONS = ("q", "rot_q", "z"), ("k", "rot_k", "v"), ("pre", "pre_linear", "post")


def split_value_heads(lens: Lens) -> bool:
    """Make the bridge split `v` and `z` by the size of a value head, and say whether it used that of a query head."""
    sizes = [getattr(bare(block._modules.get("attn")), "v_head_dim", None) for block in lens.blocks]
    points, changed = lens.hook_dict if any(sizes) else {}, False
    for site, heads in (("z", lens.cfg.n_heads), ("v", lens.cfg.n_key_value_heads or lens.cfg.n_heads)):
        for layer, size in enumerate(sizes):
            split: Any = getattr(points.get(hook_name(site, layer)), "hook_conversion", None)
            if size and getattr(split, "d_head", size) != size:
                split.n_heads, split.d_head, changed = heads, size, True
    return changed


class Sites:
    """The sites of one model.

    Attributes:
        shapes: Of one token's heads or neurons, by hook name.
        refusals: Why a hook point does not hold what its name says, by hook name.
    """

    def __init__(self, lens: Lens, device: torch.device) -> None:
        points, self.n_layers = lens.hook_dict, lens.cfg.n_layers
        self._names, self._lens = {*points}, weakref.proxy(lens)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.refusals: dict[str, str] = {}
        layers, sites = range(self.n_layers), (*_QUERIES, *_KEYS, *_NEURONS)
        places = {name: site for site in sites for layer in layers if (name := hook_name(site, layer)) in points}
        tokens = 3 if lens.cfg.n_heads != 3 else 5  # so that positions cannot pass for heads
        seen = _shapes(lens, places, torch.arange(1, tokens + 1, device=device)[None])
        for name, site in places.items():
            if fault := _fault(site, seen.get(name), points[name].name, tokens, lens.cfg.n_heads):
                self.refusals[name] = f"In this model {name} {fault}."
                # The hook factories, which know no model, read it there.
                vars(points[name]).setdefault("refusals", {})[site] = self.refusals[name]
            else:
                self.shapes[name] = seen[name][-1:] if site in _NEURONS else seen[name][2:]

    def refusal(self, site: str) -> str | None:
        """Why a site cannot be read in all layers as one tensor, if it cannot."""
        names = [hook_name(site, layer) for layer in range(self.n_layers)]
        if reasons := [reason for name in names if (reason := self._refusal_at(name))]:
            return reasons[0]
        is_uniform = len({self.shapes.get(name) for name in names}) == 1
        return None if is_uniform else f"In this model the size of {site} differs from layer to layer."

    def require(self, names: Iterable[Any]) -> None:
        """Refuse a hook name that is missing or misleading. A filter, which TransformerLens also takes, passes."""
        for name in names:
            if isinstance(name, str) and (reason := self._refusal_at(name)):
                raise MechuqError(reason)

    def _refusal_at(self, name: str) -> str | None:
        exists = name in self._names or name in self._lens.hook_dict  # which is slow, but may have gained names
        return self.refusals.get(name) if exists else f"The model has no hook point named {name!r}."


@torch.no_grad()
def _shapes(lens: Lens, names: Iterable[str], ids: Tensor) -> dict[str, tuple[int, ...]]:
    seen: dict[str, tuple[int, ...]] = {}
    hooks = [(name, lambda x, hook, name=name: seen.update({name: tuple(x.shape)})) for name in names]
    lenses.final_states(lens, ids, hooks)
    return seen


def _fault(site: str, shape: tuple[int, ...] | None, point: str, tokens: int, heads: int) -> str | None:
    if shape is None:
        return "is never computed"
    if site in _NEURONS:
        is_whole_mlp = point.endswith(("mlp.hook_in", "mlp.hook_out"))
        return "holds no neurons, since they lie inside a mixture of experts: take mlp_out" if is_whole_mlp else None
    has_heads = len(shape) == 4 and shape[1] == tokens
    if has_heads and (shape[2] == heads if site in _QUERIES else heads % shape[2] == 0):
        return None
    return f"does not hold one vector for each token and head: take {'attn_out' if site == 'z' else 'z'}"
