"""From a case to the rows that a run folder stores."""

from dataclasses import replace

from mechuq.engine.case import Case
from mechuq.errors import MechuqError
from mechuq.methods.config import Request, require_finite
from mechuq.methods.likelihood import choice_probs
from mechuq.storing import Row


def answer_row(case: Case) -> Row:
    answer, clean = case.answer, case.clean
    require_finite("log-probabilities", clean.log_probs.numpy())
    return {
        "answer": answer.text,
        "answer_ids": answer.ids.tolist(),
        "tokens": case.model.text.pieces(answer.ids.tolist()),
        "log_probs": clean.log_probs.tolist(),
        "entropy": clean.entropy.tolist(),
        "choice_probs": choice_probs(case),
        "truncated": answer.truncated,
        "shortened": case.prompt.shortened,
        "prompt_seconds": case.ledger.cost("prefill"),
        "answer_seconds": case.ledger.seconds["answer"],
    }


def result_row(case: Case, request: Request) -> Row:
    return replace(request, prepared=case.prepared).apply(case)


def reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, MechuqError) else f"{type(error).__name__}: {text}"
