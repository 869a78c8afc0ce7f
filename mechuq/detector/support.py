"""An answer as claims, and what an NLI model makes of each of their words.

The model reads one claim at a time, after its evidence. A question is no evidence, so it is read only as the start of
a claim, before an answer such as "Yes" that means nothing without it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mechuq.data.benchmarks import SUMMARISE
from mechuq.data.segmenting import WORD, Span, owners, sentence_offsets, sentence_spans, words_of
from mechuq.detector.claims import is_heading, judged_tokens
from mechuq.detector.entailment import Entailer, Entailment
from mechuq.detector.premises import as_premise, evidence_for, share_a_word
from mechuq.labels.pretrained import RELATIONS
from mechuq.methods.source import Source
from mechuq.methods.token_probe import Block
from mechuq.probes.tokens import TokenLabels

_LATE_LAYERS = slice(-4, None)
_MOST_CLAIM_TOKENS, _MOST_CLAIM_CHARACTERS, _MOST_FRAGMENT_WORDS, _MOST_QUESTION = 90, 700, 4, 300
_BULLET = re.compile(r"\s*(?:(?:[-*•+]|\d{1,2}[.)]|(?:\w+ )?[Aa]nswer:)(?:\s+(?=\S)|(?<=:)$))?")
_REPLY = re.compile(r"(?:yes|no)[,.!]", re.I)
_FIELD_ENDS = ((": no.", ": none."), ": unknown.", ": yes.")


class Claim(NamedTuple):
    """The `tokens` of an answer, which the model reads as `text`. That has `lead` more characters at its start."""

    tokens: slice
    text: str
    lead: int
    evidence: list[Span]
    premise: list[str]


class Answer(NamedTuple):
    """Its tokens are its words and marks, each with the space before it."""

    tokens: list[str]
    judged: TokenLabels
    claims: list[Claim]

    @classmethod
    def of(cls, source: Source, text: str) -> "Answer":
        ends = [word.end() for word in WORD.finditer(text)][:-1]
        tokens = [text[start:end] for start, end in pairwise([0, *ends, len(text)])]
        judged = judged_tokens(source, text, tokens)
        return cls(tokens, judged, list(_claims(source, tokens, judged)))


def _claims(source: Source, tokens: Sequence[str], judged: TokenLabels) -> Iterator[Claim]:
    """Each sentence that is judged, and a very long one in equal parts. A fragment follows what it completes."""
    asked, heading = _last_sentence("" if source.question == SUMMARISE else source.question), ""
    for sentence in sentence_spans(tokens):
        whole = "".join(tokens[sentence]).strip()
        count = math.ceil(max(len(tokens[sentence]) / _MOST_CLAIM_TOKENS, len(whole) / _MOST_CLAIM_CHARACTERS))
        for part in np.array_split(np.arange(sentence.start, sentence.stop), min(count, len(tokens[sentence]))):
            if judged[own := slice(part[0], part[-1] + 1)].any():
                said = "".join(tokens[own])
                text = _BULLET.sub("", said, count=1)
                if _is_fragment(text):
                    text = f"{heading or asked} {text}".lstrip()
                evidence, asked = evidence_for(source, text), ""
                yield Claim(own, text.rstrip(), len(text) - len(said), evidence, as_premise(source, evidence, text))
        if whole.endswith(":"):
            heading = whole if is_heading(whole) and not _BULLET.fullmatch(whole) else ""


def _is_fragment(text: str) -> bool:
    is_reply = _REPLY.match(text) and sum(word.is_content for word in words_of(text)) <= 2
    return ":" not in text and (bool(is_reply) or len(text.split()) <= _MOST_FRAGMENT_WORDS)


def _last_sentence(question: str) -> str:
    """The last that asks, if one does. The others may state things that the answer does not."""
    sentences = [question[start:end] for start, end in sentence_offsets(question)]
    return max(reversed(sentences), key=lambda text: text.endswith("?"), default="")[-_MOST_QUESTION:]


def entailments(entailer: Entailer, answers: Sequence[Answer]) -> list[list[Entailment]]:
    """Of each claim of each answer."""
    read = iter(entailer.read([(" ".join(one.premise), one.text) for own in answers for one in own.claims]))
    return [[next(read) for _ in answer.claims] for answer in answers]


def reading(answer: Answer, read: Sequence[Entailment]) -> dict[str, Block]:
    """What the model made of each token. One that is in no claim gets zeros."""
    blocks: dict[str, Block] = {}
    for claim, found in zip(answer.claims, read, strict=True):
        shares = _by_sentence(claim, found).sum(1)
        shares /= shares.sum(1, keepdims=True) + 1e-9
        fields = np.array([[text.endswith(ends) for ends in _FIELD_ENDS] for text in claim.premise])
        own = {
            "claim": np.broadcast_to(found.relations[0], found.relations.shape),
            "relations": found.relations,
            "pointing": np.column_stack([shares @ fields, shares.max(1)]),
            "attention": np.hstack([found.lookback, found.peak]),
            "state": found.states,
        }
        means = _means(answer.tokens[claim.tokens], claim.lead, found)
        for name, values in own.items():
            block = blocks.setdefault(name, np.zeros((len(answer.tokens), values.shape[1]), np.float16))
            block[claim.tokens] = means @ values
    return blocks


def cited(answer: Answer, read: Sequence[Entailment]) -> list[Span | None]:
    """For each sentence, the evidence that the late layers attend to most. The early ones go to every name."""
    found = {}
    for claim, own in zip(answer.claims, read, strict=True):
        best = _by_sentence(claim, own)[1:, _LATE_LAYERS].sum((0, 1)).argmax()
        if RELATIONS[own.relations[0].argmax()] != "neutral" or share_a_word(claim.text, claim.premise[best]):
            found[claim.tokens.start] = claim.evidence[best]
    return [found.get(sentence.start) for sentence in sentence_spans(answer.tokens)]


def _by_sentence(claim: Claim, found: Entailment) -> Float[np.ndarray, "token layer evidence"]:
    edges = np.cumsum([0, *(len(text) + 1 for text in claim.premise)]).tolist()
    owner = owners(found.premise_offsets, list(pairwise(edges)))
    return found.pointer @ np.eye(len(claim.premise), dtype=np.float32)[owner]


def _means(tokens: Sequence[str], lead: int, found: Entailment) -> Float[np.ndarray, "token model_token"]:
    """Weights that average the model's tokens within each of ours. A bullet has none, and takes the first row."""
    edges = np.cumsum([lead, *map(len, tokens)])[:, None]
    starts, ends = found.offsets.T
    overlaps = (starts < edges[1:]) & (ends > edges[:-1])
    weights = np.column_stack([~overlaps.any(1), overlaps]).astype(np.float32)
    return weights / weights.sum(1, keepdims=True)
