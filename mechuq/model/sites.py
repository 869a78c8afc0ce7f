"""Which hook points hold a model's real heads, neurons and modules' outputs.

A bridge gives every model the same names, whatever they hold. Under a mixture of experts, `post` is the MLP's output.
Latent attention has its heads before its positions, and gated attention mixes its gates among its queries. So each of
these sites is measured once, and one that holds something else is refused.
"""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks import MODULES, Hook, hook_name
from mechuq.hooks.sites import PATTERNS
from mechuq.model import lens as lenses
from mechuq.model.architectures import bare
from mechuq.model.checks import is_close, require_finite
from mechuq.model.lens import Lens, Resid
from mechuq.model.precision import in_float32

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
        read_only: The hook points at which a change has no effect.
        is_additive: Whether `resid_post = resid_pre + attn_out + mlp_out` in every layer.
    """

    def __init__(self, lens: Lens, device: torch.device) -> None:
        lenses.name_mixers_as_attention(lens)
        points, self.n_layers = lens.hook_dict, lens.cfg.n_layers
        self._names, self._lens, self._mixers = {*points}, weakref.proxy(lens), {*lenses.mixers(lens)}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.refusals: dict[str, str] = {}
        self.read_only: set[str] = set()
        tokens = 3 if lens.cfg.n_heads != 3 else 5  # so that positions cannot pass for heads
        ids = torch.arange(1, tokens + 1, device=device)[None]
        self._measure_units(ids)
        with in_float32(lens):  # since rounding to 16 bits would hide a small term
            self.is_additive = self._try_modules(ids)

    def _measure_units(self, ids: Int[Tensor, "1 pos"]) -> None:
        places, points = self._places((*_QUERIES, *_KEYS, *_NEURONS)), self._lens.hook_dict
        seen = _activations(self._lens, ids, [*places, *self._places(PATTERNS)])
        for name, site in places.items():
            shape = tuple(seen[name].shape) if name in seen else ()
            if fault := _fault(site, shape, points[name].name, ids.shape[1], self._lens.cfg.n_heads):
                self._refuse(name, site, fault)
            else:
                self.shapes[name] = shape[-1:] if site in _NEURONS else shape[2:]
        for layer in range(self.n_layers):
            scores, pattern = (hook_name(site, layer) for site in PATTERNS)
            # Where the bridge leaves attention to Hugging Face, it shows the finished pattern under both names.
            if scores in seen and pattern in seen and torch.equal(seen[scores], seen[pattern]):
                self._refuse(scores, "attn_scores", "holds the pattern, after the softmax")
                self.read_only.add(pattern)

    def _try_modules(self, ids: Int[Tensor, "1 pos"]) -> bool:
        """Three rows enter each layer alike. The second has its attention's output replaced, and the third its MLP's.

        Returns whether the stream is additive.
        """
        writes: list[Hook] = [(name, _first_row_for_all) for name in self._places(["resid_pre"])]
        writes += [
            (name, partial(_overwrite, row=1 + MODULES.index(site))) for name, site in self._places(MODULES).items()
        ]
        sites, is_additive = ("resid_pre", *MODULES, "resid_post"), True
        seen = _activations(self._lens, ids.expand(3, -1), self._places(sites), writes)
        for activation in seen.values():
            require_finite(activation)
        for layer in range(self.n_layers):
            *parts, post = (seen.get(hook_name(site, layer)) for site in sites)
            assert post is not None
            terms = [part.reshape_as(post).to(post.device) for part in parts if part is not None]
            if len(terms) == len(parts) and is_close(torch.stack(terms).sum(0), post):
                continue
            is_additive = False
            for site, changed in zip(MODULES, post[1:], strict=True):
                if torch.equal(changed, post[0]):
                    self._refuse(hook_name(site, layer), site, "is missing, or does not reach the residual stream")
                elif (changed == changed[0]).all():
                    self._refuse(hook_name(site, layer), site, "includes the residual stream")
        return is_additive

    def _places(self, sites: Iterable[str]) -> dict[str, str]:
        """The site of each of these hook points that the model has, by name."""
        layers = range(self.n_layers)
        return {name: site for site in sites for layer in layers if (name := hook_name(site, layer)) in self._names}

    def _refuse(self, name: str, site: str, fault: str) -> None:
        self.refusals[name] = f"In this model {name} {fault}."
        if name in self._names:  # the hook factories, which know no model, read it there
            vars(self._lens.hook_dict[name]).setdefault("refusals", {})[site] = self.refusals[name]

    def layers_with(self, site: str) -> list[int]:
        names = [hook_name(site, layer) for layer in range(self.n_layers)]
        return [layer for layer, name in enumerate(names) if name in self._names and name not in self.refusals]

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

    def require_writable(self, names: Iterable[str]) -> None:
        for name in names:
            self.require([name])
            if name in self.read_only:
                raise MechuqError(f"In this model {name} can be read, but a change there has no effect: edit z.")

    def _refusal_at(self, name: str) -> str | None:
        if name in self._names or name in self.refusals or name in self._lens.hook_dict:  # which is slow
            return self.refusals.get(name)
        if any(name.startswith(f"blocks.{layer}.attn.") for layer in self._mixers):
            layers = [layer for layer in range(self.n_layers) if layer not in self._mixers]
            return f"This model has no {name}, since it has attention heads only in the layers {layers}: take attn_out."
        return f"The model has no hook point named {name!r}."


@torch.no_grad()
def _activations(lens: Lens, ids: Tensor, names: Iterable[str], writes: Sequence[Hook] = ()) -> dict[str, Tensor]:
    seen: dict[str, Tensor] = {}
    reads = [(name, lambda x, hook, name=name: seen.update({name: x.clone()})) for name in names]
    lenses.final_states(lens, ids, [*writes, *reads])
    return seen


def _first_row_for_all(resid: Resid, hook: object) -> Resid:
    return resid[:1].expand_as(resid).clone()


def _overwrite(output: Tensor, hook: object, row: int) -> Tensor:
    """With one vector at all positions, which is not constant, since a norm could cancel that."""
    by_row = output.reshape(3, -1, output.shape[-1]).clone()  # OPT's MLP has the rows end to end
    by_row[row] = torch.linspace(-1, 1, output.shape[-1], device=output.device) * by_row[row].abs().max().clamp_min(1)
    return by_row.view_as(output)


def _fault(site: str, shape: tuple[int, ...], point: str, tokens: int, heads: int) -> str | None:
    if not shape:
        return "is never computed"
    if site in _NEURONS:
        is_whole_mlp = point.endswith(("mlp.hook_in", "mlp.hook_out"))
        return "holds no neurons, since they lie inside a mixture of experts: take mlp_out" if is_whole_mlp else None
    has_heads = len(shape) == 4 and shape[1] == tokens
    if has_heads and (shape[2] == heads if site in _QUERIES else heads % shape[2] == 0):
        return None
    return f"does not hold one vector for each token and head: take {'attn_out' if site == 'z' else 'z'}"
