"""Hooks for causal tracing: corrupt a pass, record one, and restore parts of one in another."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks.indices import Head, head_pairs, heads_by_layer
from mechuq.hooks.passes import Mask, Padding, PassCounter
from mechuq.hooks.sites import (
    BY_HEAD,
    EVERYWHERE,
    MODULES,
    ROUTING,
    Hook,
    hook_name,
    parse_site,
    positions_first,
    require_axes,
    require_real,
    written,
)

Activation = Float[Tensor, "batch pos ..."]
Choice = slice | Sequence[int]
Heads = Choice | Sequence[Head] | None

_AXES = {"positions": 1, "heads": 2}
_ORIGIN = "mechuq_origin"  # on a recorded part: for each axis that was cut, its whole size and the indices kept


def noise(tensor: Float[Tensor, "noised d_model"], attention_mask: Mask | None = None) -> list[Hook]:
    """Add `tensor` to the first embeddings of every row. Later positions and generated tokens are left alone.

    With the `attention_mask` of a padded batch, the noise starts at each row's first token, and no pad gets any.
    """
    padding, counter = Padding(attention_mask), PassCounter()

    def add(embeddings: Activation, hook: object) -> Activation:
        rows, count = embeddings.shape[:2]
        if counter.is_generated(count) or count == 1 < len(tensor):
            return embeddings
        noised, prompt = embeddings.clone(), count if padding.mask is None else padding.mask.shape[1]
        for row, tokens in enumerate(padding.tokens(rows, count)):
            first = tokens[tokens < prompt][: len(tensor)]
            noised[row, first] += tensor[: len(first)].to(embeddings)
        return noised

    return [(hook_name("embed"), add)]


def record(
    store: MutableMapping[str, Activation],
    layers: Iterable[int] | None = None,
    sites: Sequence[str] = MODULES,
    positions: Choice = EVERYWHERE,
    heads: Heads = None,
) -> list[Hook]:
    """Copy activations into `store`, with the names and axes of a TransformerLens cache. Each pass replaces the last.

    In an attention pattern, `positions` are those of the queries. A tensor of only some `positions` or `heads`
    remembers which they are, so that `restore` puts them back there. Heads that are `(layer, head)` pairs need no
    `layers`, here and in `restore` and `fork`.
    """

    def keep(activation: Activation, hook: object, name: str, site: str, heads: Choice | None) -> None:
        require_real(site, hook)
        kept, origin = positions_first(site, activation).detach(), dict[str, tuple[int, list[int]]]()
        for axis, choice in (("positions", positions), ("heads", heads)):
            if not _is_all(choice):
                size = kept.shape[_AXES[axis]]
                index = _chosen(axis, choice, size, name)
                kept = kept.index_select(_AXES[axis], index.to(kept.device))
                origin[axis] = size, (index - size if axis == "positions" and _is_from_end(choice) else index).tolist()
        store[name] = positions_first(site, kept).clone()
        if origin:
            setattr(store[name], _ORIGIN, origin)

    sites = _listed(sites)
    short = {site: _short_name(site, positions, heads) for site in sites}
    chosen = _by_layer(layers, heads)
    names = {hook_name(site, layer): (short[site], own) for layer, own in chosen.items() for site in sites}
    return [(name, partial(keep, name=name, site=site, heads=own)) for name, (site, own) in names.items()]


def restore(
    clean: Mapping[str, Activation],
    layer: int | None,
    site: str,
    positions: Choice = EVERYWHERE,
    rows: Choice = EVERYWHERE,
    heads: Heads = None,
) -> list[Hook]:
    """Replace one site's activation by the one in `clean`, which `record` or `run_with_cache` filled.

    If `record` kept only some positions or heads, those are restored. A cache must be whole, with no `pos_slice`.
    The two passes are aligned at their last position, so this one may start after a cached prefix. Under
    `generate` it patches the prompt alone: a pass over one token that follows one over several is left as it is.
    """
    chosen = _by_layer(None if layer is None else [layer], heads)
    return [_restoring(clean, at, site, positions, rows, own) for at, own in chosen.items()]


def _restoring(
    clean: Mapping[str, Activation], layer: int, site: str, positions: Choice, rows: Choice, heads: Choice | None
) -> Hook:
    if parse_site(site)[1] not in (None, layer):
        raise MechuqError(f"The hook point {site} is not in layer {layer}.")
    name, site, counter = hook_name(site, layer), _short_name(site, positions, heads), PassCounter()

    def replace(activation: Activation, hook: object) -> Activation:
        require_real(site, hook)
        restored = positions_first(site, activation).clone()
        source, is_recorded = _in_place(site, clean[name], restored.shape[1])
        count, recorded = restored.shape[1], source.shape[1]
        # Without a cache, `generate` reads the prompt again with each new token.
        was_prompt_read, is_one_longer = 1 < recorded <= counter.prompt, count == counter.prompt + 1
        if counter.is_generated(count) or (site.endswith(ROUTING) and count != recorded):
            return activation
        prompt = restored[:, :recorded][..., : source.shape[-1]] if was_prompt_read and is_one_longer else restored
        source = _fitted(source[:, -count:], prompt, name)
        choices: dict[str, Choice | None] = {"rows": rows, "positions": positions}
        choices |= {"heads": heads} if site in BY_HEAD else {}
        axes = [
            _restored(axis, choices[axis], size, is_recorded.get(axis), name)
            for axis, size in zip(choices, prompt.shape, strict=False)
        ]
        index = torch.meshgrid(*axes, indexing="ij")
        prompt[index] = source[index]
        return written(site, activation, restored)

    return name, replace


def fork(
    clean: Mapping[str, Activation],
    layers: Iterable[int] | None = None,
    sites: Sequence[str] = MODULES,
    positions: Choice = EVERYWHERE,
    heads: Heads = None,
) -> list[Hook]:
    """Run every restoration in one pass over one sequence.

    A restored pass equals the unrestored one below its layer. So at each layer, a copy of row 0 joins the batch
    for each site, and has that site restored. The output has row 0, then a row per layer (rising) and site.
    """

    def branch(resid: Activation, hook: object, expected: int) -> Activation:
        if len(resid) != expected:
            raise MechuqError(f"A fork takes one sequence at a time, and found {len(resid)} rows, not {expected}.")
        return torch.cat([resid, *[resid[:1]] * len(sites)])

    sites = _listed(sites)
    found: list[Hook] = []
    for index, (layer, own) in enumerate(sorted(_by_layer(layers, heads).items())):
        first = 1 + index * len(sites)
        found.append((hook_name("resid_pre", layer), partial(branch, expected=first)))
        for row, site in enumerate(sites, first):
            found += restore(clean, layer, site, positions, [row], own)
    return found


def _by_layer(layers: Iterable[int] | None, heads: Any) -> Mapping[int, Choice | None]:
    """The heads of each layer. With pairs, `layers` picks among theirs."""
    if (pairs := head_pairs(heads)) is None:
        if layers is None:
            raise MechuqError("These hooks need their layers, or heads as a list of (layer, head) pairs.")
        return dict.fromkeys(layers, heads)
    named = heads_by_layer(pairs)
    chosen = {layer: named[layer] for layer in (named if layers is None else layers) if layer in named}
    if not chosen:
        raise MechuqError(f"None of the heads {pairs!r:.60} lies in the layers {layers!r:.60}.")
    return chosen


def _listed(sites: Sequence[str]) -> Sequence[str]:
    return [sites] if isinstance(sites, str) else sites


def _short_name(site: str, positions: Choice, heads: Heads) -> str:
    short, _ = parse_site(site)
    require_axes(short, None if _is_all(positions) else positions, heads)
    return short


def _is_all(choice: Choice | None) -> bool:
    return choice is None or (isinstance(choice, slice) and choice == EVERYWHERE)


def _chosen(axis: str, choice: Choice | None, size: int, name: str) -> Tensor:
    index = EVERYWHERE if choice is None else list(choice) if isinstance(choice, Sequence) else choice
    try:
        return torch.arange(size)[index].reshape(-1)
    except IndexError as error:
        raise MechuqError(f"{name} has {size} {axis} in this pass, so not {choice!r:.60}.") from error


def _is_from_end(choice: Choice | None) -> bool:
    return (choice.start or 0) < 0 if isinstance(choice, slice) else bool((torch.as_tensor(choice) < 0).all())


def _in_place(site: str, kept: Tensor, count: int) -> tuple[Tensor, dict[str, Bool[Tensor, " index"]]]:
    """A recorded part at its own place among zeros, and for each axis that was cut, where that is.

    Positions that were counted from the end have their place in any pass, here one of `count` tokens.
    """
    whole, is_recorded = positions_first(site, kept), {}
    for axis, (recorded_size, indices) in getattr(kept, _ORIGIN, {}).items():
        size = max(recorded_size, count) if min(indices, default=0) < 0 else recorded_size
        dim, index = _AXES[axis], torch.arange(size)[indices]
        zeros = whole.new_zeros(*whole.shape[:dim], size, *whole.shape[dim + 1 :])
        whole = zeros.index_copy(dim, index.to(whole.device), whole)
        is_recorded[axis] = torch.isin(torch.arange(size), index)
    return whole, is_recorded


def _restored(axis: str, choice: Choice | None, size: int, is_recorded: Tensor | None, name: str) -> Tensor:
    """The indices to restore along one axis: those chosen, or else all that were recorded."""
    index = _chosen(axis, choice, size, name)
    if is_recorded is not None:
        known = index[is_recorded[-size:][index]]
        if len(known) < len(index) and not _is_all(choice):
            recorded = is_recorded.nonzero()[:, 0].tolist()
            raise MechuqError(f"{name} was recorded at the {axis} {recorded!r:.60}, so not at {choice!r:.60}.")
        index = known
    if not len(index):
        raise MechuqError(f"This pass has none of the {axis} at which {name} is to be restored.")
    return index


def _fitted(source: Tensor, target: Tensor, name: str) -> Tensor:
    """Only rows are broadcast: one position or head would otherwise be copied over all."""
    if source.shape[1:] != target.shape[1:] or len(source) not in (1, len(target)):
        raise MechuqError(
            f"As [batch, position, ...], {name} is {tuple(source.shape)} in the clean pass, and {tuple(target.shape)} "
            "in this one. A sliced cache does not say where it came from: keep it whole, or use `record`."
        )
    return source.to(target.device, target.dtype).expand_as(target)
