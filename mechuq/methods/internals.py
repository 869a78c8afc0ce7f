"""Methods that read hidden states and attention patterns."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.session import Session
from mechuq.errors import MechuqError
from mechuq.flue.layers import parse_layers
from mechuq.labels import NLI_MODEL
from mechuq.methods import attention, sampling, semantic
from mechuq.methods.attention import Inspection
from mechuq.methods.registry import Signals, method

_CANDIDATE_LAYERS = 8


def _candidate_layers(session: Session, layers: Any, **others: Any) -> list[int]:
    """By default, evenly spaced layers: neighbours are much alike, and all of them would fill the disk."""
    sampling.check(session, **others)
    count = session.model.n_layers
    if layers is not None:
        return parse_layers(layers, count)
    return sorted({int(layer) for layer in np.linspace(count - 1, 0, _CANDIDATE_LAYERS, endpoint=False)})


def _after_answer(case: Case) -> Float[Tensor, "layer d_model"]:
    return case.clean.states[-1, case.prepared]


@method(probe="linear", prepare=_candidate_layers, streams=True)
def linear_probe(case: Case, layers: Any = None) -> Signals:
    """A linear probe on the hidden state at the answer's last token. It needs no further pass."""
    return Signals(features=_after_answer(case))


@method(probe="linear", prepare=_candidate_layers, streams=True)
def question_only(case: Case, layers: Any = None) -> Signals:
    """A control: a linear probe at the prompt's last token, which has not seen the answer."""
    return Signals(features=case.clean.states[0, case.prepared])


@method(probe="sep", prepare=_candidate_layers, helpers=["nli_model"], streams=True)
def sep(
    case: Case, layers: Any = None, nli_model: str = NLI_MODEL, samples: int = Case.SAMPLES, temperature: float = 1.0
) -> Signals:
    """Semantic entropy probe: hidden states predict semantic entropy. Only its training needs samples."""
    # The entropy is only the training target. Scoring a new answer needs no samples, so they are not its cost.
    if case.session.scoring:
        return Signals(features=_after_answer(case))
    settings = (nli_model, samples, temperature)
    clusters = case.ledger.share(("sep target", *settings), lambda: sampling.clusters(case, *settings), charge=False)
    return Signals(features=_after_answer(case), notes={"target": semantic.discrete_entropy(clusters)})


def _saplma_layer(session: Session, layer: int | None) -> int:
    count = session.model.n_layers
    return int(count * 0.55) if layer is None else parse_layers(layer, count)[0]


@method(probe="saplma", prepare=_saplma_layer, streams=True)
def saplma(case: Case, layer: int | None = None) -> Signals:
    """SAPLMA: an MLP on the hidden state at the answer's last token. It needs no further pass."""
    return Signals(features=_after_answer(case))


def _inspection(case: Case) -> Inspection:
    def work() -> Inspection:
        model, ids = case.model, case.prompt.ids
        head, before = ids[: case.prompt.query_start], None
        # Only one prefix is kept, since a file of chats may have a different one in every example.
        latest: dict[str, Any] = case.session.once("inspected prefix", dict)
        if len(head) and shares_prefixes(model):
            if "ids" not in latest or not torch.equal(latest["ids"], head):
                latest |= {"ids": head, "inspection": attention.inspect(model, head, 0)}
            before = latest["inspection"]
        return attention.inspect(model, torch.cat([ids, case.answer.ids]), len(case.answer.ids), before)

    return case.share("inspection", work)


@method(probe="signed_column", streams=True)
def llm_check(case: Case, answer_only: bool = False) -> Signals:
    """LLM-Check: the log-determinant of one layer's attention or states. It reads question and answer again."""
    found = _inspection(case)
    first = -max(1, len(case.answer.ids)) if answer_only else 0
    states, self_attention = found.states[1:, first:], found.self_attention[:, first:]
    return Signals(features=attention.llm_check(states, self_attention, case.model.device))


def _check_icr(session: Session, top_k: int) -> None:
    if top_k < 2:
        raise MechuqError(f"ICR compares at least two positions, so top_k cannot be {top_k}.")


@method(probe="icr", prepare=_check_icr, streams=True)
def icr(case: Case, top_k: int = 20) -> Signals:
    """ICR: a probe on how each layer's update follows its attention. It reads question and answer again."""
    found = _inspection(case)
    scores = attention.icr(found.states, found.last_attention, top_k)
    return Signals(features=scores.sum(-1) / max(1, scores.shape[1]), arrays={"token_features": scores.T})


def _check_lap_eigvals(session: Session, top_k: int) -> None:
    if top_k < 1:
        raise MechuqError(f"LapEigvals takes at least one eigenvalue a head, so top_k cannot be {top_k}.")


@method(probe="pca_linear", prepare=_check_lap_eigvals, streams=True)
def lap_eigvals(case: Case, top_k: int = 10) -> Signals:
    """LapEigvals: a probe on the spectrum of each head's attention. It reads question and answer again."""
    return Signals(features=attention.laplacian_eigenvalues(_inspection(case), top_k).flatten())
