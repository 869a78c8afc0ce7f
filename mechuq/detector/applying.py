"""Applying a recipe to new questions, as texts, chats or token ids: one, a batch, a stream, or a file of them."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import dropwhile
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.data import Example, cells, lone_example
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
from mechuq.model.checks import require_in_vocabulary
from mechuq.model.decoding import Answer, Decoding, Draft
from mechuq.model.lens import Lens
from mechuq.model.prompts import Prompt
from mechuq.model.tokens import Text
from mechuq.runs.code import describe_code
from mechuq.runs.config import RunConfig
from mechuq.runs.interventions import describe_edit, edited, watching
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
        if any(_is_ids(asked.question) for asked in batch) and not (self.config.streams or self.recipe.templated):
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


class Asked(NamedTuple):
    """Token ids as a `question` are the whole prompt."""

    question: Any
    context: Any
    answer: Any


def is_batch(question: Any) -> bool:
    """A chat, a request and a row of token ids are each one question."""
    question = _rows(question)
    is_list = isinstance(question, list | tuple) and len(question) > 0
    return is_list and not _is_ids(question) and not (isinstance(question[0], Mapping) and _is_turn(question[0]))


def each_asked(question: Any, context: Any, answer: Any) -> list[Asked]:
    """In a batch, one context may serve all the questions."""
    questions, contexts, answers = _rows(question), _rows(context), _rows(answer)
    if not is_batch(questions):
        return [Asked(questions, context, answers)]
    contexts = [contexts] * len(questions) if isinstance(contexts, str | None) else contexts
    if answers is None or (len(questions) == 1 and (isinstance(answers, str) or _is_ids(answers))):
        answers = [answers] * len(questions)
    for name, given in (("context", contexts), ("answer", answers)):
        if not isinstance(given, list | tuple) or len(given) != len(questions) or _is_ids(given):
            raise MechuqError(f"A batch of {len(questions)} questions takes a list with one {name} for each.")
    return [Asked(*map(_rows, parts)) for parts in zip(questions, contexts, answers, strict=True)]


def require_unpadded(model: Model, question: Any) -> None:
    """A tensor does not say which ids are padding, but some rows then begin or end with more of it than others."""
    rows = question.tolist() if getattr(question, "ndim", 0) == 2 else []
    for step in (1, -1):
        if len({len(without_trailing(row[::step], _padding(model))) for row in rows}) > 1:
            raise MechuqError("These ids are padded: give the tokenizer's whole output, with its attention mask.")


def case_of(session: Session, asked: Asked) -> Case:
    question, context, answer = asked
    if not (isinstance(answer, str | None) or answer == [] or _is_ids(answer)):
        raise MechuqError(f"One question takes one answer, as a text or token ids, and not {answer!r:.60}.")
    text = answer if isinstance(answer, str) else None
    if not _is_ids(question):
        case = Case(session, lone_example(question, context, text))
    elif cells.passage(context):
        raise MechuqError("Token ids are the whole prompt, so they take no context.")
    else:
        require_in_vocabulary(session.model.lens, question, "The prompt")
        case = case_of_ids(session, torch.tensor(question, dtype=torch.long), text)
    if not isinstance(answer, str | None):
        if case.example.response is not None:
            raise MechuqError("The chat ends with the assistant's answer, so no other answer can be given.")
        require_in_vocabulary(session.model.lens, answer, "The answer")
        draft = Draft(session.model.text, session.model.stop_ids, session.decoding.of_a_whole_reply())
        draft.extend(without_trailing([*map(int, answer)], _padding(session.model)))
        case.ledger.enter("answer", replace(draft, ended=True).answer())
    return case


def case_of_ids(session: Session, ids: Int[Tensor, " pos"], response: str | None = None) -> Case:
    text, prompter = session.model.text, session.prompter
    example = Example("", text.decode(ids.tolist()), templated=True)
    if response is not None:  # whose first word may take a space from the prompt's end
        unanswered, example = prompter.prompt(example), replace(example, response=response)
        ids = ids[: len(ids) - len(unanswered.ids) + len(prompter.prompt(example).ids)]
    case, has_bos = Case(session, example), ids[0] == text.tokenizer.bos_token_id
    case.ledger.enter("prompt", Prompt(ids, question=range(int(has_bos), len(ids))))
    return case


def without_trailing(ids: list[int], padding: Container[int]) -> list[int]:
    return [*dropwhile(padding.__contains__, reversed(ids))][::-1]


def _padding(model: Model) -> frozenset[int]:
    return model.stop_ids | {model.tokenizer.pad_token_id} - {None}


def _rows(given: Any) -> Any:
    """Tensors, arrays and a tokenizer's output as lists, without their padding."""
    if isinstance(given, Mapping) and "input_ids" in given:
        ids, mask = _rows(given["input_ids"]), _rows(given.get("attention_mask"))
        if mask is None:
            return ids
        return _unpadded(ids, mask) if _is_ids(ids) else [*map(_unpadded, ids, mask)]
    return given.tolist() if hasattr(given, "tolist") else given


def _unpadded(ids: Iterable[int], mask: Iterable[int]) -> list[int]:
    return [token for token, is_real in zip(ids, mask, strict=True) if is_real]


def _is_ids(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and all(isinstance(item, Integral) for item in given)


def _is_turn(item: Mapping[str, Any]) -> bool:
    return not item.keys() & {"messages", "input_ids"}
