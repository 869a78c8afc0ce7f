"""Filling a run folder: answer each example, apply each method, and store what is not there yet."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import date
from typing import Any

import torch
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.labels import judge
from mechuq.methods.batching import answered_cases
from mechuq.methods.case import Case, Session
from mechuq.methods.registry import NoScore, Request
from mechuq.methods.results import answer_row, reason, result_row
from mechuq.model import Model, Prompter
from mechuq.model.projection import fixed_weights
from mechuq.runs.manifest import new_manifest, update_manifest
from mechuq.runs.plan import Job, Plan
from mechuq.store.folder import Row
from mechuq.store.schema import example_to_row

BATCH_SIZE = 8
SAVE_EVERY_SECONDS = 30
FAILURES_IN_A_ROW = 10
_STORED = ["answer", "answer_ids", "truncated", "prompt_seconds", "answer_seconds"]


@torch.no_grad()
def collect(model: Model, plan: Plan, progress: bool = True) -> None:
    session = open_session(model, plan)
    prompt_lengths(session, plan.missing())
    with plan.shard.claim(plan.folder.path):
        session.answers = _stored_answers(plan)  # again, now that no other process can add to this shard
        collector = Collector(plan, session, register(plan, session))
        plan.folder.add_answers(plan.unreadable_rows())
        collector.fill(plan.missing(), progress)


def open_session(model: Model, plan: Plan) -> Session:
    """With its helper models loaded, so that a missing one stops the run before the first example."""
    setup, pool = plan.setup, [example for example in plan.pool if not example.error]
    prompter, scoring = Prompter(model.text, setup.style, setup.shots, plan.created), plan.recipe is not None
    answers, sites = _stored_answers(plan), sites_for(model, plan.requests)
    batch_size = plan.batch_size or BATCH_SIZE
    session = Session(model, prompter, setup.decoding, setup.seed, pool, answers, sites, batch_size, scoring)
    for name in plan.helper_models:
        session.helper(name)
    if plan.label:
        judge(plan.label, ["a"], [["b"]], ["?"])  # some rules have a model too
    return session


def sites_for(model: Model, requests: Sequence[Request]) -> list[str]:
    wanted = dict.fromkeys(site for request in requests for site in request.method.sites)
    return [site for site in wanted if model.has_site(site)]


def _stored_answers(plan: Plan) -> dict[str, Row]:
    stored = plan.folder.answers(_STORED) if plan.folder.exists else {}
    return {key: row for key, row in stored.items() if not row["error"]}


def prompt_lengths(session: Session, jobs: Sequence[Job]) -> list[int]:
    """The tokens of each prompt with its given answer. One that the model cannot read is refused."""
    model, lengths = session.model, []
    for example in (job.example for job in jobs):
        answer = 1 if example.response is None else len(model.text.encode_answer(example.response))
        lengths.append(len(session.prompter.prompt(example).ids) + answer)
        fewer_shots = "" if session.scoring else "use fewer shots, or "  # a detector's are fixed
        advice = f": {fewer_shots}shorten long contexts with max_prompt_tokens" if example.context else ""
        model.require_fit(lengths[-1], f"The prompt of example {example.id!r}, with its shots and answer,", advice)
    return lengths


def register(plan: Plan, session: Session) -> dict[str, Any]:
    """Enter the run and its methods in the manifest, and return what each method has prepared."""
    with plan.folder.editing(lambda: new_manifest(plan, session.model)) as manifest:
        update_manifest(manifest, plan, session.model)
        if (created := date.fromisoformat(manifest["created"])) != session.prompter.today:  # by a shard, at midnight
            session.prompter = Prompter(session.model.text, plan.setup.style, plan.setup.shots, created)
        for request in plan.requests:
            if request.name not in manifest["methods"]:
                prepare = request.method.prepare
                prepared = json.loads(json.dumps(prepare(session, **request.settings))) if prepare else None
                entry = {"kind": request.kind, "settings": request.settings, "prepared": prepared}
                manifest["methods"][request.name] = entry
            manifest["methods"][request.name] |= {"probe": request.probe, "probability": request.method.probability}
    return {name: entry["prepared"] for name, entry in manifest["methods"].items()}


class Collector:
    def __init__(self, plan: Plan, session: Session, prepared: Mapping[str, Any]) -> None:
        self.plan, self.session, self.prepared = plan, session, prepared
        self.positions = {example.id: position for position, example in enumerate(plan.examples)}
        self.answers: list[Row] = []
        self.results: list[Row] = []
        self.streaks: dict[str, tuple[type, int, int]] = {}
        self.failures: Counter[str] = Counter()
        self.saved_at = time.monotonic()

    def fill(self, jobs: Sequence[Job], progress: bool) -> None:
        cases = answered_cases(self.session, (job.example for job in jobs))
        all_ours = all(request.method.is_built_in for request in self.plan.requests)
        weights = fixed_weights() if all_ours else nullcontext()  # a method of the user's may edit them
        try:
            with weights, tqdm(jobs, unit="answer", smoothing=0.05, disable=not (progress and jobs)) as bar:
                for job in bar:
                    self._work_on(job, next(cases))
                    bar.set_postfix({f"{name} failed": count for name, count in self.failures.items()}, refresh=False)
                    self._save_if_due()
        finally:
            self._save()

    def _save_if_due(self) -> None:
        if time.monotonic() - self.saved_at > SAVE_EVERY_SECONDS:
            self._save()

    def _save(self) -> None:
        self.plan.folder.add_answers(self.answers)  # first, so that no result is stored without its answer
        self.answers = []
        self.plan.folder.add_results(self.results)
        self.results, self.saved_at = [], time.monotonic()

    def _work_on(self, job: Job, case: Case) -> None:
        if not case.stored:
            known = example_to_row(case.example) | {"position": self.positions[case.example.id]}
            try:
                self.answers.append(known | answer_row(case))
            except Exception as error:
                self.answers.append(known | {"error": reason(error)})
                self._count_failure("answer", job.rank, error)
                return
        for request in job.requests:
            self._save_if_due()  # one example's methods can take minutes together
            case.prepared = self.prepared[request.name]
            row: Row = {"id": case.example.id, "method": request.name, "arrays": {}, "final": True}
            try:
                self.results.append(row | result_row(case, request))
            except NoScore as error:
                self.results.append(row | {"error": str(error) or "No score."})
                self.failures[request.name] += 1
            except Exception as error:
                self.results.append(row | {"error": reason(error), "final": False})
                self._count_failure(request.name, job.rank, error)

    def _count_failure(self, name: str, rank: int, error: Exception) -> None:
        """A streak is by rank, so that scattered failures, tried again on resuming, do not make one."""
        self.failures[name] += 1
        kind, last, count = self.streaks.get(name, (None, -2, 0))
        count = count + 1 if kind is type(error) and last == rank - self.plan.shard.count else 1
        self.streaks[name] = (type(error), rank, count)
        if count >= FAILURES_IN_A_ROW:
            raise MechuqError(f"Stopped after {count} failures in a row of {name}: {reason(error)}") from error
