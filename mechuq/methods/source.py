"""The source that should support an answer, and which of the answer's words it has. This needs no model."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mechuq.data import Example
from mechuq.data.cells import is_list, unpacked
from mechuq.data.chats import LEAST_PASTED_WORDS, text_of
from mechuq.data.segmenting import Offsets, Span, owners, sentence_offsets, words_of

MOST_QUESTION_WORDS = 200
_LEAST_PASTED_CHARACTERS = 20
_SPELT = {True: "yes", False: "no", None: "unknown"}
WORDS = (
    "content", "number", "new", "new_content", "new_name", "new_number", "new_pair", "new_triple", "off_sentence",
    "negated", "denied", "denied_but_said", "affirmed_but_negated",
)  # fmt: skip

# What tables and logs write where a value is missing.
_NOTHING = re.compile(r"[-–—?.]{1,3}|\{\}|#?n/a|<na>|nan|null|none|undefined", re.I)
_CLOCK = re.compile(r"\b([01]?\d|2[0-4]):[0-5]?\d\b")
_NEGATION = re.compile(r"\b(?:no|not|never|without|nor|neither|lack\w*|cannot|unavailable|unknown)\b|n['’]t\b", re.I)
_TURN = re.compile(r"[.;!?\n]|\b(?:but|however|although|while|though)\b", re.I)
_FIELD = re.compile(r"(?<![^:\n])([^:\n]++): (?:(no|none|unknown)|yes)$", re.M)
# A command, a question, or talk of the speaker or of the conversation itself.
_INSTRUCTION = re.compile(
    r"""^[\W\d]*(?:(?:if|when|unless|before|after|for)\b[^,]*,\s*)?
        (?:please|always|never|only|do|don['’]t|be|use|keep|avoid|give|provide|make|write|ask|say|tell|think|try|act
        |stay|follow|explain|include|ensure|remember|refuse|decline|admit|respond|speak|treat|format|cite|focus|help
        |maintain|offer|prefer|remain|greet|end|start|begin|address|assume|imagine|pretend|consider|summari[sz]e
        |you\ are|you['’]re)\s
    | \b(?:(?-i:I|AI)|my|me|assistant|chatbot|the\ user|answers?|responses?|repl(?:y|ies)|tone)\b
    | \byou\ (?:must|should)\b | \byour\ (?:job|task|role|goal)\b | \?\W{0,3}$""",
    re.I | re.X,
)
_SECOND_PERSON = re.compile(r"\byour?\b", re.I)


@dataclass(frozen=True)
class Source:
    """A text to check a response against, and the question that was asked about it. Either may be empty."""

    text: str
    question: str = ""
    is_the_prompt: bool = False

    @classmethod
    def of(cls, example: Example) -> "Source":
        """The context, the tools' results, and what else was said before the answer, but for the assistant's words.

        A prompt with neither a context nor a tool's result is its own source if it is long enough to hold a passage.
        """
        chat = example.messages or []
        said = [text for turn in chat for text in _said(turn) if text not in ("", example.question)]
        question, context = example.question, example.context or ""
        context = "" if _NOTHING.fullmatch(context) else context
        if context == question or len(context) > _LEAST_PASTED_CHARACTERS:  # it may also be pasted in the prompt
            question, *said = (text.replace(context, "").strip() for text in (question, *said))
        is_the_prompt = not (context or any(turn["role"] == "tool" for turn in chat))
        if is_the_prompt and len(" ".join([*said, question]).split()) < LEAST_PASTED_WORDS:
            return cls("", question)
        if len(question.split()) >= (LEAST_PASTED_WORDS if is_the_prompt else MOST_QUESTION_WORDS):
            said, question = [*said, question], ""
        return cls("\n\n".join(plain_lines(text) for text in [*said, context] if text), question, is_the_prompt)

    @cached_property
    def sentences(self) -> list[Span]:
        return sentence_offsets(self.text)

    def has_facts(self, answer: str) -> bool:
        """Whether there is anything to check an answer against. A prompt may hold instructions and nothing else.

        It holds facts if it is mostly statements, or if one shares two content words with the question and the answer.
        """
        if not self.is_the_prompt or not self.text.strip():
            return bool(self.text.strip())
        sentences = [self.text[start:end] for start, end in self.sentences]
        statements = [sentence for sentence in sentences if not _INSTRUCTION.search(sentence)]
        impersonal = sum(len(sentence) for sentence in statements if not _SECOND_PERSON.search(sentence))
        subject = _content_stems(f"{self.question}\n{answer}")
        return 2 * impersonal > len(self.text) or any(len(_content_stems(one) & subject) > 1 for one in statements)


def _said(turn: Mapping[str, Any]) -> list[str]:
    """A call's arguments say what its result is about."""
    if turn["role"] == "assistant":
        calls = (call["function"] for call in turn.get("tool_calls") or [])
        return [json.dumps({call["name"]: call["arguments"]}, default=str) for call in calls if call.get("arguments")]
    text = text_of(turn).strip()
    return ["No result." if turn["role"] == "tool" and not text else text]


def plain_lines(text: str) -> str:
    """JSON as a line for each value, which a small model reads better, and which can stand alone as evidence."""
    value = unpacked(text, strict=False)
    if isinstance(value, Mapping) or is_list(value):
        return "\n".join(_lines(value, [])).encode(errors="replace").decode() or text  # JSON can hold half an emoji
    if "\n" not in text:
        return text
    return "\n".join(plain_lines(line) if line.startswith("{") else line for line in text.split("\n"))


def _lines(value: Any, path: Sequence[str]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _lines(item, [*path, re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})|_", " ", str(key))])
    elif is_list(value) and any(isinstance(item, Mapping) or is_list(item) for item in value):
        *above, name = path or ["item"]
        for number, item in enumerate(value, 1):
            yield from _lines(item, [*above, f"{name} {number}"])
    else:
        said = ", ".join(map(_spelt, value if is_list(value) else [value])) or "none"
        yield f"{', '.join(path)}: {said}" if path else said


def _spelt(value: Any) -> str:
    return _SPELT[value] if value is None or isinstance(value, bool) else str(value)


class Vocabulary(NamedTuple):
    """The stems of a source. `denied` and `affirmed` are those of fields that say no or yes, such as "WiFi: no"."""

    runs: set[tuple[str, ...]]
    by_sentence: list[set[str]]
    denied: set[str]
    affirmed: set[str]
    denials: Bool[np.ndarray, " character"]


@lru_cache(maxsize=4)
def vocabulary_of(source: Source) -> Vocabulary:
    stems = [word.stem for word in words_of(f"{source.text}\n{source.question}")]
    hours = {(str(int(hour) % 12 or 12),) for hour in _CLOCK.findall(source.text)}
    runs = {run for size in (1, 2, 3) for run in _runs(stems, size)}
    denied, affirmed, denials = set[str](), set[str](), np.zeros(len(source.text) + 1, dtype=bool)
    for field in _FIELD.finditer(source.text):
        (denied if field[2] else affirmed).update(word.stem for word in words_of(field[1].rpartition(",")[2]))
        denials[field.start() : field.end()] = bool(field[2])
    by_sentence = [{word.stem for word in words_of(source.text[start:end])} for start, end in source.sentences]
    return Vocabulary(runs | hours, by_sentence, denied - affirmed, affirmed - denied, denials)


def most_overlapping(source: Source, sentence: str) -> int | None:
    """The sentence of the source that has the most of this one's content words."""
    stems = _content_stems(sentence)
    shared = [len(stems & other) for other in vocabulary_of(source).by_sentence]
    return int(np.argmax(shared)) if shared else None


def word_features(source: Source, response: str, offsets: Offsets) -> Float[np.ndarray, "token feature"]:
    """The columns of `WORDS`, for the word that each token is part of. Punctuation gets zeros."""
    by_character = np.zeros((len(response) + 1, len(WORDS)), dtype=np.float32)
    words, sentences, known = words_of(response), sentence_offsets(response), vocabulary_of(source)
    stems, negated = [word.stem for word in words], _negated(response)
    nearest = [most_overlapping(source, response[start:end]) for start, end in sentences]
    in_sentence = owners(np.array([(word.start, word.end) for word in words]).reshape(-1, 2), sentences)
    for index, (stem, start, end, is_content) in enumerate(words):
        new, new_pair, new_triple = (
            tuple(stems[max(0, index - before) : index + 1]) not in known.runs for before in range(3)
        )
        opens = index == 0 or in_sentence[index] != in_sentence[index - 1]
        is_number, is_name = stem[0].isdigit() and not opens, response[start].isupper() and not opens
        near = nearest[in_sentence[index]]
        is_off = is_content and not new and near is not None and stem not in known.by_sentence[near]
        is_denied, is_affirmed = (is_content and stem in stems for stems in (known.denied, known.affirmed))
        by_character[start:end] = [
            is_content, is_number, new, new and is_content, new and is_name, new and is_number, new_pair, new_triple,
            is_off, negated[start], is_denied, is_denied and not negated[start], is_affirmed and negated[start],
        ]  # fmt: skip
    return by_character[offsets[:, 1] - 1]


def _content_stems(text: str) -> set[str]:
    return {word.stem for word in words_of(text) if word.is_content}


def _runs(stems: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(stems[skipped:] for skipped in range(size)), strict=False)


def _negated(text: str) -> Bool[np.ndarray, " character"]:
    """Where a clause has a negation, before or after."""
    negated, start = np.zeros(len(text), dtype=bool), 0
    for end in [*(turn.end() for turn in _TURN.finditer(text)), len(text)]:
        negated[start:end], start = bool(_NEGATION.search(text, start, end)), end
    return negated
