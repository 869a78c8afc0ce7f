"""`check`, and the `Checker` behind it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

import mechuq
from mechuq.checking.files import KEYS, Journal
from mechuq.checking.judging import OTHER_READER, verdict_on
from mechuq.checking.trained import Trained
from mechuq.data import Example, read_examples
from mechuq.data import lone_response as one_example
from mechuq.data.example import require_usable
from mechuq.detector import Detector, Verdict
from mechuq.engine import memory
from mechuq.engine.projection import fixed_weights
from mechuq.errors import MechuqError
from mechuq.grounding import Source, contrast
from mechuq.grounding.prompts import response_ids
from mechuq.methods.results import reason
from mechuq.model.chats import Message
from mechuq.model.lens import Lens
from mechuq.model.model import Model, as_model
from mechuq.runs.describing import describe_model
from mechuq.runs.schema import other_model
from mechuq.storing import Row, digest

_CHARACTERS_AT_ONCE = 8000


class Checker:
    """A reader model with a detector. The reader is loaded when it is first needed.

    Args:
        model: A name or folder, or anything that `mechuq.trace` takes. The default is the detector's own.
        detector: One fitted on `token_probe`, or its folder. The default is the one in the package.
        loading: For `mechuq.load`, such as `device`.
    """

    def __init__(
        self,
        model: Model | Lens | str | Path | None = None,
        detector: Detector | str | Path | None = None,
        **loading: Any,
    ) -> None:
        self.trained = Trained.of(detector)
        self._given, self._loading = self.trained.reader["name"] if model is None else model, loading

    @cached_property
    def model(self) -> Model:
        return (
            mechuq.load(self._given, **self._loading) if isinstance(self._given, str | Path) else as_model(self._given)
        )

    @cached_property
    def is_trained(self) -> bool:
        """Whether the reader is the one that the detector was fitted with."""
        difference = other_model(self.trained.reader, self._description | {"interventions": []}, any_dtype=True)
        if difference and not self.trained.is_shipped:
            raise MechuqError(f"This detector was fitted for {difference}, and not for {self.model.name}.")
        return not difference

    def check(
        self, question: str | Sequence[Message] | Mapping[str, Any], answer: str | None = None, context: Any = None
    ) -> Verdict:
        """As `mechuq.check`."""
        example = one_example(question, answer, context)
        return self._verdicts(Source.of(example), [example])[0]

    def check_file(self, examples: Any, work: str | Path | None = None, progress: bool = True) -> list[Row]:
        """A record for each example, as `mechuq check` writes them. With a `work` file, it resumes."""
        if not (isinstance(examples, list) and all(isinstance(one, Example) for one in examples)):
            examples = read_examples(examples)
        if all(example.response is None for example in examples):
            raise MechuqError("The data has no responses to check: name their column with the columns option.")
        setup = digest([self._description, self.is_trained, self.trained.about, self.trained.scorer.probe.threshold_])
        journal = Journal(Path(work) if work else None)
        waiting: dict[Source, dict[str, Example]] = defaultdict(dict)
        keys = [digest([setup, one.question, one.context, one.messages, _as_given(one), one.error]) for one in examples]
        for key, example in zip(keys, examples, strict=True):
            if key not in journal.records:
                waiting[Source.of(example)][key] = example
        total = sum(map(len, waiting.values()))
        with fixed_weights(), tqdm(desc="Checking", total=total, unit="answer", disable=not progress) as bar:
            for source, group in waiting.items():
                for some in memory.in_groups(
                    group.items(), lambda item: len(item[1].response or ""), _CHARACTERS_AT_ONCE
                ):
                    names, answers = zip(*some, strict=True)
                    journal.add(zip(names, self._records(source, answers), strict=True))
                    bar.update(len(some))
        return [journal.records[key] | {"id": example.id} for key, example in zip(keys, examples, strict=True)]

    def summary(self) -> str:
        """The reader, and what the detector was trained on."""
        about = self.trained.about if self.is_trained else OTHER_READER.format(self.trained.reader["name"])
        return f"Read by {self.model.name}. {about}"

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe_model(self.model)

    def _records(self, source: Source, examples: Sequence[Example]) -> list[Row]:
        """One that fails is tried alone, so that it takes no other with it."""
        try:
            for example in examples:
                if example.error or example.response is None:
                    raise MechuqError(example.error or "It has no response.")
                require_usable(example, "It")
            found = [verdict.to_dict() for verdict in self._verdicts(source, examples)]
        except Exception as error:  # whatever one row does to a tokenizer or a model, the others are still wanted
            if len(examples) > 1:
                return [record for example in examples for record in self._records(source, [example])]
            found = [
                {"spans": [], "sentences": [], "answer": _as_given(examples[0]), "warnings": [], "error": reason(error)}
            ]
        return [
            dict.fromkeys(KEYS) | own | {"question": example.question}
            for own, example in zip(found, examples, strict=True)
        ]

    def _verdicts(self, source: Source, examples: Sequence[Example]) -> list[Verdict]:
        answers = [_as_given(example) or "" for example in examples]
        if not all(answer.strip() for answer in answers):
            raise MechuqError("The answer is empty, so there is nothing to check.")
        ids = [response_ids(self.model, answer) for answer in answers]
        layers = self.trained.layers if self.is_trained else [0]
        verdicts = []
        for answer, own, found in zip(answers, ids, contrast(self.model, source, ids, layers), strict=True):
            if not np.isfinite(found.likelihoods).all():
                raise MechuqError(f"The reader's values are not finite in {self.model.dtype}: try a wider dtype.")
            tokens = self.model.text.pieces(own.tolist())
            verdicts.append(verdict_on(answer, tokens, source, found, self.trained, self.is_trained))
        return verdicts


def check(
    question: str | Sequence[Message] | Mapping[str, Any],
    answer: str | None = None,
    context: Any = None,
    model: Model | Lens | str | Path | None = None,
    *,
    detector: Detector | str | Path | None = None,
) -> Verdict:
    """Mark the words of an answer that its source does not support, and give the chance that there are any.

    Args:
        question: A text, a chat, or a request with `messages`. A chat may hold tool results, and end with the answer.
        answer: Any system's response. Offsets count its characters as they are given.
        context: A passage, a list of passages, or data such as a tool returns.
        model: The reader: a name, or a loaded model. By default the detector's own is loaded, and kept for later calls.
            With any other, the score needs no training and is not calibrated, and a warning says so.
        detector: Your own, fitted on `token_probe`, or its folder.
    """
    is_named = detector is None and isinstance(model, str | Path | None)
    verdict = (_kept(model) if is_named else Checker(model, detector)).check(question, answer, context)
    for warning in verdict.warnings:
        warnings.warn(warning, stacklevel=2)
    return verdict


@lru_cache(maxsize=1)
def _kept(name: str | Path | None) -> Checker:
    return Checker(name)


def _as_given(example: Example) -> str | None:
    return None if example.response is None else example.response_lead + example.response
