"""The exact effect of every attention head on an answer."""

from mechuq.explaining.ablating import Ablator
from mechuq.methods.case import Case
from mechuq.methods.registry import NoScore, Signals, method


@method
def head_ablation(case: Case, tokens: int = 8) -> Signals:
    """The log-probability that the answer's first `tokens` lose on average, when a head is ablated over them."""
    if not len(ids := case.answer.ids[: max(1, tokens)]):
        raise NoScore("The answer is empty.")
    effects = Ablator(case.model, case.prompt.ids, ids).head_effects().mean(-1)
    return Signals(features=effects.flatten(), arrays={"head_effects": effects})
