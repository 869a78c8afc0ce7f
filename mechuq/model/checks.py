"""Refusing an architecture that breaks an assumption of the methods, by trying it once on a few tokens."""

from collections.abc import Iterable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from mechuq import hooks
from mechuq.errors import MechuqError
from mechuq.model import lens as lenses
from mechuq.model.lens import Lens

_TOKENS = 8


def require_in_vocabulary(lens: Lens, ids: Iterable[int], name: str) -> None:
    size = lens.cfg.d_vocab
    if outside := [token for token in ids if not 0 <= token < size]:
        raise MechuqError(f"{name} has the id {outside[0]}, which is outside the model's vocabulary of {size}.")


@torch.no_grad()
def require_supported(lens: Lens, device: torch.device) -> None:
    ids = trial_ids(lens).to(device)[None]
    _require_additive_stream(lens, ids)
    _require_plain_readout(lens, ids)


def trial_ids(lens: Lens) -> Int[Tensor, " pos"]:
    return torch.linspace(1, lens.cfg.d_vocab // 2, min(_TOKENS, lens.cfg.n_ctx)).long()


@torch.no_grad()
def trial_logits(inner: PreTrainedModel) -> Float[Tensor, "1 pos vocab"]:
    device = "cpu" if inner.device.type == "meta" else inner.device  # offloaded
    return inner(torch.arange(1, 5, device=device)[None], use_cache=False).logits.to(inner.dtype)


def require_unchanged(inner: PreTrainedModel, before: Float[Tensor, "1 pos vocab"]) -> None:
    """The bridge puts its own attention into the model, and that of TransformerLens 3.9 is wrong for Cohere."""
    if not is_close(trial_logits(inner), before):
        raise MechuqError(
            f"mechuq cannot use this architecture ({type(inner).__name__}): TransformerLens gives other logits than "
            "Hugging Face does. A newer transformer-lens may mend that."
        )


def require_finite(values: Tensor) -> None:
    if values.isfinite().all():
        return
    if values.dtype == torch.float16:
        raise MechuqError("This model overflows in float16, whose largest number is 65,504: use bfloat16 or float32.")
    raise MechuqError("This model computes NaN or infinity, so its weights are damaged or its training diverged.")


def _require_additive_stream(lens: Lens, ids: Int[Tensor, "1 pos"]) -> None:
    layers, sites = range(lens.cfg.n_layers), ("resid_pre", "attn_out", "mlp_out", "resid_post")
    refusal = f"mechuq cannot use this architecture ({getattr(lens.cfg, 'architecture', None) or lens.cfg.model_name})"
    # Halving the modules' outputs shows that what a hook writes there reaches the stream.
    halve = [(hooks.hook_name(site, layer), lambda x, hook: x / 2) for layer in layers for site in hooks.MODULES]
    seen: dict[str, Tensor] = {}
    try:
        lenses.final_states(lens, ids, halve + hooks.record(seen, layers, sites))
    except MechuqError as error:
        raise MechuqError(f"{refusal}: it lacks a hook on attention or the MLP in some layer.") from error
    for activation in seen.values():
        require_finite(activation)
    for layer in layers:
        *parts, post = (seen.get(hooks.hook_name(site, layer)) for site in sites)
        terms = [part.flatten().to(ids.device) for part in parts if part is not None]
        if post is None or len(terms) < 3 or not is_close(torch.stack(terms).sum(0).view_as(post), post):
            raise MechuqError(f"{refusal}: in layer {layer}, resid_post is not resid_pre + attn_out + mlp_out.")


def _require_plain_readout(lens: Lens, ids: Int[Tensor, "1 pos"]) -> None:
    read_out = lenses.readout(lens, lenses.final_states(lens, ids, []))
    require_finite(read_out)
    if not is_close(read_out.log_softmax(-1), lenses.logits(lens, ids).log_softmax(-1)):
        raise MechuqError("mechuq cannot use this architecture: its logits are not the unembedded final resid_post.")


def is_close(found: Tensor, expected: Tensor, layers: int = 1) -> bool:
    """Equal up to the rounding of so many layers, at every position: the first can dwarf the others."""
    tolerance = 1e-3 if expected.element_size() >= 4 else min(0.05 * layers**0.5, 0.25)
    found, expected = found.float().to(expected.device), expected.float()
    return found.shape == expected.shape and bool(
        ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
    )
