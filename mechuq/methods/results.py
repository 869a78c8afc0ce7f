"""From a case to the rows that a run folder stores."""

import json
from typing import Any

import numpy as np
import torch

from mechuq.engine.case import Case
from mechuq.errors import MechuqError
from mechuq.methods.options import choice_probs
from mechuq.methods.registry import Request, Signals
from mechuq.storing import Row


def answer_row(case: Case) -> Row:
    answer, clean = case.answer, case.clean
    _require_finite("log-probabilities", clean.log_probs.numpy())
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
    def work() -> Any:
        _ = case.answer  # every method judges an answer, so every one is charged for it
        return request.method.function(case, **request.settings)

    key = ("method", request.name)
    signals = case.share(key, work)
    if not isinstance(signals, Signals):
        if signals is None:
            raise MechuqError(f"The method {request.name} returned nothing: it must return a number or a vector.")
        signals = Signals(features=signals) if _as_array(signals).ndim else Signals(score=signals)
    named = {**signals.arrays, **({} if signals.features is None else {"features": signals.features})}
    arrays = {name: _as_array(value) for name, value in named.items()}
    score = None if signals.score is None else float(signals.score)
    for name, value in {**arrays, "score": score or 0.0}.items():
        _require_finite(name, value)
    notes = json.dumps(dict(signals.notes), default=lambda value: value.tolist())
    return {"score": score, "arrays": arrays, "notes": notes, "seconds": case.ledger.cost(key)}


def _as_array(value: Any) -> np.ndarray:
    plain = value.detach().float().cpu().numpy() if isinstance(value, torch.Tensor) else value
    is_halved = isinstance(value, np.ndarray) and value.dtype == np.float16
    return np.array(plain, dtype=np.float16 if is_halved else np.float32, order="C")


def _require_finite(name: str, values: Any) -> None:
    if not np.isfinite(values).all():
        raise MechuqError(f"A value is not finite ({name}).")


def reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, MechuqError) else f"{type(error).__name__}: {text}"
