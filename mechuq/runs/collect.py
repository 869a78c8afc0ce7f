"""Filling a run folder: answer each example, apply each method, and store what is not there yet."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from mechuq.data import Example
from mechuq.engine.case import Case
from mechuq.engine.model import Model
from mechuq.engine.projection import fixed_weights
from mechuq.engine.session import Session
from mechuq.errors import MechuqError, reason
from mechuq.labels import judge
from mechuq.methods.batch import batched_cases, cases_of, sites_for
from mechuq.methods.config import MethodConfig, require_finite
from mechuq.methods.likelihood import choice_probs
from mechuq.methods.registry import NoScore
from mechuq.runs.folder import Row, example_to_row
from mechuq.runs.interventions import Interventions, edited, require_working, watching
from mechuq.runs.manifest import new_manifest, record_observed, require_model, update_manifest
from mechuq.runs.plan import Job, Plan
from mechuq.runs.shards import ReadOnlyError

SAVE_EVERY_SECONDS = 30
FAILURES_IN_A_ROW = 10
_STORED = ["answer", "answer_ids", "truncated", "prompt_seconds", "answer_seconds"]


@torch.no_grad()
def collect(model: Model, plan: Plan, progress: bool = True) -> None:
    """Compute what the folder lacks. One that lacks nothing is only checked, and so may be read-only."""
    with running(model, plan) as acting:
        if plan.is_complete():
            require_model(plan.folder.manifest(), plan, acting)
            with suppress(ReadOnlyError), plan.folder.editing() as manifest:
                update_manifest(manifest, plan, acting)
            return
        session = open_session(model, plan)
        unfit = measure_prompts(session, plan).refusals
        with plan.shard.claim(plan.folder.path):
            session.answers = _stored_answers(plan)  # again, now that no other process can add to this shard
            collector = Collector(plan, session, acting)
            plan.folder.add_answers(plan.unreadable_rows())
            jobs = plan.missing()
            collector.refuse([job for job in jobs if job.example.id in unfit], unfit)
            collector.fill([job for job in jobs if job.example.id not in unfit], progress)


@contextmanager
def running(model: Model, plan: Plan) -> Iterator[Interventions]:
    """The plan's edits are on, and the user's hooks are watched. Those that are new to the folder answer once first."""
    require_working(model, plan.config.edits)
    # This process may read only short prompts, so `measure_prompts` judges whether the edits reach any.
    with edited(model, plan.config.edits, generating=True), watching(model) as acting:
        if plan.folder.exists and acting.has_unlisted_hooks(plan.folder.manifest()["model"]):
            session = replace(open_session(model, plan), answers={})
            answered = _stored_answers(plan)
            for case in cases_of(session, [example for example in plan.pool if example.id in answered][:1]):
                answer_row(case)
        yield acting


def open_session(model: Model, plan: Plan) -> Session:
    """With its helper models loaded, so that a missing one stops the run before the first example."""
    config, pool = plan.config, [example for example in plan.pool if not example.error]
    answers, sites = _stored_answers(plan), sites_for(model, plan.methods)
    prompter = config.prompter(model.text)
    session = Session(model, prompter, config.decoding, config.seed, pool, answers, sites, plan.batch_size)
    for name in plan.helper_models:
        session.helper(name)
    if plan.label:
        judge(plan.label, ["a"], [["b"]], ["?"], device=str(model.device))  # some rules have a model too
    return session


def _stored_answers(plan: Plan) -> dict[str, Row]:
    stored = plan.folder.answers(_STORED) if plan.folder.exists else {}
    return {key: row for key, row in stored.items() if not row["error"]}


def _register(plan: Plan, session: Session, acting: Interventions) -> dict[str, MethodConfig]:
    """Enter the run and its methods in the manifest, and return each method with what it has prepared."""
    with plan.folder.editing(lambda: new_manifest(plan, acting)) as manifest:
        update_manifest(manifest, plan, acting)
        if (created := date.fromisoformat(manifest["created"])) != session.prompter.today:  # by a shard, at midnight
            session.prompter = replace(plan.config, created=created).prompter(session.model.text)
        stored = manifest["methods"]
        for config in plan.methods:
            if config.name in stored:
                stored[config.name] |= {"probe": config.probe, "probability": config.method.probability}
            else:
                prepare = config.method.prepare
                prepared = plan.folder.add_prepared(prepare(session, **config.settings)) if prepare else None
                stored[config.name] = replace(config, prepared=prepared).to_json()
        plan.folder.prune_prepared(manifest)
    read = plan.folder.with_prepared
    return {config.name: replace(config, prepared=read(stored[config.name]["prepared"])) for config in plan.methods}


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


class Collector:
    def __init__(self, plan: Plan, session: Session, acting: Interventions) -> None:
        self.plan, self.session, self.acting = plan, session, acting
        self.methods = _register(plan, session, acting)
        self.positions = {example.id: position for position, example in enumerate(plan.examples)}
        self.turns = {example.id: turn for turn, example in enumerate(by_passage(plan.shard.of(plan.sample)))}
        self.answers: list[Row] = []
        self.results: list[Row] = []
        self.streaks: dict[str, tuple[type, int, int]] = {}
        self.failures: Counter[str] = Counter()
        self.longest_streak: float = FAILURES_IN_A_ROW
        self.saved_at = time.monotonic()

    def refuse(self, jobs: Sequence[Job], reasons: Mapping[str, str]) -> None:
        """Record why the model cannot read these examples."""
        self.answers += [self._row_of(job.example) | {"error": reasons[job.example.id]} for job in jobs]

    def fill(self, jobs: Sequence[Job], progress: bool) -> None:
        jobs = sorted(jobs, key=lambda job: self.turns[job.example.id])
        cases = batched_cases(self.session, ((job.example, job.methods) for job in jobs))
        all_ours = all(config.method.is_built_in for config in self.plan.methods)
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
        if self.acting.hooks or self.plan.code:
            with self.plan.folder.editing() as manifest:
                record_observed(manifest, self.plan, self.acting)
        self.plan.folder.add_answers(self.answers)  # first, so that no result is stored without its answer
        self.answers = []
        self.plan.folder.add_results(self.results)
        self.results, self.saved_at = [], time.monotonic()

    def _row_of(self, example: Example) -> Row:
        return example_to_row(example) | {"position": self.positions[example.id]}

    def _work_on(self, job: Job, case: Case) -> None:
        if not case.stored:
            known = self._row_of(case.example)
            try:
                self.answers.append(known | answer_row(case))
            except Exception as error:
                self.answers.append(known | {"error": reason(error)})
                self._count_failure("answer", self.turns[case.example.id], error)
                return
        for name in job.methods:
            self._save_if_due()  # one example's methods can take minutes together
            row: Row = {"id": case.example.id, "method": name, "arrays": {}, "final": True}
            try:
                self.results.append(row | self.methods[name].apply(case))
            except NoScore as error:
                self.results.append(row | {"error": str(error) or "No score."})
                self.failures[name] += 1
            except Exception as error:
                self.results.append(row | {"error": reason(error), "final": False})
                self._count_failure(name, self.turns[case.example.id], error)

    def _count_failure(self, name: str, turn: int, error: Exception) -> None:
        """A streak is by turns in the whole sample, so that scattered failures, tried again, do not make one."""
        self.failures[name] += 1
        kind, last, count = self.streaks.get(name, (None, -2, 0))
        count = count + 1 if kind is type(error) and last == turn - 1 else 1
        self.streaks[name] = (type(error), turn, count)
        if count >= self.longest_streak:
            raise MechuqError(f"Stopped after {count} failures in a row of {name}: {reason(error)}") from error


class Measured(NamedTuple):
    """By id: the tokens of each prompt with its given answer, or why the model cannot read it."""

    lengths: dict[str, int]
    refusals: dict[str, str]


def measure_prompts(session: Session, plan: Plan) -> Measured:
    """Of the examples that are left to do. If most of the run's cannot be read, the fault is not theirs."""
    found, total = Measured({}, {}), len(plan.shard.of(plan.sample))
    for example in (job.example for job in plan.missing()):
        try:
            found.lengths[example.id] = _length(session, example)
        except MechuqError as error:
            found.refusals[example.id] = str(error)
            if 2 * len(found.refusals) > total:
                others = f" More than half of the {total} examples are refused too." if total > 1 else ""
                raise MechuqError(f"{next(iter(found.refusals.values()))}{others}") from error
    if found.lengths and not plan.folder.exists:
        for edit in plan.config.edits:
            edit.require_within(max(found.lengths.values()) + plan.config.decoding.max_new_tokens)
    return found


def _length(session: Session, example: Example) -> int:
    prompter = session.prompter
    if example.response is None:
        prompter.require_answerable(example, session.decoding)
    answer = 1 if example.response is None else len(prompter.answer(example, session.decoding).ids)
    length = len(prompter.prompt(example).ids) + answer
    advice = ": use fewer shots, or shorten long contexts with max_prompt_tokens" if example.context else ""
    session.model.require_fit(length, f"The prompt of example {example.id!r}, with its shots and answer,", advice)
    return length


def by_passage(examples: Sequence[Example]) -> list[Example]:
    """In their order, but with the questions on one passage together, so that a batch reads it once."""
    groups: dict[object, list[Example]] = defaultdict(list)
    for index, example in enumerate(examples):
        groups[example.context or index].append(example)
    return [example for group in groups.values() for example in group]
