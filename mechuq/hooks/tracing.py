"""Hooks for causal tracing: corrupt a pass, record one, and restore parts of one in another.

No hook writes in place, since that would change tensors that earlier hooks have kept.
"""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks.sites import EVERYWHERE, MODULES, Hook, hook_name

Activation = Float[Tensor, "batch pos ..."]


def noise(tensor: Float[Tensor, "noised d_model"]) -> list[Hook]:
    """Add `tensor` to the first embeddings of every row. Positions past its end are left alone.

    A pass over one token is left alone too, unless the tensor has one row: `generate` feeds new tokens so.
    """

    def add(embeddings: Activation, hook: object) -> Activation:
        count = embeddings.shape[1]
        if count == 1 < len(tensor):
            return embeddings
        noised = embeddings.clone()
        noised[:, : len(tensor)] += tensor[:count].to(embeddings)
        return noised

    return [(hook_name("embed"), add)]


def record(
    store: MutableMapping[str, Activation],
    layers: Iterable[int],
    sites: Sequence[str] = MODULES,
    positions: slice = EVERYWHERE,
) -> list[Hook]:
    """Copy activations into `store`, under their hook names as in a TransformerLens cache.

    `positions` indexes the axis after the batch, which for attention patterns is the heads.
    """

    def keep(activation: Activation, hook: object, name: str) -> None:
        store[name] = activation[:, positions].detach().clone()

    names = dict.fromkeys(hook_name(site, layer) for layer in layers for site in sites)
    return [(name, partial(keep, name=name)) for name in names]


def restore(
    clean: Mapping[str, Activation],
    layer: int,
    site: str,
    positions: slice | Sequence[int] = EVERYWHERE,
    rows: slice | Sequence[int] = EVERYWHERE,
) -> list[Hook]:
    """Replace one site's activation by the one in `clean`, which `record` or `run_with_cache` filled.

    The two passes are aligned at their last position, so this one may start after a cached prefix. That
    suits one pass, and not the many of `generate`.
    """
    name = hook_name(site, layer)

    def replace(activation: Activation, hook: object) -> Activation:
        source = clean[name][:, -activation.shape[1] :].to(activation).expand_as(activation)
        restored = activation.clone()
        for row in torch.arange(len(activation))[rows].tolist():
            restored[row, positions] = source[row, positions]
        return restored

    return [(name, replace)]


def fork(
    clean: Mapping[str, Activation],
    layers: Iterable[int],
    sites: Sequence[str] = MODULES,
    positions: slice | Sequence[int] = EVERYWHERE,
) -> list[Hook]:
    """Run every restoration in one pass over one sequence.

    A restored pass equals the unrestored one below its layer. So at each layer, a copy of row 0 joins the batch
    for each site, and has that site restored. The output has row 0, then a row per layer (rising) and site.
    """

    def branch(resid: Activation, hook: object, expected: int) -> Activation:
        if len(resid) != expected:
            raise MechuqError(f"A fork takes one sequence at a time, and found {len(resid)} rows, not {expected}.")
        return torch.cat([resid, *[resid[:1]] * len(sites)])

    found: list[Hook] = []
    for index, layer in enumerate(sorted(layers)):
        first = 1 + index * len(sites)
        found.append((hook_name("resid_pre", layer), partial(branch, expected=first)))
        for row, site in enumerate(sites, first):
            found += restore(clean, layer, site, positions, rows=[row])
    return found
