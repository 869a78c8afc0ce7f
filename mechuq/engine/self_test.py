"""Which shortcuts a model allows, found by trying each once against the plain pass. It runs without the others.

The passes are in float32, whatever the weights' dtype. In 16 bits, two right paths can differ by more than a wrong one.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.engine.blocks import blocks_of
from mechuq.engine.cache import NO_PAST, KVCache, Past
from mechuq.engine.passes import one_pass
from mechuq.engine.rows import NOTHING, Entry, Row
from mechuq.hooks import Edit, Hook, hook_name
from mechuq.model import lens as lenses
from mechuq.model.checks import is_close, require_finite, trial_ids
from mechuq.model.device import is_out_of_memory
from mechuq.model.lens import Lens
from mechuq.model.network import Network, Shortcuts
from mechuq.model.precision import in_float32

T = TypeVar("T")

_TEXT = "The Amazon is the largest river of South America, and flows east from Peru into the Atlantic Ocean."
_TOKENS = 16
_NUDGE, _MOST_ROUNDING = 1e-5, 0.05
_tried: WeakKeyDictionary[Lens, Shortcuts] = WeakKeyDictionary()


@torch.no_grad()
def find_shortcuts(model: Network) -> Shortcuts:
    if model.lens in _tried:
        return _tried[model.lens]
    ids = _real_ids(model.lens)
    # An edit below the layer at which a row joins must need nothing but the stream to reach it.
    uneven = Edit("embed", 0, "scale", torch.linspace(0.8, 1.2, model.d_model))
    with model.undisturbed():
        with in_float32(model.lens), model.edited([uneven]):
            test = _SelfTest(model, ids)
            can_cache = bool(_outcome(test.caches))
            can_fork = model.can_skip_layers and bool(_outcome(partial(test.forks, can_cache)))
            is_fast = _outcome(partial(test.is_fast, can_fork)) if can_cache else None
        if is_fast is False:
            warnings.warn("This model failed the test of the fast path, so it will run slower.", stacklevel=3)
        if model.dtype != torch.float32:
            require_finite(one_pass(model, [Row(ids[: test.half])], NOTHING, KVCache(0), bool(is_fast))[0].final)
    _tried[model.lens] = Shortcuts(can_cache, can_fork, bool(is_fast))
    return _tried[model.lens]


def _real_ids(lens: Lens) -> Int[Tensor, " pos"]:
    """Real text has the huge activations of its first token, and the sharp attention, that arbitrary ids lack."""
    ids = lens.tokenizer.encode(_TEXT)[: min(_TOKENS, lens.cfg.n_ctx)] if lens.tokenizer is not None else []
    return torch.tensor(ids) if len(ids) > 3 and max(ids) < lens.cfg.d_vocab else trial_ids(lens)


class _SelfTest:
    def __init__(self, model: Network, ids: Int[Tensor, " pos"]) -> None:
        self.model, self.ids, self.half = model, ids, len(ids) // 2
        self.names = _outcome(lambda: blocks_of(model).hook_names) or set()
        self.seen: dict[str, Tensor] = {}
        layers = range(model.n_layers)
        names = self.names | {hook_name(site, layer) for site in ("resid_post", "attn_scores") for layer in layers}
        names = (names & model.lens.hook_dict.keys()) - model.sites.refusals.keys()
        self.plain = model.plain_states(ids, _recording(self.seen, names))[0]
        self.past = NO_PAST

    @cached_property
    def rounding(self) -> float:
        """How far float32 itself may be off, as a share of an activation.

        Large key biases give scores in the thousands, which it rounds. And sharp attention magnifies any small change.
        """
        scores = [x.diagonal(dim1=-2, dim2=-1) for name, x in self.seen.items() if name.endswith("attn_scores")]
        of_scores = 4 * torch.finfo(torch.float32).eps * max((x.abs().max().item() for x in scores), default=0)
        nudge = (hook_name("embed"), lambda x, hook: x + _NUDGE * x.roll(1, -1))
        moved = (self.model.plain_states(self.ids, [nudge])[0] - self.plain).norm(dim=-1) / self.plain.norm(dim=-1)
        return min(max(of_scores, moved.max().item()), _MOST_ROUNDING)

    def caches(self) -> bool:
        past = (cache := KVCache(self.half)).extend(NO_PAST, self.half)
        one_pass(self.model, [Row(self.ids[: self.half], after=past)], NOTHING, cache, is_fast=False)
        self.past = past
        return self._agree([self._rest(past)], is_fast=False)

    def forks(self, can_cache: bool) -> bool:
        return self._agree(self._forks(self._rest(self.past if can_cache else NO_PAST)), is_fast=False)

    def is_fast(self, can_fork: bool) -> bool:
        """Its sites must hold what the bridge's do, after another row, and each path must read the other's keys."""
        model, blocks, found = self.model, blocks_of(self.model), dict[str, Tensor]()
        cache = KVCache(2 * len(self.ids))
        other, first = (
            Row(ids, after=cache.extend(NO_PAST, len(ids))) for ids in (self.ids[-3:], self.ids[: self.half])
        )
        assert first.after is not None
        second = replace(self._rest(first.after), hooks=_recording(found, self.names))
        one_pass(
            model, [other, first, replace(second, after=cache.extend(first.after, second.count))], NOTHING, cache, True
        )
        pairs = [(found[name][0], self.seen[name][0, self.half :]) for name in self.names & self.seen.keys()]
        rest = self._rest(self.past)
        return (
            all(self._is_close(ours.flatten(1), theirs.flatten(1)) for ours, theirs in pairs)
            and self._is_close(blocks.readout(self.plain[None]), lenses.readout(model.lens, self.plain[None]))
            and self._agree([replace(rest, last=2), *(self._forks(rest) if can_fork else [])], is_fast=True)
            and self._agree([self._rest(first.after)], is_fast=False)
        )

    def _rest(self, past: Past) -> Row:
        return Row(self.ids[past.length :], past, last=len(self.ids) - past.length)

    def _forks(self, row: Row) -> list[Row]:
        layers = sorted({1, max(1, self.model.n_layers - 1), self.model.n_layers})
        below = [self.seen[hook_name("resid_post", layer - 1)][0, -row.count :] for layer in layers]
        return [replace(row, entry=Entry(*entry)) for entry in zip(layers, below, strict=True)]

    def _agree(self, rows: Sequence[Row], is_fast: bool) -> bool:
        outputs = one_pass(self.model, rows, NOTHING, rows[0].past.cache or KVCache(0), is_fast)
        pairs = [(output.final, self.plain[-row.last :]) for row, output in zip(rows, outputs, strict=True)]
        return all(self._is_close(*pair) for pair in pairs)

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        """A quantised model's kernels round as in 16 bits, whatever they are given."""
        is_quantised = getattr(lenses.hugging_face_model(self.model.lens), "is_quantized", False)
        if is_close(found, expected.to(self.model.dtype) if is_quantised else expected, self.model.n_layers):
            return True
        error = (found.to(expected.device) - expected).norm(dim=-1)
        return bool((error <= self.rounding * expected.norm(dim=-1)).all())


def _recording(seen: dict[str, Tensor], names: Iterable[str]) -> list[Hook]:
    return [(name, lambda x, hook, name=name: seen.update({name: x.clone()})) for name in names]


def _outcome(test: Callable[[], T]) -> T | None:
    """None if the model's code cannot run that way at all."""
    try:
        return test()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
