"""`combined`: the likelihoods and hidden states of every answer token, all from the pass that generates them.

Its features are blocks, end to end. benchmarks/combined has what each is worth, and derives the constants here.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.flue.layers import parse_layers
from mechuq.hooks.mixing import entropy
from mechuq.methods.batch import Need
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in

Values = Float[np.ndarray, " value"]

DEPTHS = (1 / 2, 5 / 8, 3 / 4, 7 / 8)
# The width of each block of likelihoods, and its variance before any label is seen. The first is only an offset.
LIKELIHOOD_BLOCKS = {"taught": (1, 0.0), "surprisal": (1, 0.5), "tokens": (13, 0.25), "end": (2, 0.25)}
STATE_VARIANCES = {"last": 3.0, "mean": 1.5}  # which the layers share
# The log-odds of a wrong answer for a unit of each of `likelihoods`, over three development sets.
TAUGHT = np.array(
    [0.103, 0.593, 0.319, -0.086, 0.103, -0.046, -0.047, 0.346,
     -0.073, 0.029, 0.041, 0.062, -0.034, -0.144, 0.307, -0.267]
)  # fmt: skip
_FLOOR = 0.05  # nats, so that the logarithm does not tell certainties apart


def likelihoods(surprisal: Values, entropies: Values, end: Values) -> Values:
    """`end` has the entropy and the largest probability of the token that would follow the answer."""
    pools = [pool for x in (surprisal, entropies) for pool in (x.mean(), x.max(), x.min(), x.sum(), x[0], x[-1])]
    logs = np.log(np.array([surprisal.sum(), *pools, end[0]]) + _FLOOR)
    return np.array([*logs[:-1], np.log(len(surprisal)), logs[-1], end[1]])


def features(measures: Values, states: Float[np.ndarray, "token layer d_model"], taught: Values = TAUGHT) -> Values:
    """`measures` are `likelihoods`. States are scaled to one size, so that every token counts alike in their mean."""
    scaled = states / np.sqrt(np.square(states).mean(-1, keepdims=True) + 1e-12)
    return np.concatenate([[measures @ taught], measures, scaled[-1].ravel(), scaled.mean(0).ravel()], dtype=np.float32)


def blocks(layers: int, d_model: int) -> dict[str, Any]:
    """The settings of the probe."""
    by_layer = [(d_model, variance / layers) for variance in STATE_VARIANCES.values() for _ in range(layers)]
    widths, variances = zip(*LIKELIHOOD_BLOCKS.values(), *by_layer, strict=True)
    return {"starts": list(accumulate(widths))[:-1], "variances": list(variances), "has_offset": True}


def _prepare(session: Session, layers: Any) -> dict[str, Any]:
    count = session.model.n_layers
    chosen = (
        sorted({round(depth * count) - 1 for depth in DEPTHS} - {-1}) if layers is None else parse_layers(layers, count)
    )
    return {"layers": chosen, **blocks(len(chosen), session.model.d_model)}


def _ends(cases: Sequence[Case]) -> Sequence[Float[Tensor, " 2"]]:
    model, finals = cases[0].model, torch.stack([case.clean.states[-1, -1] for case in cases])
    chunks = (model.readout(some[None])[0].log_softmax(-1) for some in finals.split(model.readout_chunk))
    return torch.cat([torch.stack([entropy(some), some.amax(-1).exp()], dim=1) for some in chunks]).cpu().unbind()


_END = Need("end of the answer", _ends, ["clean"])


@built_in(probe="combined", prepare=_prepare, streams=True)
def combined(case: Case, layers: Any = None) -> Signals:
    """One probe on the likelihoods and hidden states of every answer token. It needs no further pass."""
    clean = case.clean
    surprisal, entropies = (or_uniform(case, nats).numpy() for nats in (-clean.log_probs, clean.entropy))
    states = clean.states[-max(1, len(case.answer.ids)) :, case.prepared["layers"]].float().cpu().numpy()
    return Signals(features=features(likelihoods(surprisal, entropies, case.get(_END).numpy()), states))
