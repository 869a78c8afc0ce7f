"""DUD as methods of a run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mechuq.dud import Noise, Trace
from mechuq.dud.tracer import CLEAN_SITES, Subject, clean_pass, tokens_at_once, trace_batch
from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.methods.batch import Need
from mechuq.methods.registry import Signals, built_in

# A draw of noise has a row for each token of the shared prefix too. So many of those count as one noised token.
_SHARED_TOKENS_PER_NOISED = 32


def _check(session: Session, noise: float, span: str, relative: bool, draws: int) -> dict[str, Any]:
    setting = Noise(noise, span, relative, draws)
    return {"noise_ratio": setting.deviation(session.model) / session.model.embedding_spread}


def _trace(cases: Sequence[Case], noise: Noise, restore: str, tracer: str, direction: str) -> list[Trace]:
    model = cases[0].model
    subjects = [
        Subject(
            case.prompt.ids,
            case.answer.ids,
            replace(noise, seed=case.seed("noise")).draw(model, case.prompt.mask(noise.span)),
            clean_pass(model, case.prefill, case.clean) if direction == "restore" else None,
            case.prefill.past,
        )
        for case in cases
    ]
    return trace_batch(model, subjects, restore, tracer, prefix=cases[0].session.prefix(), direction=direction)


def _noised_tokens(case: Case, noise: Noise) -> int:
    first = 0 if noise.span == "prompt" else case.prompt.query_start
    held = first // _SHARED_TOKENS_PER_NOISED
    return noise.draws * (held + len(case.prompt.ids) - first + len(case.answer.ids))


def _register(name: str, about: str, restore: str = "all", tracer: str = "exact", direction: str = "restore") -> None:
    def dud(
        case: Case, noise: float = Noise.level, span: str = Noise.span, relative: bool = False, draws: int = 1
    ) -> Signals:
        setting = Noise(noise, span, relative, draws)
        need = Need(
            ("trace", setting, restore, tracer, direction),
            partial(_trace, noise=setting, restore=restore, tracer=tracer, direction=direction),
            after=["clean", "prefill"],
            size=partial(_noised_tokens, noise=setting),
            most=tokens_at_once(case.model, tracer),
        )
        found = case.get(need)
        arrays = {"p_corrupt": found.p_corrupt, "log_effects": found.log_effects}
        notes = {"total_effect": found.total_effect.item(), "flagged": found.flagged}
        if found.scores is None or found.token_scores is None:
            by_head = {} if found.head_effects is None else {"head_effects": found.head_effects}
            return Signals(features=found.log_effects.flatten(), arrays=arrays | by_head, notes=notes)
        by_token = {"p_restored": found.p_restored, "token_features": found.token_scores.flatten(0, 1).T}
        return Signals(features=found.scores.flatten(), arrays=arrays | by_token, notes=notes)

    dud.__doc__ = about
    sites = CLEAN_SITES[tracer] if direction == "restore" else ()
    built_in(name, probe="mlp", paper={"span": "prompt"}, prepare=_check, sites=sites)(dud)


_register("dud", "DUD: a probe on restoring each module of a noised pass. It takes two passes a layer.")
_register("dud_answer", "DUD, restoring only at the answer. It reads that twice for each layer.", restore="answer")
_register("dud_gradient", "DUD's effects to first order. It takes one noised pass and its gradient.", tracer="gradient")

_noising = partial(_register, direction="corrupt")
_noising("dud_noising", "DUD the other way: each noised module, in the clean pass. It takes two passes a layer.")
_noising("dud_noising_answer", "`dud_noising` only at the answer. It reads that twice for each layer.", "answer")
_noising("dud_noising_gradient", "`dud_noising` to first order. It takes two passes and a gradient.", tracer="gradient")
