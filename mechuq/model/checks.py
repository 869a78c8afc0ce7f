"""What a model is found to allow, by trying it once on a few tokens.

An architecture that breaks an assumption of the methods is refused. One that only breaks a shortcut runs without it.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from mechuq import hooks
from mechuq.errors import MechuqError
from mechuq.model import lens as lenses
from mechuq.model.fused import Fused, late_fork
from mechuq.model.lens import Lens
from mechuq.model.past import Continuation, Past

_TOKENS = 8


@dataclass(frozen=True)
class Shortcuts:
    cache: bool
    fork: bool
    fused: bool


_checked: WeakKeyDictionary[Lens, Shortcuts] = WeakKeyDictionary()


@torch.no_grad()
def check(lens: Lens, device: torch.device) -> Shortcuts:
    if lens not in _checked:
        modules = lenses.all_modules(lens)
        with lenses.without_user_hooks(modules), lenses.without_dropout(modules):
            ids = torch.linspace(1, lens.cfg.d_vocab // 2, min(_TOKENS, lens.cfg.n_ctx), device=device).long()[None]
            _require_additive_stream(lens, ids)
            _checked[lens] = found = _find_shortcuts(lens, ids)
        if not (found.cache and found.fork and (found.fused or not Fused.suits(lens))):
            warnings.warn(f"This model failed the trial of a shortcut, so it will run slower: {found}.", stacklevel=2)
    return _checked[lens]


@torch.no_grad()
def trial_logits(inner: PreTrainedModel) -> Float[Tensor, "1 pos vocab"]:
    device = "cpu" if inner.device.type == "meta" else inner.device  # offloaded
    return inner(torch.arange(1, 5, device=device)[None], use_cache=False).logits.to(inner.dtype)


def require_unchanged(inner: PreTrainedModel, before: Float[Tensor, "1 pos vocab"]) -> None:
    """The bridge puts its own attention into the model, and that of TransformerLens 3.9 is wrong for Cohere."""
    if not _close(trial_logits(inner), before):
        raise MechuqError(
            f"mechuq cannot use this architecture ({type(inner).__name__}): TransformerLens gives other logits than "
            "Hugging Face does. A newer transformer-lens may mend that."
        )


def _states(lens: Lens, ids: Int[Tensor, "1 pos"], extra: list[hooks.Hook]) -> Tensor:
    return lenses.final_states(lens, ids, extra, Continuation(Past(), keep=False))


def _require_additive_stream(lens: Lens, ids: Int[Tensor, "1 pos"]) -> None:
    layers, sites = range(lens.cfg.n_layers), ("resid_pre", "attn_out", "mlp_out", "resid_post")
    refusal = f"mechuq cannot use this architecture ({getattr(lens.cfg, 'architecture', None) or lens.cfg.model_name})"
    # Halving the modules' outputs shows that what a hook writes there reaches the stream.
    halve = [(hooks.hook_name(site, layer), lambda x, hook: x / 2) for layer in layers for site in hooks.MODULES]
    seen: dict[str, Tensor] = {}
    try:
        _states(lens, ids, halve + hooks.record(seen, layers, sites))
    except MechuqError as error:
        raise MechuqError(f"{refusal}: it lacks a hook on attention or the MLP in some layer.") from error
    for layer in layers:
        *parts, post = (seen.get(hooks.hook_name(site, layer)) for site in sites)
        terms = [part.flatten().to(ids.device) for part in parts if part is not None]
        if post is None or len(terms) < 3 or not _close(torch.stack(terms).sum(0).view_as(post), post):
            raise MechuqError(f"{refusal}: in layer {layer}, resid_post is not resid_pre + attn_out + mlp_out.")


def _find_shortcuts(lens: Lens, ids: Int[Tensor, "1 pos"]) -> Shortcuts:
    layers = sorted({0, lens.cfg.n_layers - 1})
    other: dict[str, Tensor] = {}
    states = _states(lens, ids.flip(1), hooks.record(other, layers))
    if not _close(*(x.log_softmax(-1) for x in (lenses.readout(lens, states), lenses.logits(lens, ids.flip(1))))):
        raise MechuqError("mechuq cannot use this architecture: its logits are not the unembedded final resid_post.")
    plain = _states(lens, ids, [])
    restored = _states(lens, ids, hooks.restore(other, 0, "mlp_out"))
    fork = hooks.fork(other, layers)

    def forks() -> bool:
        return _close(_states(lens, ids, fork)[[0, 2]], torch.cat([plain, restored]))

    def second_half(run: Callable[..., Tensor], extra: list[hooks.Hook]) -> Tensor:
        first = Continuation(Past(), keep=True)
        run(ids[:, :half], [], first)
        return run(ids[:, half:], extra, Continuation(first.result(half), keep=False))

    def fuses() -> bool:
        fused = Fused(lens)
        forked = second_half(partial(fused.final_states, last=ids.shape[1]), late_fork(other, layers, slice(None)))
        return _close(forked, second_half(bridge, fork)) and _close(fused.readout(plain), lenses.readout(lens, plain))

    half, bridge = ids.shape[1] // 2, partial(lenses.final_states, lens)
    can_fork = _holds(forks)
    can_cache = _holds(lambda: _close(second_half(bridge, fork if can_fork else [])[:1], plain[:, half:]))
    return Shortcuts(can_cache, can_fork, can_cache and Fused.suits(lens) and _holds(fuses))


def _holds(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError):
        return False


def _close(found: Tensor, expected: Tensor) -> bool:
    """Equal up to rounding at every position. Each is judged alone, as the first can dwarf the others."""
    tolerance = 1e-3 if expected.element_size() >= 4 else 0.05
    found, expected = found.float().to(expected.device), expected.float()
    return found.shape == expected.shape and bool(
        ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
    )
