"""FLUE as methods of a run."""

import json
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mechuq.data import Example
from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.errors import MechuqError, require_choice
from mechuq.flue.layers import LayerBlock as Block
from mechuq.flue.layers import Similarity, States, choose_block, cosines, last_two
from mechuq.flue.sampler import block_sizes, measure_tokens, sweep, warn_of_doubts
from mechuq.flue.tuned import TunedLens, affordable_layers, named, require_lens
from mechuq.hooks import MEASURES, Mixer
from mechuq.methods.batch import Need, cases_of
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in

T = TypeVar("T")
_PAPER = {"calibration_examples": 100, "sweeps": True}
_TOKENS_AT_ONCE = 256
_NAMED_TOKENS = 256  # at most, since each is read out at every layer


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
    seen = _calibration(session, calibration_examples)
    block = choose_block(layers, seen.similarity, epsilon)
    warn_of_doubts(session.model, block)
    return {
        "layers": block.layers,
        "note": block.note,
        "sweep_sizes": block.layers and block_sizes(block.layers),
        "similarity": seen.similarity.tolist(),
        "named": {"tokens": len(seen.states), "raw": seen.named},
    }


def _fit_lens(session: Session, layers: Any, lens: Any, lens_tokens: Any, **settings: Any) -> dict[str, Any]:
    """The lens never sees the run's examples, so it is the same whatever the data, and no fold is in its sample."""
    model = session.model
    if lens is not None and (not isinstance(lens, str) or lens_tokens is not None):
        raise MechuqError("flue_tuned takes the path of a saved lens, or the lens_tokens to fit one on, or neither.")
    prepared = _choose_layers(session, last_two(model.n_layers) if layers is None else layers, **settings)
    block = prepared["layers"] or range(model.n_layers)
    if lens is None:
        fitted = affordable_layers(model, block)  # the others serve only to count what each layer names
        fit = partial(TunedLens.fit, model, layers=fitted, tokens=lens_tokens)
        tuned = session.once(("lens", repr(lens_tokens), *fitted), fit)
    else:
        require_lens(tuned := TunedLens.load(lens), model)
    mixed = tuned.only(block)
    states, known = _calibration(session, settings["calibration_examples"]).states, [*tuned.layers, model.n_layers - 1]
    shares = dict(zip(known, named(model, tuned.translate(states[:, known], known)).tolist(), strict=True))
    prepared["named"]["tuned"] = [shares.get(layer) for layer in range(model.n_layers)]
    return prepared | {"lens": {"maps": mixed.maps.numpy(), "layers": mixed.layers, "tokens": mixed.tokens}}


class _Calibration(NamedTuple):
    """Of some answers: the mean cosine map, their first tokens' states, and how often each layer names those."""

    similarity: Similarity
    states: States
    named: list[float]


def _calibration(session: Session, count: int) -> _Calibration:
    """From the first examples of the seeded sample, whatever the run's limit."""

    def work() -> _Calibration:
        maps, first = [], []
        for case in cases_of(session, filter(partial(_fits, session), session.pool[:count])):
            try:
                states = case.clean.states[: max(1, len(case.answer.ids))]
            except MechuqError:  # the run records it, if its limit reaches this example
                continue
            maps.append(cosines(states).mean(0))
            first.append(states[: math.ceil(_NAMED_TOKENS / count)].clone())
        if not maps:
            raise MechuqError(f"FLUE cannot choose its layers: none of the first {count} examples could be answered.")
        states = torch.cat(first)[:_NAMED_TOKENS]
        return _Calibration(torch.stack(maps).mean(0), states, named(session.model, states).tolist())

    return session.once(("calibration", count), work)


def _fits(session: Session, example: Example) -> bool:
    """One that does not would make its whole batch fail."""
    try:
        case = Case(session, example)
        return len(case.prompt.ids) + (1 if case.most_new_tokens else len(case.answer.ids)) <= session.model.window
    except MechuqError:
        return False


def _mixer(case: Case, samples: int, alpha: float) -> Mixer:
    stored = case.prepared.get("lens")

    def make() -> Mixer:
        model = {"name": case.model.name, "n_layers": case.model.n_layers}  # the run or the detector checks the weights
        lens = stored and TunedLens(torch.tensor(stored["maps"]), stored["layers"], model, stored["tokens"])
        return Mixer(case.model.readout, samples, alpha, case.session.seed, lens)

    return case.once(("mixer", samples, alpha, stored and id(stored["maps"])), make)


def _measures(case: Case, beta: float, samples: int, alpha: float) -> Tensor:
    block, mixer = Block(case.prepared["layers"]), _mixer(case, samples, alpha)
    key = ("flue", json.dumps(block.layers), beta, mixer)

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


@built_in(probe="transition", prepare=_fit_lens, streams=True)
def flue_tuned(
    case: Case,
    layers: Any = None,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    calibration_examples: int = 32,
    measures: Sequence[str] = MEASURES,
    lens: str | None = None,
    lens_tokens: int | None = None,
) -> Signals:
    """FLUE on the last two layers, through a tuned lens that it fits without labels. It needs no further pass."""
    return flue(case, beta=beta, samples=samples, alpha=alpha, measures=measures)
