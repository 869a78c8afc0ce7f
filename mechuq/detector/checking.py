"""`check`: a small reader model and a token probe mark the words of an answer that its source does not support."""

import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from mechuq.data import Example, lone_response, read_responses
from mechuq.data.example import require_usable
from mechuq.data.segmenting import sentence_spans, token_offsets, words_of
from mechuq.detector.applying import failure
from mechuq.detector.claims import original_of, settled
from mechuq.detector.detector import Detector
from mechuq.detector.language import is_foreign
from mechuq.detector.markup import Plain
from mechuq.detector.score_files import CHECK_COLUMNS, Journal
from mechuq.detector.verdict import Evidence, Span, Verdict, marked
from mechuq.engine import memory
from mechuq.engine.model import Model, as_model, load
from mechuq.engine.projection import fixed_weights
from mechuq.errors import MechuqError
from mechuq.methods.contrast import LIKELIHOODS, Contrast, contrast, response_ids
from mechuq.methods.source import WORDS, Source, vocabulary_of, word_features
from mechuq.methods.token_probe import token_features
from mechuq.model.chats import Message
from mechuq.model.fingerprint import other_model
from mechuq.model.lens import Lens
from mechuq.probes.tokens import Marks, TokenLabels, Tokens, Values
from mechuq.runs.manifest import describe_model
from mechuq.storing import Row

SHIPPED = Path(__file__).with_name("shipped")
UNGROUNDED_WINDOW = 21
_UNGROUNDED_THRESHOLD = 0.22  # for the best F1 on RAGTruth, with either SmolLM2
_CHARACTERS_AT_ONCE = 8000
_RULES = 1  # raise it when markup, claims or language change, so that no earlier work is resumed

_SHIPPED_TRAINING = "The detector was trained on {n:,} English responses in {dataset}: QA, summaries and data-to-text."
_NO_SOURCE = (
    "There is no passage or tool result to check against, and the prompt holds no facts, so the answer gets no risk: "
    "give its source as the context."
)
_OTHER_READER = (
    "The detector was trained with {}, so this reader gives a score that needs no training, and is not calibrated."
)
_IN_PARTS = (
    "The source is too long to read at once, so it was read in parts, and each sentence got the one that fits it best."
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
        model: The reader: a name, or a loaded model. By default the detector's own is loaded, and kept for later calls.
            With any other, the score needs no training and is not calibrated, and a warning says so.
        detector: Your own, fitted on `token_probe`, or its folder.
    """
    checker = Checker(model, detector)
    if isinstance(model, str | Path | None):
        checker._load = kept_reader
    verdict = checker.check(question, answer, context)
    for warning in verdict.warnings:
        warnings.warn(warning, stacklevel=2)
    return verdict


def load_reader(model: Model | Lens | str | Path, **loading: Any) -> tuple[Model, dict[str, Any]]:
    """The model, and the description by which a detector knows it."""
    loaded = load(model, **loading) if isinstance(model, str | Path) else as_model(model)
    return loaded, describe_model(loaded)


kept_reader = lru_cache(maxsize=1)(load_reader)


class Checker:
    """A reader model with a detector. The reader is loaded when it is first needed.

    Args:
        model: A name or folder, or anything that `mechuq.trace` takes. The default is the detector's own.
        detector: One fitted on `token_probe`, or its folder. The default is the one in the package.
        loading: For `mechuq.load`, such as `device`. Your own detector's reader is by default loaded as in its run.
    """

    def __init__(
        self,
        model: Model | Lens | str | Path | None = None,
        detector: Detector | str | Path | None = None,
        **loading: Any,
    ) -> None:
        self.detector = detector if isinstance(detector, Detector) else Detector.load(detector or SHIPPED)
        recipe = self.detector.recipe
        if recipe.model["interventions"]:
            raise MechuqError("This detector was fitted with edits or hooks, which check does not apply: use score.")
        if not self.detector.scorer.marks_tokens or recipe.method["kind"] != "token_probe":
            raise MechuqError(f"check takes a detector of token_probe, not of {recipe.name}: use score for that.")
        self._is_shipped, self._load = not detector, load_reader
        self._given = recipe.model["name"] if model is None else model
        self._loading = ({} if self._is_shipped else recipe.loading) | loading

    @property
    def model(self) -> Model:
        return self._reader[0]

    @property
    def is_trained(self) -> bool:
        """Whether the reader, as it is now, is the one that the detector was fitted with."""
        return self._is_trained(self._description())

    def check(
        self, question: str | Sequence[Message] | Mapping[str, Any], answer: str | None = None, context: Any = None
    ) -> Verdict:
        """As `mechuq.check`."""
        example = lone_response(question, answer, context)
        source, answer = Source.of(example), _answer_of(example)
        if refusal := self._refusal(source, answer):
            return Verdict(answer, None, None, [], warnings=[refusal])
        return self._verdicts(source, [answer], self.is_trained)[0]

    def check_file(self, examples: Any, work: str | Path | Journal | None = None, progress: bool = True) -> list[Row]:
        """A record for each example, as `mechuq check` writes them. With a `work` file, it resumes."""
        if not (isinstance(examples, list) and all(isinstance(one, Example) for one in examples)):
            examples = read_responses(examples)
        if all(example.response is None for example in examples):
            raise MechuqError("The data has no responses to check: name their column with the columns option.")
        journal, description = Journal.at(work), self._description()
        setup, scoring = [description], partial(self._scoring, self._is_trained(description))
        if self._is_shipped:
            setup.append({"rules": _RULES})
        if self.model.has_user_hooks or self.model.edits:  # what they do is unknown, so no earlier work stands
            setup.append({"call": uuid.uuid4().hex})
        with fixed_weights():
            return journal.fill(self.detector._digest, examples, setup, scoring, progress)

    def summary(self) -> str:
        """The reader, and what the detector was trained on."""
        if not self.is_trained:
            about = _OTHER_READER.format(self.detector.recipe.model["name"])
        else:
            about = _SHIPPED_TRAINING.format(**self.detector.metrics) if self._is_shipped else self.detector.summary()
        return f"Read by {self.model.name}. {about}"

    @cached_property
    def _reader(self) -> tuple[Model, dict[str, Any]]:
        return self._load(self._given, **self._loading)

    def _description(self) -> dict[str, Any]:
        """The weights are looked at anew, since they may have been edited."""
        return self._reader[1] | self.model.describe_weights()

    def _is_trained(self, description: dict[str, Any]) -> bool:
        difference = other_model(self.detector.recipe.model, description, any_dtype=True)
        if difference and not self._is_shipped:
            raise MechuqError(f"This detector was fitted for {difference}, and not for {self.model.name}.")
        return not difference

    def _refusal(self, source: Source, answer: str) -> str | None:
        """Why an answer gets no risk. Your own detector may know any language."""
        if self._is_shipped:
            for name, text in {"answer": Plain.of(answer).text, "source": source.text}.items():
                if is_foreign(text):
                    return _NOT_ENGLISH.format(name)
        return None if source.has_facts(answer) else _NO_SOURCE

    def _scoring(self, is_trained: bool, examples: Sequence[Example]) -> Iterator[tuple[int, Row]]:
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
                found = self._verdicts_or_errors(source, [answer for _, answer in some], is_trained)
                yield from ((index, _record(examples[index], one)) for (index, _), one in zip(some, found, strict=True))

    def _verdicts_or_errors(
        self, source: Source, answers: Sequence[str], is_trained: bool
    ) -> Sequence[Verdict | Exception]:
        try:
            return self._verdicts(source, answers, is_trained)
        except Exception as error:  # whatever one row does to a tokenizer or a model, the others are still wanted
            if len(answers) == 1:
                return [error]
        return [self._verdicts_or_errors(source, [answer], is_trained)[0] for answer in answers]

    def _verdicts(self, source: Source, answers: Sequence[str], is_trained: bool) -> list[Verdict]:
        """Your own detector gets each answer whole, as it did in its run."""
        plain = [Plain.of(answer, keeps_markup=not self._is_shipped) for answer in answers]
        ids = [response_ids(self.model, answer.text) for answer in plain]
        found = contrast(self.model, source, ids, self.detector.recipe.method["prepared"] if is_trained else [0])
        tokens = [self.model.text.pieces(own.tolist()) for own in ids]
        return [self._verdict(source, is_trained, *each) for each in zip(plain, tokens, found, strict=True)]

    def _verdict(self, source: Source, is_trained: bool, answer: Plain, tokens: list[str], found: Contrast) -> Verdict:
        if not np.isfinite(found.likelihoods).all():
            raise MechuqError(f"The reader's values are not finite in {self.model.dtype}: try a wider dtype.")
        sentences = sentence_spans(tokens)
        judged = _judged(source, answer.text, tokens) if self._is_shipped else np.ones(len(tokens), dtype=bool)
        if is_trained:
            method, marks = "token_probe", self._marks(token_features(source, tokens, found), judged, sentences)
        else:
            values = ungrounded(source, tokens, found, judged)
            by_sentence = np.array([values[span].max() for span in sentences])
            method, marks = "ungrounded", Marks(values.max(), by_sentence, values, _UNGROUNDED_THRESHOLD)
        doubts = {
            _IN_PARTS: found.parts > 1,
            _OWN_SOURCE: source.is_the_prompt,
            _OTHER_READER.format(self.detector.recipe.model["name"]): not is_trained,
        }
        verdict, evidence = marked(answer.text, tokens, method, marks), []
        cited = (source.sentences[index] for index in evidence_of(source, tokens, found, sentences))
        for (first, last), span, own in zip(verdict.sentence_offsets, sentences, cited, strict=True):
            is_marked = any(one.start < last and first < one.end for one in verdict.spans)
            place = own if judged[span].any() else original_of(source, answer.text[first:last])
            start, end = place if place and not is_marked else (0, 0)
            evidence.append(Evidence(start, end, source.text[start:end]))
        notes = [doubt for doubt, applies in doubts.items() if applies]
        return _as_given(replace(verdict, warnings=notes, evidence=evidence, source=source.text), answer)

    def _marks(self, features: Tokens, judged: TokenLabels, sentences: Sequence[slice]) -> Marks:
        """The probe sees only the tokens that are judged, and the others have no risk."""
        owner = np.repeat(np.arange(len(sentences)), [span.stop - span.start for span in sentences])[judged]
        features = features[judged]
        features[:, 0] = np.diff(owner, prepend=-1) > 0  # where a sentence opens
        own = self.detector.scorer.marks(features)
        by_sentence, by_token = np.zeros(len(sentences)), np.zeros(len(judged))
        by_sentence[np.unique(owner)], by_token[judged] = own.sentences, own.tokens
        return Marks(own.answer if judged.any() else 0, by_sentence, by_token, own.threshold)


def _judged(source: Source, answer: str, tokens: Sequence[str]) -> TokenLabels:
    """The tokens that may be part of an unsupported claim."""
    is_open = np.ones(len(answer), dtype=bool)
    for start, end in settled(source, answer):
        is_open[start : len(answer) - len(answer[end:].lstrip())] = False
    return is_open[(token_offsets(tokens, answer)[:, 1] - 1).clip(0)]


def _as_given(verdict: Verdict, answer: Plain) -> Verdict:
    """With offsets that count the markup too."""
    text, bounds = answer.given, [answer.around(*own) for own in verdict.sentence_offsets]
    spans = [Span(a, b, one.risk, text[a:b]) for one in verdict.spans for a, b in answer.pieces(one.start, one.end)]
    return replace(verdict, answer=text, spans=spans, sentences=[text[a:b] for a, b in bounds], sentence_offsets=bounds)


def ungrounded(source: Source, tokens: Sequence[str], found: Contrast, judged: TokenLabels | bool = True) -> Values:
    """An untrained score: the share of nearby tokens that are content words which the source neither has nor helps."""
    text = "".join(tokens)
    is_new = word_features(source, text, token_offsets(tokens, text))[:, WORDS.index("new_content")]
    unchanged = np.exp(-found.likelihoods[:, LIKELIHOODS.index("kl")].astype(float).clip(0))
    return uniform_filter1d(is_new * unchanged * judged, UNGROUNDED_WINDOW, mode="nearest").clip(0, 1) * judged


def evidence_of(source: Source, tokens: Sequence[str], found: Contrast, sentences: Sequence[slice]) -> list[int]:
    """For each sentence of an answer, the index of the source's sentence on which it relies most.

    What the source adds to a token's log-probability is shared among the source's sentences that have its word, by the
    attention with which it was predicted. Attention alone finds text that matters less, and only breaks ties.
    """
    text, attention = "".join(tokens), found.attention_by_sentence(source)
    predicting, has_word = np.vstack([attention[:1], attention[:-1]]), np.zeros_like(attention)
    ends, stems = token_offsets(tokens, text)[:, 1], vocabulary_of(source).by_sentence
    for word in words_of(text):
        has_word[(word.start < ends) & (ends <= word.end)] = [word.stem in own for own in stems]
    given, bare = (found.likelihoods[:, LIKELIHOODS.index(name)] for name in ("log_prob", "bare_log_prob"))
    gain, shares = (given - bare).astype(np.float32).clip(0) + 1e-3, has_word * predicting
    credit = gain[:, None] * (shares / (shares.sum(1, keepdims=True) + 1e-9) + 1e-4 * predicting)
    return [int(credit[span].sum(0).argmax()) for span in sentences]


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
