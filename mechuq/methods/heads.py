"""The exact effect of every attention head on an answer."""

import torch

from mechuq.explaining.ablating import Ablator
from mechuq.methods.case import Case
from mechuq.methods.registry import Signals, method


@method
def head_ablation(case: Case, tokens: int = 8) -> Signals:
    """The log-probability that the answer's first `tokens` lose on average, when a head is ablated over them."""
    effects = torch.zeros(case.model.n_layers, case.model.lens.cfg.n_heads)
    if len(ids := case.answer.ids[: max(1, tokens)]):
        effects = Ablator(case.model, case.prompt.ids, ids).head_effects().mean(-1)
    return Signals(features=effects.flatten(), arrays={"head_effects": effects})
