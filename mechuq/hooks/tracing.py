"""Hooks for causal tracing: corrupt a pass, record one, and restore parts of one in another."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks.passes import Mask, Padding, PassCounter
from mechuq.hooks.sites import (
    EVERYWHERE,
    MODULES,
    ROUTING,
    Hook,
    hook_name,
    parse_site,
    positions_first,
    require_axes,
    written,
)

Activation = Float[Tensor, "batch pos ..."]
Choice = slice | Sequence[int]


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
    layers: Iterable[int],
    sites: Sequence[str] = MODULES,
    positions: Choice = EVERYWHERE,
    heads: Choice | None = None,
) -> list[Hook]:
    """Copy activations into `store`, with the names and axes of a TransformerLens cache. Each pass replaces the last.

    In an attention pattern, `positions` are those of the queries.
    """

    def keep(activation: Activation, hook: object, name: str, site: str) -> None:
        kept = positions_first(site, activation)[:, positions]
        if heads is not None:
            kept = kept[:, :, _chosen("heads", heads, kept.shape[2], name)]
        store[name] = positions_first(site, kept).detach().clone()

    sites = _listed(sites)
    short = {site: _short_name(site, positions, heads) for site in sites}
    names = {hook_name(site, layer): short[site] for layer in layers for site in sites}
    return [(name, partial(keep, name=name, site=site)) for name, site in names.items()]


def restore(
    clean: Mapping[str, Activation],
    layer: int,
    site: str,
    positions: Choice = EVERYWHERE,
    rows: Choice = EVERYWHERE,
    heads: Choice | None = None,
) -> list[Hook]:
    """Replace one site's activation by the one in `clean`, which `record` or `run_with_cache` filled.

    The two passes are aligned at their last position, so this one may start after a cached prefix. Under
    `generate` it patches the prompt alone: a pass over one token that follows one over several is left as it is.
    """
    if parse_site(site)[1] not in (None, layer):
        raise MechuqError(f"The hook point {site} is not in layer {layer}.")
    name, site, counter = hook_name(site, layer), _short_name(site, positions, heads), PassCounter()

    def replace(activation: Activation, hook: object) -> Activation:
        restored, source = positions_first(site, activation).clone(), positions_first(site, clean[name])
        count, recorded = restored.shape[1], source.shape[1]
        has_grown = 1 < recorded <= counter.prompt == count - 1  # as in `generate` without a cache
        if counter.is_generated(count) or (site.endswith(ROUTING) and count != recorded):
            return activation
        prompt = restored[:, :recorded][..., : source.shape[-1]] if has_grown else restored
        source = _fitted(source[:, -count:], prompt, name)
        choices = {"rows": rows, "positions": positions} | ({} if heads is None else {"heads": heads})
        axes = [_chosen(axis, choices[axis], size, name) for axis, size in zip(choices, prompt.shape, strict=False)]
        index = torch.meshgrid(*axes, indexing="ij")
        prompt[index] = source[index]
        return written(site, activation, restored)

    return [(name, replace)]


def fork(
    clean: Mapping[str, Activation],
    layers: Iterable[int],
    sites: Sequence[str] = MODULES,
    positions: Choice = EVERYWHERE,
    heads: Choice | None = None,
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
    for index, layer in enumerate(sorted(layers)):
        first = 1 + index * len(sites)
        found.append((hook_name("resid_pre", layer), partial(branch, expected=first)))
        for row, site in enumerate(sites, first):
            found += restore(clean, layer, site, positions, [row], heads)
    return found


def _listed(sites: Sequence[str]) -> Sequence[str]:
    return [sites] if isinstance(sites, str) else sites


def _short_name(site: str, positions: Choice, heads: Choice | None) -> str:
    short, _ = parse_site(site)
    require_axes(short, None if isinstance(positions, slice) and positions == EVERYWHERE else positions, heads)
    return short


def _chosen(axis: str, choice: Choice, size: int, name: str) -> Tensor:
    try:
        return torch.arange(size)[list(choice) if isinstance(choice, Sequence) else choice].reshape(-1)
    except IndexError as error:
        raise MechuqError(f"{name} has {size} {axis} in this pass, so not {choice!r:.60}.") from error


def _fitted(source: Tensor, target: Tensor, name: str) -> Tensor:
    try:
        return source.to(target.device, target.dtype).expand_as(target)
    except RuntimeError as error:
        shapes = f"{tuple(source.shape)} in the clean pass, and {tuple(target.shape)} in this one"
        raise MechuqError(f"As [batch, position, ...], {name} is {shapes}.") from error
