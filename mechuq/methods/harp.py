"""HARP (Hu et al., 2025): each token's final state, in the directions that the unembedding all but ignores."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.methods.registry import Signals, method
from mechuq.model import Model

_TOKENS_AT_ONCE = 4096


def reasoning_subspace(model: Model, share: float) -> Float[Tensor, "d_model direction"]:
    """The unembedding's smallest singular directions. In float64 and with fixed signs, so that any device agrees."""
    device = "cpu" if model.device.type == "mps" else model.device  # which has no float64
    parts = (part.to(device).double() for part in model.lens.W_U.detach().split(_TOKENS_AT_ONCE, dim=1))
    _, directions = torch.linalg.eigh(sum(part @ part.T for part in parts))
    smallest = directions[:, : max(1, round(share * model.d_model))]
    return (smallest * smallest.gather(0, smallest.abs().argmax(0, keepdim=True)).sign()).float().cpu()


def _check_share(session: Session, share: float) -> None:
    if not 0 < share <= 1:
        raise MechuqError(f"HARP's share of the directions must be above 0 and at most 1, not {share}.")


@method(probe="riskiest_token", prepare=_check_share, streams=True)
def harp(case: Case, share: float = 0.05) -> Signals:
    """HARP: a probe on each token's final state, away from the unembedding. It needs no further pass."""
    directions = case.once(("reasoning subspace", share), lambda: reasoning_subspace(case.model, share))
    lens = case.model.lens
    states = lens.ln_final(case.clean.states[None, 1:, -1].to(lens.W_U.device))[0]
    return Signals(features=states.float().cpu() @ directions)
