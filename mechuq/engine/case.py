"""One example and the model's answer to it, alone or in a run: its prompt, its clean pass and its samples."""

import copy
import json
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq import engine
from mechuq.data import Example, lone_example, seed_for
from mechuq.engine import NO_PAST, Prefill, Reading, memory
from mechuq.engine.cache import common_length
from mechuq.engine.generation import Sample, draw_samples, read_samples
from mechuq.engine.model import Model, as_model
from mechuq.engine.session import Session, TimedCache
from mechuq.model.chats import Message
from mechuq.model.decoding import Answer, Decoding
from mechuq.model.lens import Lens
from mechuq.model.prompts import Prompt, Prompter
from mechuq.model.tasks import PromptStyle
from mechuq.model.tokens import lens_bos

T = TypeVar("T")


@dataclass(frozen=True)
class Need(Generic[T]):
    """Work that is done for many cases at once. `case.get(need)` gives one case's result.

    Attributes:
        key: Needs with one key are the same work.
        work: From cases to a result for each.
        after: The properties of a case that it reads, which are computed first, and count toward its time.
        applies: Whether a case would ask for it too.
        size: A case's size, by which they are grouped.
        most: The largest size of a group.
        effort: A case's share of the time, given its result. The default is its size.
    """

    key: Hashable
    work: Callable[[Sequence["Case"]], Sequence[T]]
    after: Sequence[str] = ()
    applies: Callable[["Case"], bool] = lambda case: True
    size: Callable[["Case"], float] = lambda case: 1
    most: float = float("inf")
    effort: Callable[[T], float] | None = None

    def compute(self, cases: Sequence["Case"]) -> None:
        """Do the work, and give each case its result and its share of the time."""
        began = time.perf_counter()
        results = self.work(cases)
        seconds = cases[0].session.clock() - began
        efforts = [self.effort(result) for result in results] if self.effort else [self.size(case) for case in cases]
        for case, result, effort in zip(cases, results, efforts, strict=True):
            share = effort / sum(efforts) if any(efforts) else 1 / len(cases)
            case.ledger.enter(self.key, result, seconds * share, self.after)


class Scheduler(Protocol):
    """Computes what one case asks for together with the cases that are `waiting` behind it."""

    @property
    def waiting(self) -> Sequence["Case"]: ...

    def compute(self, asker: "Case", need: Need[Any]) -> None: ...


class Case:
    """One example, with the model's answer to it. Each property is computed when it is first asked for.

    In a run, the cases that follow in its batch share that work, and every method that asks is charged its time.

    Attributes:
        example: The question, with its context and references.
        model: The `mechuq.Model`.
        prepared: What the running method's `prepare` returned.
    """

    SAMPLES = 10

    def __init__(self, session: Session, example: Example, methods: Collection[str] = ()) -> None:
        self.session, self.example, self.model = session, example, session.model
        self.methods = methods
        self.batch: Scheduler | None = None
        self.method: str | None = None
        self.prepared: Any = None
        self.ledger = TimedCache()
        self._by_token: dict[Hashable, Tensor] = {}
        self.stored = session.answers.get(example.id)
        if self.stored:
            ids = torch.tensor(self.stored["answer_ids"], dtype=torch.long)
            answer = Answer(self.stored["answer"], ids, self.stored["truncated"])
            needs = ["prefill"] if example.response is None else []
            self.ledger.enter("answer", answer, self.stored["answer_seconds"], needs)
            self.ledger.seconds["prefill"] = self.stored["prompt_seconds"]

    @classmethod
    def alone(
        cls,
        model: Model | Lens,
        question: str | Sequence[Message],
        context: Any = None,
        answer: str | None = None,
        *,
        style: PromptStyle | None = None,
        decoding: Decoding | None = None,
        prepend_bos: bool | None = None,
        sites: Sequence[str] = (),
    ) -> "Case":
        """One question outside any run. A base model reads a text as it is, unless a passage or a style is given.

        Such a text starts as `lens.to_tokens` starts it. The passes keep their activations at `sites`.
        """
        wrapped, example = as_model(model), lone_example(question, context, answer)
        as_it_is = isinstance(question, str) and not (wrapped.text.has_chat or example.context or style)
        if as_it_is:
            example = replace(example, question=str(question), templated=True)
            prepend_bos = bool(lens_bos(wrapped.lens, wrapped.text, prepend_bos))
        prompter = Prompter(wrapped.text, style, prepend_bos=prepend_bos, prose=as_it_is)
        return cls(Session(wrapped, prompter, decoding or Decoding(), seed=0, sites=sites, lone=True), example)

    def seen_by(self, method: str | None, prepared: Any) -> "Case":
        """This case as one method is given it. All that is computed for either is there for both."""
        view = copy.copy(self)
        view.method, view.prepared = method, prepared
        return view

    def get(self, need: Need[T]) -> T:
        """The result of work that is done for many cases at once."""
        if need.key not in self.ledger:
            self.ledger.uncharged(partial(self._compute, need))
        return self.ledger.use(need.key)

    def _compute(self, need: Need[Any]) -> None:
        for name in need.after:
            getattr(self, name)
        if self.batch is None:
            need.compute([self])
        else:
            self.batch.compute(self, need)

    def share(self, key: Hashable, work: Callable[[], T]) -> T:
        """Do `work` once for this example, however many methods ask for it under this key."""
        return self.ledger.share(key, work)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make something once for the whole run, such as a helper model. No method is charged for the time."""
        return self.ledger.uncharged(partial(self.session.once, key, make))

    def seed(self, purpose: str) -> int:
        """A seed that depends on the run's seed and the example's id, and not on the order of the work.

        A detector goes by the prompt and not the id, so that a question has one risk, alone or in any file.
        """
        name = json.dumps(self.prompt.ids.tolist()) if self.session.scoring else self.example.id
        return seed_for(self.session.seed, purpose, name)

    def by_token(self, key: Hashable, work: Callable[[slice], Tensor]) -> Tensor:
        """As `share`, for values that later tokens do not change. In a stream, `work` gets only the new tokens."""

        def extend() -> Tensor:
            known = self._by_token.get(key)
            new = work(slice(0 if known is None else len(known), len(self.answer.ids)))
            self._by_token[key] = new if known is None else torch.cat([known, new])
            return self._by_token[key]

        return self.share(key, extend)

    def so_far(self, answer: Answer, clean: Reading) -> "Case":
        """This example with more of its answer generated, and the values of `by_token` up to here."""
        part = Case(self.session, self.example).seen_by(self.method, self.prepared)
        part._by_token = dict(self._by_token)
        for key, value in {"prompt": self.prompt, "prefill": self.prefill, "answer": answer, "clean": clean}.items():
            part.ledger.enter(key, value)
        return part

    @property
    def most_new_tokens(self) -> int:
        """How many tokens the model may yet generate for the answer: none, if that is given or stored."""
        if self.example.response is not None or "answer" in self.ledger:
            return 0
        return min(self.session.decoding.max_new_tokens, self.model.window)

    @property
    def prompt(self) -> Prompt:
        def work() -> Prompt:
            if self.example.response is None:
                self.session.prompter.require_answerable(self.example, self.session.decoding)
            return self.session.prompter.prompt(self.example)

        return self.share("prompt", work)

    @property
    def prompt_tokens(self) -> list[str]:
        """The text of each of the prompt's tokens."""
        return self.model.text.pieces(self.prompt.ids.tolist())

    @property
    def ids(self) -> Int[Tensor, " pos"]:
        """The prompt's tokens, and then the answer's."""
        return torch.cat([self.prompt.ids, self.answer.ids])

    @property
    def prefill(self) -> Prefill:
        """The prompt, read by the model."""
        return self.get(_PREFILL)

    @property
    def answer(self) -> Answer:
        """The answer under judgement: its `text` and its `ids`."""
        if self.example.response is not None:
            return self.share("answer", lambda: self.session.prompter.answer(self.example, self.session.decoding))
        return self.get(_GENERATED)

    @property
    def clean(self) -> Reading:
        """The clean pass over the answer: each token's `log_probs` and `entropy`, and every layer's `states`."""
        _ = self.answer  # the passes that generate one are its clean pass
        return self.get(_READ)

    @property
    def samples(self) -> list[Sample]:
        """Ten other answers, sampled at temperature 1, or up to ten of those that came with the example."""
        return self.sampled()

    def sampled(self, count: int = SAMPLES, temperature: float = 1.0) -> list[Sample]:
        """As `samples`, with another count or temperature. Methods that ask for the same ones share them."""
        if self.example.samples:
            return self.share(("given samples", count), partial(_given_samples, self, count))
        self.session.prompter.require_answerable(self.example, self.session.decoding)
        need = Need(
            ("samples", count, temperature),
            partial(_draw, count=count, temperature=temperature),
            after=["prefill"],
            applies=lambda case: not case.example.samples,
            size=lambda case: count,
            most=memory.answers_at_once(self.model, self.session.decoding.max_new_tokens),
            effort=lambda samples: sum(len(sample.ids) + 1 for sample in samples),
        )
        return self.get(need)


def _prefill(cases: Sequence[Case]) -> list[Prefill]:
    session, prompts = cases[0].session, [case.prompt for case in cases]
    shots = min(min(prompt.query_start, common_length(prompts[0].ids, prompt.ids)) for prompt in prompts)
    known = NO_PAST if session.lone else session.prefix().past(prompts[0].ids[:shots])
    return engine.prefill(session.model, prompts, known, session.sites, sum(case.most_new_tokens for case in cases))


def _generate(cases: Sequence[Case]) -> list[Answer]:
    generated = engine.greedy(cases[0].model, [case.prefill for case in cases], cases[0].session.decoding)
    for case, (_, clean) in zip(cases, generated, strict=True):
        case.ledger.enter("clean", clean, needs=["answer"])
    return [answer for answer, _ in generated]


def _read(cases: Sequence[Case]) -> list[Reading]:
    return engine.read(cases[0].model, [case.prefill for case in cases], [case.answer.ids for case in cases])


def _draw(cases: Sequence[Case], count: int, temperature: float) -> list[list[Sample]]:
    starts, seeds = [case.prefill for case in cases], [case.seed("samples") for case in cases]
    return draw_samples(cases[0].model, starts, cases[0].session.decoding, seeds, count, temperature)


def _given_samples(case: Case, count: int) -> list[Sample]:
    prompter, texts = case.session.prompter, (case.example.samples or [])[:count]
    given = [prompter.answered(case.example, text, case.session.decoding) for text in texts]
    return read_samples(case.model, case.prefill, given)


_PREFILL = Need("prefill", _prefill, ["prompt"], size=lambda case: len(case.prompt.ids) - case.prompt.query_start)
_GENERATED = Need(
    "answer",
    _generate,
    ["prefill"],
    lambda case: case.example.response is None,
    effort=lambda found: len(found.ids) + 1,
)
_READ = Need(
    "clean", _read, ["prefill", "answer"], lambda case: not case.most_new_tokens, lambda case: len(case.answer.ids)
)
