"""`check` and `Checker`, which mark the words of an answer that its source does not support."""

import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from mechuq.data import Example, lone_response, read_responses
from mechuq.data.example import require_usable
from mechuq.detector import readers, storage
from mechuq.detector.applying import failure
from mechuq.detector.detector import Detector
from mechuq.detector.entailment import Entailer, is_entailer
from mechuq.detector.findings import verdict_of
from mechuq.detector.language import is_foreign
from mechuq.detector.markup import Plain
from mechuq.detector.nli_probe import SHIPPED, NliProbe
from mechuq.detector.score_files import CHECK_COLUMNS, Journal
from mechuq.detector.verdict import Verdict
from mechuq.engine import memory
from mechuq.engine.model import Model
from mechuq.engine.projection import fixed_weights
from mechuq.errors import MechuqError
from mechuq.methods.source import Source
from mechuq.model.chats import Message
from mechuq.model.fingerprint import other_model
from mechuq.model.lens import Lens
from mechuq.storing import Row

_CHARACTERS_AT_ONCE = 8000
_RULES = 2  # raise it when markup, claims, evidence or language change, so that no earlier work is resumed

_NO_SOURCE = (
    "There is no passage or tool result to check against, and the prompt holds no facts, so the answer gets no risk: "
    "give its source as the context."
)
_OWN_SOURCE = "No context or tool result was given, so the prompt itself was taken as the source."
_NOT_ENGLISH = (
    "The {} is not in English, the only language that the detector was measured on, so the answer gets no risk: "
    "translate it, or fit your own detector."
)


def check(
    question: str | Sequence[Message] | Mapping[str, Any],
    answer: str | None = None,
    context: Any = None,
    model: Model | Lens | str | Path | None = None,
    *,
    detector: Detector | str | Path | None = None,
) -> Verdict:
    """Mark the words of an answer that its source does not support, and give the chance that there are any.

    With no source, or in another language than English, the verdict's `risk` is None, and its `warnings` say why.

    Args:
        question: A text, a chat, or a request with `messages`. A chat may hold tool results, and end with the answer.
        answer: Any system's response. Offsets count its characters as they are given.
        context: A passage, a list of passages, or data such as a tool returns.
        model: A language model to read the answer, by name or loaded. Without your own `detector`, its score needs no
            training and is not calibrated, and a warning says so. The default is the detector's own model, which is
            kept for later calls.
        detector: Your own, fitted on `token_probe`, or its folder.
    """
    checker = Checker(model, detector)
    checker._keeps_model = isinstance(model, str | Path | None)
    verdict = checker.check(question, answer, context)
    for warning in verdict.warnings:
        warnings.warn(warning, stacklevel=2)
    return verdict


kept_entailer = lru_cache(maxsize=1)(Entailer)


class Checker:
    """A detector with its model, which is loaded when it is first needed.

    Args:
        model: A name or folder, or anything that `mechuq.trace` takes. The default is the detector's own, and it may
            also be a folder with a copy of that.
        detector: One fitted on `token_probe`, or its folder. The default is the one in the package.
        loading: For `mechuq.load`. Your own detector's reader is by default loaded as in its run. The shipped
            detector's model takes only `device` and `dtype`.
    """

    def __init__(
        self,
        model: Model | Lens | str | Path | None = None,
        detector: Detector | str | Path | None = None,
        **loading: Any,
    ) -> None:
        self.detector: Detector | None = None
        self._shipped: NliProbe | None = None
        self._given, self._loading, self._keeps_model = model, loading, False
        if detector:
            self.detector = detector if isinstance(detector, Detector) else Detector.load(detector)
            _require_token_probe(self.detector)
            self._given = self.detector.recipe.model["name"] if model is None else model
            self._loading = self.detector.recipe.loading | loading
        elif model is None or (isinstance(model, str | Path) and is_entailer(model)):
            self._shipped = NliProbe.load(SHIPPED)
            self._given = model or self._shipped.nli_model

    @property
    def model(self) -> Any:
        """The reader, or else the shipped detector's NLI model."""
        return self._entailer.model if self._shipped else self._reader[0]

    @property
    def is_trained(self) -> bool:
        """Whether the risks are those of a trained detector, and not the score `ungrounded`."""
        return bool(self.detector or self._shipped)

    def check(
        self, question: str | Sequence[Message] | Mapping[str, Any], answer: str | None = None, context: Any = None
    ) -> Verdict:
        """As `mechuq.check`."""
        example = lone_response(question, answer, context)
        source, answer = Source.of(example), _answer_of(example)
        if refusal := self._refusal(source, answer):
            return Verdict(answer, None, None, [], warnings=[refusal])
        self._vetted_model()
        return self._verdicts(source, [answer])[0]

    def check_file(self, examples: Any, work: str | Path | Journal | None = None, progress: bool = True) -> list[Row]:
        """A record for each example, as `mechuq check` writes them. With a `work` file, it resumes."""
        if not (isinstance(examples, list) and all(isinstance(one, Example) for one in examples)):
            examples = read_responses(examples)
        if all(example.response is None for example in examples):
            raise MechuqError("The data has no responses to check: name their column with the columns option.")
        journal, (detector, setup) = Journal.at(work), self._identity()
        with fixed_weights():
            return journal.fill(detector, examples, setup, self._scoring, progress)

    def summary(self) -> str:
        """The model, and what the detector was trained on."""
        if self._shipped:
            return f"Read by {self._given}. {self._shipped.about}"
        return f"Read by {self._reader[0].name}. {self.detector.summary() if self.detector else readers.UNTRAINED}"

    @cached_property
    def _entailer(self) -> Entailer:
        load = kept_entailer if self._keeps_model else Entailer
        return load(str(self._given), self._loading.get("device"), self._loading.get("dtype"))

    @cached_property
    def _reader(self) -> tuple[Model, dict[str, Any]]:
        return (readers.kept_reader if self._keeps_model else readers.load_reader)(self._given, **self._loading)

    def _vetted_model(self) -> Any:
        """Its description, unless the detector was fitted for another. A reader's weights may have been edited."""
        if self._shipped:
            if self._entailer.fingerprint != self._shipped.fingerprint:
                trained_on = self._shipped.nli_model
                raise MechuqError(f"The detector was trained on {trained_on}, unlike {self._given}'s weights.")
            return str(self._entailer.model.dtype)
        model, description = self._reader
        description = description | model.describe_weights()
        if self.detector and (other := other_model(self.detector.recipe.model, description, any_dtype=True)):
            raise MechuqError(f"This detector was fitted for {other}, and not for {model.name}.")
        return description

    def _identity(self) -> tuple[str, list[Any]]:
        """Of the detector, and of all else that decides a record."""
        setup = [_RULES, self._vetted_model()]
        if self._shipped:
            return storage.checksum(self._shipped.to_dict()), setup
        model = self._reader[0]
        if model.has_user_hooks or model.edits:  # what they do is unknown, so no earlier work stands
            setup.append(uuid.uuid4().hex)
        return self.detector._digest if self.detector else "ungrounded", setup

    def _refusal(self, source: Source, answer: str) -> str | None:
        """Why an answer gets no risk. Your own detector may know any language."""
        if not self.detector:
            for name, text in {"answer": Plain.of(answer).text, "source": source.text}.items():
                if is_foreign(text):
                    return _NOT_ENGLISH.format(name)
        return None if source.has_facts(answer) else _NO_SOURCE

    def _scoring(self, examples: Sequence[Example]) -> Iterator[tuple[int, Row]]:
        """Answers to one source are read together."""
        by_source = defaultdict(list)
        for index, example in enumerate(examples):
            try:
                answer = _answer_of(example)
                require_usable(example, "It")
                if refusal := self._refusal(source := Source.of(example), answer):
                    raise MechuqError(refusal)
            except Exception as error:
                yield index, _record(example, error)
            else:
                by_source[source].append((index, answer))
        for source, answers in by_source.items():
            for some in memory.in_groups(answers, lambda pair: len(pair[1]), _CHARACTERS_AT_ONCE):
                found = self._verdicts_or_errors(source, [answer for _, answer in some])
                yield from ((index, _record(examples[index], one)) for (index, _), one in zip(some, found, strict=True))

    def _verdicts_or_errors(self, source: Source, answers: Sequence[str]) -> Sequence[Verdict | Exception]:
        try:
            return self._verdicts(source, answers)
        except Exception as error:  # whatever one row does to a tokenizer or a model, the others are still wanted
            if len(answers) == 1:
                return [error]
        return [self._verdicts_or_errors(source, [answer])[0] for answer in answers]

    def _verdicts(self, source: Source, answers: Sequence[str]) -> list[Verdict]:
        """Your own detector gets each answer whole, as it did in its run."""
        plain = [Plain.of(answer, keeps_markup=bool(self.detector)) for answer in answers]
        texts = [answer.text for answer in plain]
        if self._shipped:
            found = self._shipped.findings(self._entailer, source, texts)
        else:
            found = readers.findings(self._reader[0], self.detector, source, texts)
        if source.is_the_prompt:
            found = [one._replace(warnings=[*one.warnings, _OWN_SOURCE]) for one in found]
        return [verdict_of(source, *each) for each in zip(plain, found, strict=True)]


def _require_token_probe(detector: Detector) -> None:
    recipe = detector.recipe
    if recipe.model["interventions"]:
        raise MechuqError("This detector was fitted with edits or hooks, which check does not apply: use score.")
    if not detector.scorer.marks_tokens or recipe.method["kind"] != "token_probe":
        raise MechuqError(f"check takes a detector of token_probe, not of {recipe.name}: use score for that.")


def _answer_of(example: Example) -> str:
    """As it was given, with the white space before it."""
    if example.error or example.response is None:
        raise MechuqError(example.error or "It has no response.")
    if not example.response.strip():
        raise MechuqError("The answer is empty, so there is nothing to check.")
    return example.response_lead + example.response


def _record(example: Example, found: Verdict | Exception) -> Row:
    answer = example.response and example.response_lead + example.response
    empty: Row = {"question": example.question, "answer": answer, "spans": [], "sentences": [], "warnings": []}
    own = found.to_dict() if isinstance(found, Verdict) else failure(found)
    return dict.fromkeys(CHECK_COLUMNS) | empty | own
