"""FLUE as methods of a run."""

import json
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mechuq.data import Example
from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.errors import MechuqError, require_choice
from mechuq.flue.layers import LayerBlock as Block
from mechuq.flue.layers import choose_block, cosines
from mechuq.flue.sampler import block_sizes, measure_tokens, sweep, warn_of_doubts
from mechuq.hooks import MEASURES, Mixer
from mechuq.methods.batch import Need, cases_of
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in

T = TypeVar("T")
_PAPER = {"calibration_examples": 100, "sweeps": True}
_TOKENS_AT_ONCE = 256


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
    if calibration_examples < 1:
        raise MechuqError(f"FLUE chooses its layers from at least one example, not {calibration_examples}.")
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
    for case in cases_of(session, filter(partial(_fits, session), session.pool[:count])):
        try:
            maps.append(cosines(case.clean.states[: max(1, len(case.answer.ids))]).mean(0))
        except MechuqError:  # the run records it, if its limit reaches this example
            continue
    if not maps:
        raise MechuqError(f"FLUE cannot choose its layers: none of the first {count} examples could be answered.")
    return torch.stack(maps).mean(0)


def _fits(session: Session, example: Example) -> bool:
    """One that does not would make its whole batch fail."""
    try:
        case = Case(session, example)
        return len(case.prompt.ids) + (1 if case.most_new_tokens else len(case.answer.ids)) <= session.model.window
    except MechuqError:
        return False


def _mixer(case: Case, samples: int, alpha: float) -> Mixer:
    return case.once(("mixer", samples, alpha), lambda: Mixer(case.model.readout, samples, alpha, case.session.seed))


def _measures(case: Case, beta: float, samples: int, alpha: float) -> Tensor:
    block, mixer = Block(case.prepared["layers"]), _mixer(case, samples, alpha)
    key = ("flue", json.dumps(block.layers), beta, samples, alpha)

    def work(cases: Sequence[Case], first: int) -> Sequence[Tensor]:
        states = torch.cat([one.clean.states[first:-1] for one in cases])
        ids = [one.answer.ids[first:] for one in cases]
        return measure_tokens(mixer, states, block.used(states, beta), torch.cat(ids)).split([len(own) for own in ids])

    return case.by_token(key, lambda new: case.get(_by_tokens((*key, new.start), partial(work, first=new.start))))


def _arrays(case: Case, values: Tensor, samples: int, alpha: float, sweeps: bool) -> dict[str, Tensor]:
    arrays = {"tokens": values[:, 0], "measures": values}
    if sweeps and not case.session.scoring and (layers := case.prepared["layers"]):
        mixer = _mixer(case, samples, alpha)

        def work(cases: Sequence[Case]) -> list[tuple[Tensor, ...]]:
            found = sweep(mixer, torch.cat([one.clean.states[:-1] for one in cases]), layers)
            return list(zip(*(part.split([len(one.answer.ids) for one in cases]) for part in found), strict=True))

        need = _by_tokens(("flue sweeps", json.dumps(layers), samples, alpha), work)
        arrays["by_size"], arrays["by_sample"] = case.get(need)
    return arrays


def _by_tokens(key: Hashable, work: Callable[[Sequence[Case]], Sequence[T]]) -> Need[T]:
    return Need(key, work, ["clean"], size=lambda case: len(case.answer.ids), most=_TOKENS_AT_ONCE)


@built_in(probe="transition", paper=_PAPER | {"measures": MEASURES[:1]}, prepare=_choose_layers, streams=True)
def flue(
    case: Case,
    layers: Any = None,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    calibration_examples: int = 32,
    sweeps: bool = False,
    measures: Sequence[str] = MEASURES,
) -> Signals:
    """FLUE: a sequence model on the entropy of mixtures of late layers. It needs no further pass."""
    values = _measures(case, beta, samples, alpha)
    features = values[:, [MEASURES.index(name) for name in measures]]
    return Signals(features=features, arrays=_arrays(case, values, samples, alpha, sweeps))


@built_in(paper=_PAPER, prepare=_choose_layers, streams=True)
def flue_mean(
    case: Case,
    layers: Any = None,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    calibration_examples: int = 32,
    sweeps: bool = False,
) -> Signals:
    """FLUE's mean token uncertainty, which is not trained. It needs no further pass."""
    values = _measures(case, beta, samples, alpha)
    return Signals(or_uniform(case, values[:, 0]).mean().item(), arrays=_arrays(case, values, samples, alpha, sweeps))
