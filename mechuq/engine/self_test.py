"""Which shortcuts a model allows, found by trying each once against the plain pass. It runs without the others."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mechuq import hooks
from mechuq.engine.blocks import blocks_of
from mechuq.engine.cache import NO_PAST, KVCache
from mechuq.engine.passes import one_pass
from mechuq.engine.rows import NOTHING, Entry, Record, Row
from mechuq.model import lens as lenses
from mechuq.model.architectures import architecture_of
from mechuq.model.checks import is_close, trial_ids
from mechuq.model.lens import Lens
from mechuq.model.network import Network, Shortcuts

_tried: WeakKeyDictionary[Lens, Shortcuts] = WeakKeyDictionary()


@torch.no_grad()
def find_shortcuts(model: Network) -> Shortcuts:
    if model.lens not in _tried:
        is_known = architecture_of(model.lens) is not None
        with model.undisturbed():
            test = _SelfTest(model)
            can_cache = _holds(partial(test.caches, is_fast=False))
            can_fork = _holds(partial(test.forks, can_cache))
            found = Shortcuts(can_cache, can_fork, is_known and can_cache and _holds(test.is_fast))
        if found != Shortcuts(True, True, is_known):
            warnings.warn(f"This model failed the test of a shortcut, so it will run slower: {found}.", stacklevel=3)
        _tried[model.lens] = found
    return _tried[model.lens]


class _SelfTest:
    def __init__(self, model: Network) -> None:
        self.model, self.ids = model, trial_ids(model.lens)
        self.seen: dict[str, Tensor] = {}
        self.plain = self._plain(["resid_post"])

    def caches(self, is_fast: bool) -> bool:
        return self._agree([self._second_half(is_fast)], is_fast)

    def forks(self, can_cache: bool) -> bool:
        row = self._second_half(is_fast=False) if can_cache else Row(self.ids, last=len(self.ids))
        layers = [1, min(2, self.model.n_layers), self.model.n_layers]
        below = [self.seen[hooks.hook_name("resid_post", layer - 1)][0, -row.count :] for layer in layers]
        return self._agree([replace(row, entry=Entry(*entry)) for entry in zip(layers, below, strict=True)], False)

    def is_fast(self) -> bool:
        """Its sites must hold what the bridge's of the same names do."""
        model, sites = self.model, [site for site in blocks_of(self.model).sites if self.model.has_site(site)]
        self._plain(sites)
        [found] = one_pass(model, [Row(self.ids)], Record(sites=sites), KVCache(0), is_fast=True)
        pairs = [
            (x.flatten(1), self.seen[hooks.hook_name(site, layer)][0].flatten(1), layer + 1)
            for site in sites
            for layer, x in enumerate(found.by_site[site])
        ]
        return (
            all(is_close(*compared) for compared in pairs)
            and is_close(blocks_of(model).readout(self.plain[None]), lenses.readout(model.lens, self.plain[None]))
            and self.caches(is_fast=True)
        )

    def _plain(self, sites: Sequence[str]) -> Tensor:
        return self.model.plain_states(self.ids, hooks.record(self.seen, range(self.model.n_layers), sites))[0]

    def _second_half(self, is_fast: bool) -> Row:
        half = len(self.ids) // 2
        past = (cache := KVCache(half)).extend(NO_PAST, half)
        one_pass(self.model, [Row(self.ids[:half], after=past)], NOTHING, cache, is_fast)
        return Row(self.ids[half:], past, last=len(self.ids) - half)

    def _agree(self, rows: Sequence[Row], is_fast: bool) -> bool:
        outputs = one_pass(self.model, rows, NOTHING, rows[0].past.cache or KVCache(0), is_fast)
        return all(is_close(output.final, self.plain[-rows[0].count :], self.model.n_layers) for output in outputs)


def _holds(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, AttributeError, LookupError, AssertionError):
        return False
