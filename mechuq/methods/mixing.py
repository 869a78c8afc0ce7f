"""FLUE as methods of a run, and MC dropout, which it claims to approximate."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mechuq.baselines.dropout import SPANS, dropout_measures
from mechuq.errors import MechuqError, require_choice
from mechuq.flue.layers import Block, choose_block, cosines
from mechuq.flue.sampler import measure_tokens, warn_of_doubts
from mechuq.flue.sweeps import block_sizes, sweep
from mechuq.hooks import MEASURES, Mixer
from mechuq.methods.batching import answered_cases
from mechuq.methods.case import Case, Session
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, method

_PAPER = {"calibration_examples": 100}


def _choose_layers(
    session: Session,
    layers: Any,
    epsilon: float,
    samples: int,
    alpha: float,
    calibration_examples: int,
    measures: Sequence[str] = MEASURES,
    **others: Any,
) -> dict[str, Any]:
    for name in measures or [""]:
        require_choice("token measure", name, MEASURES)
    Mixer(session.model.readout, samples, alpha)  # with the next line, refuses bad settings before any pass
    choose_block(layers, torch.eye(session.model.n_layers), epsilon)
    similarity = session.once(("similarity", calibration_examples), lambda: _similarity(session, calibration_examples))
    block = choose_block(layers, similarity, epsilon)
    warn_of_doubts(session.model, block)
    sizes = block.layers and block_sizes(block.layers)
    return {"layers": block.layers, "note": block.note, "sweep_sizes": sizes, "similarity": similarity.tolist()}


def _similarity(session: Session, count: int) -> Tensor:
    """The mean cosine map over the first examples of the seeded sample, whatever the run's limit."""
    maps = []
    for case in answered_cases(session, session.pool[: max(1, count)]):
        try:
            maps.append(cosines(case.clean.states[: max(1, len(case.answer.ids))]).mean(0))
        except MechuqError:  # the run records it, if its limit reaches this example
            continue
    if not maps:
        raise MechuqError(f"FLUE cannot choose its layers: none of the first {count} examples could be answered.")
    return torch.stack(maps).mean(0)


def _mixer(case: Case, samples: int, alpha: float) -> Mixer:
    return case.once(("mixer", samples, alpha), lambda: Mixer(case.model.readout, samples, alpha, case.session.seed))


def _measures(case: Case, beta: float, samples: int, alpha: float) -> Tensor:
    layers = case.prepared["layers"]

    def work(tokens: slice) -> Tensor:
        states, ids = case.clean.states[tokens], case.answer.ids[tokens]
        return measure_tokens(_mixer(case, samples, alpha), states, Block(layers).used(states, beta), ids)

    return case.by_token(("flue", json.dumps(layers), beta, samples, alpha), work)


def _arrays(case: Case, values: Tensor, samples: int, alpha: float, sweeps: bool) -> dict[str, Tensor]:
    arrays = {"tokens": values[:, 0], "measures": values}
    if sweeps and not case.session.scoring and (layers := case.prepared["layers"]):
        mixer, states = _mixer(case, samples, alpha), case.clean.states[:-1]
        key = ("flue sweeps", json.dumps(layers), samples, alpha)
        # They serve a figure and not the score, so they are no part of the method's cost.
        arrays["by_size"], arrays["by_sample"] = case.ledger.share(
            key, lambda: sweep(mixer, states, layers), charge=False
        )
    return arrays


@method(probe="transition", paper=_PAPER | {"measures": MEASURES[:1]}, prepare=_choose_layers, streams=True)
def flue(
    case: Case,
    layers: Any = None,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    calibration_examples: int = 32,
    sweeps: bool = True,
    measures: Sequence[str] = MEASURES,
) -> Signals:
    values = _measures(case, beta, samples, alpha)
    features = values[:, [MEASURES.index(name) for name in measures]]
    return Signals(features=features, arrays=_arrays(case, values, samples, alpha, sweeps))


@method(paper=_PAPER, prepare=_choose_layers, streams=True)
def flue_mean(
    case: Case,
    layers: Any = None,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    calibration_examples: int = 32,
    sweeps: bool = True,
) -> Signals:
    values = _measures(case, beta, samples, alpha)
    return Signals(or_uniform(case, values[:, 0]).mean().item(), arrays=_arrays(case, values, samples, alpha, sweeps))


def _check_dropout(session: Session, rate: float, samples: int, span: str) -> None:
    require_choice("dropout span", span, SPANS)
    if not 0 <= rate < 1 or samples < 1:
        raise MechuqError(f"MC dropout needs 0 <= rate < 1 and samples >= 1, not {rate} and {samples}.")


@method(prepare=_check_dropout)
def mc_dropout(case: Case, rate: float = 0.1, samples: int = 10, span: str = "answer") -> Signals:
    first = {"answer": len(case.prompt.ids) - 1, "query": case.prompt.query_start, "prompt": 0}[span]
    values = dropout_measures(case.model, case.prefill, case.answer.ids, first, rate, samples, case.seed("dropout"))
    total = values[:, MEASURES.index("total_entropy")]
    return Signals(or_uniform(case, total).mean().item(), arrays={"tokens": total, "measures": values})
