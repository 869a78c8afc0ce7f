"""The exact effect of every attention head on an answer."""

import torch

from mechuq.engine.case import Case
from mechuq.explaining.ablation import Ablator
from mechuq.methods.registry import Signals, method


@method(probe="linear")
def head_ablation(case: Case, tokens: int = 8) -> Signals:
    """A probe on what the first `tokens` lose when each head is ablated. It reads them once for every head."""
    effects = torch.zeros(case.model.n_layers, case.model.lens.cfg.n_heads)
    if len(ids := case.answer.ids[: max(1, tokens)]):
        effects = Ablator(case.model, case.prompt.ids, ids).head_effects().mean(-1)
    return Signals(features=effects.flatten(), arrays={"head_effects": effects})
