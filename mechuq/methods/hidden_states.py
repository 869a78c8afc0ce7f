"""Probes on hidden states: the linear probe and its control, SEP, SAPLMA and HARP."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.engine.model import Model
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.flue.layers import parse_layers
from mechuq.labels import NLI_MODEL
from mechuq.methods.registry import Signals, built_in
from mechuq.methods.sampling import SAMPLES, check_sampling, clusters, discrete_entropy
from mechuq.model.lens import final_norm

_CANDIDATE_LAYERS = 8
_TOKENS_AT_ONCE = 4096


def _candidate_layers(session: Session, layers: Any, **others: Any) -> list[int]:
    """By default, evenly spaced layers: neighbours are much alike, and all of them would fill the disk."""
    check_sampling(session, **others)
    count = session.model.n_layers
    if layers is not None:
        return parse_layers(layers, count)
    return sorted({int(layer) for layer in np.linspace(count - 1, 0, _CANDIDATE_LAYERS, endpoint=False)})


def _after_answer(case: Case) -> Float[Tensor, "layer d_model"]:
    return case.clean.states[-1, case.prepared]


@built_in(probe="linear", prepare=_candidate_layers, streams=True)
def linear_probe(case: Case, layers: Any = None) -> Signals:
    """A linear probe on the hidden state at the answer's last token. It needs no further pass."""
    return Signals(features=_after_answer(case))


@built_in(probe="linear", prepare=_candidate_layers, streams=True)
def question_only(case: Case, layers: Any = None) -> Signals:
    """A control: a linear probe at the prompt's last token, which has not seen the answer."""
    return Signals(features=case.clean.states[0, case.prepared])


@built_in(probe="sep", prepare=_candidate_layers, helpers=["nli_model"], streams=True)
def sep(
    case: Case, layers: Any = None, nli_model: str = NLI_MODEL, samples: int = SAMPLES, temperature: float = 1.0
) -> Signals:
    """Semantic entropy probe: hidden states predict semantic entropy. Only its training needs samples."""
    # The entropy is only the training target. Scoring a new answer needs no samples, so they are not its cost.
    if case.session.scoring:
        return Signals(features=_after_answer(case))
    settings = (nli_model, samples, temperature)
    found = case.ledger.share(("sep target", *settings), lambda: clusters(case, *settings), charge=False)
    return Signals(features=_after_answer(case), notes={"target": discrete_entropy(found)})


def _saplma_layer(session: Session, layer: int | None) -> int:
    count = session.model.n_layers
    return int(count * 0.55) if layer is None else parse_layers(layer, count)[0]


@built_in(probe="saplma", prepare=_saplma_layer, streams=True)
def saplma(case: Case, layer: int | None = None) -> Signals:
    """SAPLMA: an MLP on the hidden state at the answer's last token. It needs no further pass."""
    return Signals(features=_after_answer(case))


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


@built_in(probe="riskiest_token", prepare=_check_share, streams=True)
def harp(case: Case, share: float = 0.05) -> Signals:
    """HARP: a probe on each token's final state, away from the unembedding. It needs no further pass."""
    directions = case.once(("reasoning subspace", share), lambda: reasoning_subspace(case.model, share))
    states = final_norm(case.model.lens, case.clean.states[None, 1:, -1])[0]
    return Signals(features=states.float().cpu() @ directions)
