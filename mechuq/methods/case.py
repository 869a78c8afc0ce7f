"""What a method is given: one example, and the work on it that all methods share."""

import json
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mechuq.baselines.sampling import Sample, draw_samples, read_sample
from mechuq.data import Example, seed_for
from mechuq.labels import CrossEncoder
from mechuq.methods.ledger import Ledger
from mechuq.model import Answer, Decoding, Model, PrefixCache, Prompt, Prompter, generation
from mechuq.model.generation import Prefill, Reading
from mechuq.storing import Row

T = TypeVar("T")


@dataclass
class Session:
    """What the examples of a run have in common, for as long as one process works on it.

    Attributes:
        pool: Every example that the run could take, in the order of the seeded sample.
        answers: Those stored earlier, by id.
        sites: The activations that the passes over a prompt and its answer keep, for methods that trace.
        batch_size: The most answers to write at once.
        scoring: Whether a detector is at work. Methods then skip what serves only training and figures.
    """

    model: Model
    prompter: Prompter
    decoding: Decoding
    seed: int
    pool: Sequence[Example]
    answers: Mapping[str, Row]
    sites: Sequence[str] = ()
    batch_size: int = 1
    scoring: bool = False
    _kept: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def prefix(self, purpose: str = "answer") -> PrefixCache:
        """Each kind of prompt has a prefix of its own."""
        return self.once(("prefix", purpose), lambda: PrefixCache(self.model))

    def helper(self, name: str) -> CrossEncoder:
        return self.once(("helper", name), lambda: CrossEncoder(name, str(self.model.device)))

    def clock(self) -> float:
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        return time.perf_counter()


class Case:
    """One example. Each property is computed when a method first asks for it, and its time is charged to all who do.

    Attributes:
        example: The question, with its context and references.
        model: The `mechuq.Model`.
        prepared: What the running method's `prepare` returned.
    """

    SAMPLES = 10

    def __init__(self, session: Session, example: Example) -> None:
        self.session, self.example, self.model = session, example, session.model
        self.prepared: Any = None
        self.ledger = Ledger(session.clock)
        self._by_token: dict[Hashable, Tensor] = {}
        self.stored = session.answers.get(example.id)
        if self.stored:
            ids = torch.tensor(self.stored["answer_ids"], dtype=torch.long)
            answer = Answer(self.stored["answer"], ids, self.stored["truncated"])
            needs: set[Hashable] = {"prefill"} if example.response is None else set()
            self.ledger.enter("answer", answer, self.stored["answer_seconds"], needs)
            self.ledger.seconds["prefill"] = self.stored["prompt_seconds"]

    def share(self, key: Hashable, work: Callable[[], T]) -> T:
        """Do `work` once for this example, however many methods ask for it under this key."""
        return self.ledger.share(key, work)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make something once for the whole run, such as a helper model. No method is charged for the time."""
        return self.ledger.share(("once", key), lambda: self.session.once(key, make), charge=False)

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
        """This example with more of its answer written, and the values of `by_token` up to here."""
        part = Case(self.session, self.example)
        part.prepared, part._by_token = self.prepared, dict(self._by_token)
        for key, value in {"prompt": self.prompt, "prefill": self.prefill, "answer": answer, "clean": clean}.items():
            part.ledger.enter(key, value, 0.0, set())
        return part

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

        def work() -> Prefill:
            past = self.session.prefix().past(self.prompt.ids[: self.prompt.query_start])
            return generation.prefill(self.model, self.prompt.ids, past, sites=self.session.sites)

        return self.share("prefill", work)

    @property
    def answer(self) -> Answer:
        """The answer under judgement: its `text` and its `ids`."""

        def work() -> Answer:
            if self.example.response is not None:
                return self.session.prompter.answer(self.example, self.session.decoding)
            return generation.greedy(self.model, self.prefill, self.session.decoding)

        return self.share("answer", work)

    @property
    def clean(self) -> Reading:
        """The clean pass over the answer: each token's `log_probs` and `entropy`, and every layer's `states`."""

        def work() -> Reading:
            return generation.read(self.model, self.prompt.ids, self.answer.ids, self.prefill.past, self.session.sites)

        return self.share("clean", work)

    @property
    def samples(self) -> list[Sample]:
        """Ten other answers, sampled at temperature 1, or up to ten of those that came with the example."""
        return self.sampled()

    def sampled(self, count: int = SAMPLES, temperature: float = 1.0) -> list[Sample]:
        """As `samples`, with another count or temperature. Methods that ask for the same ones share them."""
        prompter, decoding = self.session.prompter, self.session.decoding

        def read(text: str) -> Sample:
            return read_sample(self.model, self.prefill, *prompter.answered(self.example, text, decoding))

        def draw() -> list[Sample]:
            prompter.require_answerable(self.example, decoding)
            return draw_samples(self.model, self.prefill, decoding, self.seed("samples"), count, temperature)

        if given := self.example.samples:
            return [self.share(("given sample", text), partial(read, text)) for text in given[:count]]
        return self.share(("samples", count, temperature), draw)
