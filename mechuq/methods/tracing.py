"""DUD as methods of a run."""

from typing import Any

from mechuq.dud import Noise, trace_ids
from mechuq.dud.tracer import CLEAN_SITES, clean_pass
from mechuq.methods.case import Case, Session
from mechuq.methods.registry import Signals, method


def _check(session: Session, noise: float, span: str, relative: bool, draws: int) -> dict[str, Any]:
    setting = Noise(noise, span, relative, draws)
    return {"noise_ratio": setting.deviation(session.model) / session.model.embedding_spread}


def _register(name: str, restore: str, tracer: str) -> None:
    @method(name, probe="mlp", paper={"span": "prompt"}, prepare=_check, sites=CLEAN_SITES[tracer])
    def dud(
        case: Case, noise: float = Noise.level, span: str = Noise.span, relative: bool = False, draws: int = 1
    ) -> Signals:
        drawn = Noise(noise, span, relative, draws, case.seed("noise")).draw(case.model, case.prompt.mask(span))
        # Generation skips the prefix, so its passes cannot serve noise on the whole prompt.
        clean = None if span == "prompt" else clean_pass(case.model, case.prefill, case.clean)
        prompt, prefix = case.prompt.ids, case.session.prefix()
        found = trace_ids(case.model, prompt, case.answer.ids, drawn, restore, tracer, prefix=prefix, clean=clean)
        arrays = {"p_corrupt": found.p_corrupt, "log_effects": found.log_effects}
        notes = {"total_effect": found.total_effect.item(), "flagged": found.flagged}
        if found.scores is None or found.token_scores is None:
            by_head = {} if found.head_effects is None else {"head_effects": found.head_effects}
            return Signals(features=found.log_effects.flatten(), arrays=arrays | by_head, notes=notes)
        by_token = {"p_restored": found.p_restored, "token_features": found.token_scores.flatten(0, 1).T}
        return Signals(features=found.scores.flatten(), arrays=arrays | by_token, notes=notes)


_register("dud", "all", "exact")
_register("dud_answer", "answer", "exact")
_register("dud_gradient", "all", "gradient")
