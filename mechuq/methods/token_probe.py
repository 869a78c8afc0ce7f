"""`token_probe`: what changes, token by token, when the model reads an answer without its source."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.flue.layers import parse_layers
from mechuq.grounding import Source, contrast, default_layers, token_features
from mechuq.methods.batch import Need
from mechuq.methods.registry import Signals, method

_TOKENS_AT_ONCE = 4096


def _layers(session: Session, layers: Any) -> list[int]:
    count = session.model.n_layers
    return default_layers(count) if layers is None else parse_layers(layers, count)


def _features(cases: Sequence[Case], layers: Sequence[int]) -> list[np.ndarray]:
    model, by_source, found = cases[0].model, defaultdict(list), {}
    for index, case in enumerate(cases):
        by_source[Source.of(case.example)].append(index)
    for source, indices in by_source.items():
        answers = [cases[index].answer.ids for index in indices]
        for index, ids, own in zip(indices, answers, contrast(model, source, answers, layers), strict=True):
            found[index] = token_features(source, model.text.pieces(ids.tolist()), own)
    return [found[index] for index in range(len(cases))]


@method(probe="tokens", prepare=_layers)
def token_probe(case: Case, layers: Any = None) -> Signals:
    """A probe on what changes at each token without the source. It reads the answer twice more.

    It reads with the prompts of `mechuq.check`, and not the run's, so that `check` can apply a probe on it.
    """
    if not len(case.answer.ids):
        return Signals(features=np.zeros((0, 0)))
    need = Need(
        ("token features", *case.prepared),
        partial(_features, layers=case.prepared),
        after=["answer"],
        applies=lambda one: len(one.answer.ids) > 0,
        size=lambda one: len(one.answer.ids),
        most=_TOKENS_AT_ONCE,
    )
    return Signals(features=case.get(need))
