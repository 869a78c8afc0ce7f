"""What a method is given: one example, and the work on it that all methods share."""

import copy
import json
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mechuq import engine
from mechuq.data import Example, seed_for
from mechuq.engine import Prefill, Reading, memory
from mechuq.engine.cache import common_length
from mechuq.engine.sampling import Sample, draw_samples, read_samples
from mechuq.methods.batch import Batch, Need
from mechuq.methods.ledger import Ledger
from mechuq.methods.session import Session
from mechuq.model import Answer, Prompt

T = TypeVar("T")


class Case:
    """One example. Each property is computed when a method first asks for it, together with those of the cases that
    follow in its batch, and its time is charged to every method that asks.

    Attributes:
        example: The question, with its context and references.
        model: The `mechuq.Model`.
        prepared: What the running method's `prepare` returned.
    """

    SAMPLES = 10

    def __init__(
        self, session: Session, example: Example, methods: Collection[str] = (), batch: Batch | None = None
    ) -> None:
        self.session, self.example, self.model = session, example, session.model
        self.methods, self.batch = methods, batch or Batch(session)
        self.method: str | None = None
        self.prepared: Any = None
        self.ledger = Ledger()
        self._by_token: dict[Hashable, Tensor] = {}
        self.stored = session.answers.get(example.id)
        if self.stored:
            ids = torch.tensor(self.stored["answer_ids"], dtype=torch.long)
            answer = Answer(self.stored["answer"], ids, self.stored["truncated"])
            needs = ["prefill"] if example.response is None else []
            self.ledger.enter("answer", answer, self.stored["answer_seconds"], needs)
            self.ledger.seconds["prefill"] = self.stored["prompt_seconds"]

    def seen_by(self, method: str | None, prepared: Any) -> "Case":
        """This case as one method is given it. All that is computed for either is there for both."""
        view = copy.copy(self)
        view.method, view.prepared = method, prepared
        return view

    def get(self, need: Need[T]) -> T:
        """The result of work that is done for many cases at once."""
        if need.key not in self.ledger:
            self.ledger.uncharged(partial(self.batch.compute, self, need))
        return self.ledger.use(need.key)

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
    known, room = session.prefix().past(prompts[0].ids[:shots]), sum(case.most_new_tokens for case in cases)
    return engine.prefill(session.model, prompts, known, session.sites, room)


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
