"""Applying a recipe to new questions: one, one as it is written, or a file of them."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mechuq.data import Example, lone_example
from mechuq.detector.inputs import case_of, each_asked, is_batch, require_unpadded
from mechuq.detector.recipe import Recipe, warn_of_interventions
from mechuq.detector.score_files import Scoring
from mechuq.engine.case import Case
from mechuq.engine.generation import greedy_generation
from mechuq.engine.model import Model, as_model
from mechuq.engine.projection import fixed_weights
from mechuq.engine.session import Session
from mechuq.errors import MechuqError, reason
from mechuq.methods.batch import batched, sites_for
from mechuq.methods.registry import NoScore
from mechuq.model.decoding import Answer, Decoding
from mechuq.model.lens import Lens
from mechuq.model.tokens import Text
from mechuq.runs.code import describe_code
from mechuq.runs.config import RunConfig
from mechuq.runs.edits import describe_edit, edited
from mechuq.runs.interventions import watching
from mechuq.runs.joining import EXTERNAL
from mechuq.runs.manifest import describe_model
from mechuq.runs.plan import as_examples
from mechuq.runs.start import loaded
from mechuq.runs.upgrade import upgrade
from mechuq.storing import Row

_watching = threading.Lock()


@dataclass(frozen=True)
class Applied:
    """What the method gave for an answer, as a run would store it."""

    example: Example
    answer: Answer
    shortened: bool
    score: float | None
    arrays: dict[str, np.ndarray]
    text: Text

    @property
    def tokens(self) -> list[str]:
        return self.text.pieces(self.answer.ids.tolist())


class Applier:
    """Keeps the last model that it was given, with its cached shots and helper models."""

    def __init__(self, recipe: Recipe, needs_features: bool) -> None:
        self.recipe, self.config, self.needs_features = recipe, recipe.config, needs_features
        if self.config.kind == EXTERNAL:
            raise MechuqError(f"{recipe.name} came from another tool, so its detector scores only a run that holds it.")
        method = self.config.method  # refuses one that is not defined
        if recipe.code:
            recipe.require_code(describe_code(method.function, method.prepare))
        self.run = RunConfig.from_json(upgrade(vars(recipe)))
        self._session: Session | None = None
        self._weights: Any = None

    @torch.no_grad()
    def apply(
        self, model: Model | Lens, question: Any, context: Any, answer: Any, decoding: Decoding | None
    ) -> Applied | list[Applied]:
        session = self.session(model, decoding)
        require_unpadded(session.model, question)
        batch = each_asked(question, context, answer)
        if any(asked.is_ids for asked in batch) and not (self.config.streams or self.recipe.templated):
            raise MechuqError(
                f"Token ids do not say where the question lies, which {self.recipe.name} was fitted to know: give the "
                "question as a text or a chat."
            )
        cases = (_require_fit(case_of(session, asked)) for asked in batch)
        with self.as_fitted(session.model):
            found = list(self.each_applied(session, cases))
        return found if is_batch(question) else found[0]

    def stream(
        self, model: Model | Lens, question: Any, context: str | None, decoding: Decoding | None
    ) -> Iterator[tuple[str, Applied]]:
        self.require_streaming("stream")
        if is_batch(question):
            raise MechuqError("stream takes one question: for a batch, use watch with on_token.")
        [asked] = each_asked(question, context, None)
        case = _require_fit(case_of(self.session(model, decoding), asked))
        if case.example.response is not None:
            raise MechuqError("The chat ends with the assistant's answer, so there is none to stream: use score.")
        return self._edited_steps(case)

    def require_streaming(self, use: str) -> None:
        if not self.config.streams:
            raise MechuqError(
                f"{self.recipe.name} needs passes beyond the answer's own, so it cannot {use}: use score."
            )

    def _edited_steps(self, case: Case) -> Iterator[tuple[str, Applied]]:
        """Between two steps the model is the caller's, without the edits."""
        steps = self._steps(case)
        with self.as_fitted(case.model, generating=True):
            step = next(steps, None)
        while step:
            yield step
            with edited(case.model, self.run.edits, generating=True):
                step = next(steps, None)

    @torch.no_grad()
    def _steps(self, case: Case) -> Iterator[tuple[str, Applied]]:
        """The last token is judged on the finished answer, just as by `apply`."""
        generation = greedy_generation(case.model, [case.prefill], case.session.decoding)
        [row], decode, shown, part = generation.rows, case.model.text.decode, "", None
        for _ in generation.steps():
            if part:  # another token has followed it, so it is not the last
                # A character that spans tokens goes to the one that completes it.
                token = decode(part.answer.ids.tolist()).rstrip("\ufffd")[len(shown) :]
                shown += token
                yield token, self.applied(part)
            so_far = Answer(row.draft.answer().text, torch.tensor(row.draft.ids), truncated=True)
            part = (part or case).so_far(so_far, row.reading(len(so_far.ids)))
        [(answer, clean)] = generation.answers()
        yield decode(row.draft.ids)[len(shown) :], self.applied(case.so_far(answer, clean))

    def score_file(
        self,
        model: Any,
        examples: Any,
        decoding: Decoding | None,
        batch_size: int | None,
        record: Callable[[Applied], Row],
        fill: Callable[[Sequence[Example], Any, Scoring], list[Row]],
    ) -> list[Row]:
        """`fill` is a journal's. It is given all but the detector that decides a risk."""
        examples = as_examples(examples)
        if batch_size is not None and batch_size < 1:
            raise MechuqError(f"The batch size must be at least 1, not {batch_size}.")
        session, method = replace(self.session(loaded(model), decoding), batch_size=batch_size), self.config.method
        setup: list[Any] = [
            describe_model(session.model),
            asdict(session.decoding),
            *map(describe_edit, session.model.edits),
        ]
        if not method.is_built_in:
            setup.append(describe_code(method.function, method.prepare))
        if session.model.has_user_hooks:  # what they do is unknown, so no earlier work stands
            setup.append({"call": uuid.uuid4().hex})
        weights = fixed_weights() if method.is_built_in else nullcontext()  # a user's method may edit them
        with torch.no_grad(), weights, self.as_fitted(session.model, generating=True):
            records = fill(examples, setup, partial(self._scoring, session, record))
        return [
            {"question": one.question, "answer": one.response} | own for one, own in zip(examples, records, strict=True)
        ]

    def _scoring(
        self, session: Session, record: Callable[[Applied], Row], examples: Sequence[Example]
    ) -> Iterator[tuple[int, Row]]:
        """Questions on one passage go together, so that a batch reads it once."""
        by_passage = defaultdict(list)
        for index, example in enumerate(examples):
            try:
                _require_fit(Case(session, example))
            except Exception as error:
                yield index, failure(error)
            else:
                by_passage[example.context or index].append(index)
        order = [index for indices in by_passage.values() for index in indices]
        cases = batched(session, (Case(session, examples[index], [self.recipe.name]) for index in order))
        for index, case in zip(order, cases, strict=True):
            try:
                yield index, record(self.applied(case))
            except Exception as error:  # one row's failure is no reason to lose the others
                yield index, failure(error)

    def prompt_ids(self, tokenizer: Any, question: Any, context: str | None) -> list[int]:
        return self.run.prompter(Text.of_tokenizer(tokenizer)).prompt(lone_example(question, context)).ids.tolist()

    def session(self, model: Model | Lens, decoding: Decoding | None) -> Session:
        """It is made anew for another model, and after an edit of the weights, which the cached shots would hide."""
        session = self._session
        wrapped = session.model if session and model is session.model.lens else as_model(model)
        weights = wrapped.describe_weights()
        if session is None or wrapped is not session.model or weights != self._weights:
            self.recipe.require_model(describe_model(wrapped))
            seed, sites = self.run.seed, sites_for(wrapped, [self.config])
            session = Session(
                wrapped, self.run.prompter(wrapped.text), self.run.decoding, seed, sites=sites, scoring=True
            )
            self._session, self._weights = session, weights
        return replace(session, decoding=decoding or self.run.decoding)

    @contextmanager
    def as_fitted(self, model: Model, generating: bool = False) -> Iterator[None]:
        """Put the run's edits on the model, and afterwards warn if anything else acted on it.

        `generating` is for a part of the work, whose passes need not reach every edit.
        """
        with edited(model, self.run.edits, generating), ExitStack() as stack:
            acting = None
            if _watching.acquire(blocking=False):  # two threads would restore each other's stand-in hooks
                stack.callback(_watching.release)
                acting = stack.enter_context(watching(model))
            yield
            if acting and (difference := acting.difference(self.recipe.model)):
                warn_of_interventions(*difference)

    def each_applied(self, session: Session, cases: Iterable[Case]) -> Iterator[Applied]:
        """In shared passes."""

        def asking(case: Case) -> Case:
            case.methods = [self.recipe.name]
            return case

        return map(self.applied, batched(session, map(asking, cases)))

    def applied(self, case: Case) -> Applied:
        try:
            row = self.config.apply(case)
            if (row["arrays"].get("features") if self.needs_features else row["score"]) is None:
                raise NoScore
        except NoScore as error:
            message = f"{self.recipe.name} has no score for the answer {case.answer.text!r}. {error}"
            raise MechuqError(message.strip()) from error
        return Applied(case.example, case.answer, case.prompt.shortened, row["score"], row["arrays"], case.model.text)


def failure(error: Exception) -> Row:
    """What a journal records of an error."""
    return {"error": reason(error), "final": isinstance(error, MechuqError)}


def _require_fit(case: Case) -> Case:
    if case.example.error:
        raise MechuqError(case.example.error)
    length = len(case.prompt.ids) + (1 if case.most_new_tokens else len(case.answer.ids))
    advice = ": shorten long contexts with max_prompt_tokens" if case.example.context else ""
    case.model.require_fit(length, "The prompt, with the detector's shots and the answer,", advice)
    return case
