"""Refusing a model whose own logits mechuq cannot reproduce, by trying it once on a few tokens."""

from collections.abc import Iterable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from mechuq.errors import MechuqError
from mechuq.model import lens as lenses
from mechuq.model.architectures import bare
from mechuq.model.lens import Lens
from mechuq.model.precision import activation_dtype, in_float32

_TOKENS = 8


def require_in_vocabulary(lens: Lens, ids: Iterable[int], name: str) -> None:
    size = lens.cfg.d_vocab
    if outside := [token for token in ids if not 0 <= token < size]:
        raise MechuqError(f"{name} has the id {outside[0]}, which is outside the model's vocabulary of {size}.")


@torch.no_grad()
def require_supported(lens: Lens, device: torch.device) -> None:
    ids = trial_ids(lens).to(device)[None]
    if bare(getattr(lens, "ln_final", None)) is None:
        raise MechuqError("mechuq cannot use this architecture: it has no final norm through which to read a layer.")
    read_out = lenses.readout(lens, lenses.final_states(lens, ids, []))
    require_finite(read_out)
    if not is_close(read_out.log_softmax(-1), lenses.logits(lens, ids).log_softmax(-1)):
        raise MechuqError("mechuq cannot use this architecture: its logits are not the unembedded final resid_post.")


def trial_ids(lens: Lens) -> Int[Tensor, " pos"]:
    return torch.linspace(1, lens.cfg.d_vocab // 2, min(_TOKENS, lens.cfg.n_ctx)).long()


@torch.no_grad()
def trial_logits(inner: PreTrainedModel) -> Float[Tensor, "1 pos vocab"]:
    device = "cpu" if inner.device.type == "meta" else inner.device  # offloaded
    with in_float32(inner):
        return inner(torch.arange(1, 5, device=device)[None], use_cache=False).logits.to(activation_dtype(inner.dtype))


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


def is_close(found: Tensor, expected: Tensor, layers: int = 1) -> bool:
    """Equal up to the rounding of so many layers, at every position: the first can dwarf the others."""
    tolerance = 1e-3 if expected.element_size() >= 4 else min(0.05 * layers**0.5, 0.25)
    found, expected = found.float().to(expected.device), expected.float()
    return found.shape == expected.shape and bool(
        ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()
    )
