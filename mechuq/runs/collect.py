"""Filling a run folder: answer each example, apply each method, and store what is not there yet."""

import json
import math
import time
from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.model import Model, Prompter
from mechuq.runs.case import Case, Session
from mechuq.runs.folder import Row
from mechuq.runs.plan import Plan
from mechuq.runs.registry import NoScore, Request, Signals
from mechuq.runs.schema import example_to_row

SAVE_EVERY_SECONDS = 30
FAILURES_IN_A_ROW = 10
_STORED = ["answer", "answer_ids", "truncated", "prompt_seconds", "answer_seconds"]


def collect(model: Model, plan: Plan, progress: bool = True) -> None:
    folder = plan.folder
    today = date.fromisoformat(folder.manifest()["created"]) if folder.exists else date.today()
    prompter = Prompter(model.text, plan.style, plan.shots, today)
    for example in plan.pool[: plan.limit]:
        _require_fit(model, prompter, example)
    folder.path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder.path / ".collect.lock").acquire(blocking=False)
    except Timeout as error:
        raise MechuqError(f"Another process is already filling {folder.path}.") from error
    with lock, torch.no_grad():
        stored = folder.answers(_STORED) if folder.exists else {}
        answers = {key: row for key, row in stored.items() if not row["error"]}
        session = Session(model, prompter, plan.decoding, plan.seed, plan.pool, answers)
        _Collector(plan, session, _register(plan, session)).fill(progress)


def _require_fit(model: Model, prompter: Prompter, example: Example) -> None:
    tokens = len(prompter.prompt(example).ids)
    answer = 1 if example.response is None else len(model.text.encode_answer(example.response))
    model.require_fit(tokens + answer, f"The prompt of example {example.id!r}, with its shots and answer,")


def _register(plan: Plan, session: Session) -> dict[str, Any]:
    """Enter the run and its methods in the manifest, and return what each method has prepared."""
    with plan.folder.editing(lambda: plan.new_manifest(session.model)) as manifest:
        plan.update(manifest, session.model)
        for request in plan.requests:
            if request.name not in manifest["methods"]:
                prepare = request.method.prepare
                prepared = json.loads(json.dumps(prepare(session, **request.settings))) if prepare else None
                entry = {"kind": request.kind, "settings": request.settings, "prepared": prepared}
                manifest["methods"][request.name] = entry
            manifest["methods"][request.name] |= {"probe": request.probe, "probability": request.method.probability}
    return {name: entry["prepared"] for name, entry in manifest["methods"].items()}


class _Collector:
    def __init__(self, plan: Plan, session: Session, prepared: Mapping[str, Any]) -> None:
        self.plan, self.session, self.prepared = plan, session, prepared
        self.positions = {example.id: position for position, example in enumerate(plan.examples)}
        self.answers: list[Row] = []
        self.results: list[Row] = []
        self.streaks: dict[str, tuple[type, int, int]] = {}
        self.failures: Counter[str] = Counter()

    def fill(self, progress: bool) -> None:
        work = self._missing()
        saved = time.monotonic()
        try:
            with tqdm(work, unit="answer", smoothing=0.05, disable=not (progress and work)) as bar:
                for rank, example, requests in bar:
                    self._work_on(rank, Case(self.session, example), requests)
                    bar.set_postfix({f"{name} failed": count for name, count in self.failures.items()}, refresh=False)
                    if time.monotonic() - saved > SAVE_EVERY_SECONDS:
                        self._save()
                        saved = time.monotonic()
        finally:
            self._save()

    def _missing(self) -> list[tuple[int, Example, list[Request]]]:
        stored = self.plan.folder.results()
        work = []
        for rank, example in enumerate(self.plan.pool[: self.plan.limit]):
            answered = example.id in self.session.answers
            requests = [
                request
                for request in self.plan.requests
                if rank < (request.limit or math.inf) and not stored[request.name].get(example.id, {}).get("final")
            ]
            if requests or not answered:
                work.append((rank, example, requests))
        return work

    def _save(self) -> None:
        self.plan.folder.add_answers(self.answers)  # first, so that no result is stored without its answer
        self.answers = []
        self.plan.folder.add_results(self.results)
        self.results = []

    def _work_on(self, rank: int, case: Case, requests: list[Request]) -> None:
        if not case.stored:
            known = example_to_row(case.example) | {"position": self.positions[case.example.id]}
            try:
                self.answers.append(known | _answer_row(case))
            except Exception as error:
                self.answers.append(known | {"error": _reason(error)})
                self._count_failure("answer", rank, error)
                return
        for request in requests:
            case.prepared = self.prepared[request.name]
            row: Row = {"id": case.example.id, "method": request.name, "arrays": {}, "final": True}
            try:
                self.results.append(row | _result_row(case, request))
            except NoScore as error:
                self.results.append(row | {"error": str(error) or "No score."})
                self.failures[request.name] += 1
            except Exception as error:
                self.results.append(row | {"error": _reason(error), "final": False})
                self._count_failure(request.name, rank, error)

    def _count_failure(self, name: str, rank: int, error: Exception) -> None:
        """A streak is by rank, so that scattered failures, tried again on resuming, do not make one."""
        self.failures[name] += 1
        kind, last, count = self.streaks.get(name, (None, -2, 0))
        count = count + 1 if kind is type(error) and last == rank - 1 else 1
        self.streaks[name] = (type(error), rank, count)
        if count >= FAILURES_IN_A_ROW:
            raise MechuqError(f"Stopped after {count} failures in a row of {name}: {_reason(error)}") from error


def _answer_row(case: Case) -> Row:
    answer, clean = case.answer, case.clean
    _require_finite("log-probabilities", clean.log_probs.numpy())
    return {
        "answer": answer.text,
        "answer_ids": answer.ids.tolist(),
        "tokens": case.model.text.pieces(answer.ids.tolist()),
        "log_probs": clean.log_probs.tolist(),
        "entropy": clean.entropy.tolist(),
        "truncated": answer.truncated,
        "prompt_seconds": case.ledger.cost("prefill"),
        "answer_seconds": case.ledger.seconds["answer"],
    }


def _result_row(case: Case, request: Request) -> Row:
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
    return np.array(plain, dtype=np.float32, order="C")


def _require_finite(name: str, values: Any) -> None:
    if not np.isfinite(values).all():
        raise MechuqError(f"A value is not finite ({name}).")


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, MechuqError) else f"{type(error).__name__}: {text}"
