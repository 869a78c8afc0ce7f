"""What a detector of `check` finds in an answer without its markup, and the verdict on the answer as it was given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from mechuq.data.segmenting import Offsets, inside, token_offsets
from mechuq.detector.claims import original_of
from mechuq.detector.markup import Plain
from mechuq.detector.verdict import CONTRADICTED, NOT_IN_SOURCE, Evidence, Span, Verdict, marked
from mechuq.methods.source import Source
from mechuq.probes.tokens import Marks, TokenLabels, Tokens, Values


class Finding(NamedTuple):
    """`cited` has a place in the source for each sentence, and `contradicted` log-odds for each token."""

    tokens: list[str]
    judged: TokenLabels
    method: str
    marks: Marks
    cited: Sequence[tuple[int, int] | None]
    contradicted: Values | None = None
    warnings: Sequence[str] = ()


def judged_only(features: Tokens, judged: TokenLabels, sentences: Sequence[slice]) -> Tokens:
    """As a token probe takes them, with a first column that says where a sentence opens."""
    features = features[judged]
    features[:, 0] = np.diff(_owners(sentences)[judged], prepend=-1) > 0
    return features


def marks_of_judged(
    marks: Callable[[Tokens], Marks], features: Tokens, judged: TokenLabels, sentences: Sequence[slice]
) -> Marks:
    """The probe sees only the tokens that are judged, and the others have no risk."""
    own = marks(judged_only(features, judged, sentences))
    by_sentence, by_token = np.zeros(len(sentences)), np.zeros(len(judged))
    by_sentence[np.unique(_owners(sentences)[judged])], by_token[judged] = own.sentences, own.tokens
    return Marks(own.answer if judged.any() else 0, by_sentence, by_token, own.threshold)


def _owners(sentences: Sequence[slice]) -> np.ndarray:
    return np.repeat(np.arange(len(sentences)), [span.stop - span.start for span in sentences])


def verdict_of(source: Source, answer: Plain, found: Finding) -> Verdict:
    """A sentence with words that the source lacks has no evidence, which would pass for support."""
    verdict = marked(answer.text, found.tokens, found.method, found.marks)
    offsets, evidence = token_offsets(found.tokens, answer.text), []
    spans = verdict.spans if found.contradicted is None else [*_with_kinds(verdict, offsets, found.contradicted)]
    for (first, last), place in zip(verdict.sentence_offsets, found.cited, strict=True):
        kinds = [span.kind for span in spans if span.start < last and first < span.end]
        if not found.judged[inside(offsets, first, last)].any():
            place = original_of(source, answer.text[first:last])
        start, end = place if place and (not kinds or CONTRADICTED in kinds) else (0, 0)
        evidence.append(Evidence(start, end, source.text[start:end]))
    verdict = replace(verdict, spans=spans, warnings=[*found.warnings], evidence=evidence, source=source.text)
    return _as_given(verdict, answer)


def _with_kinds(verdict: Verdict, offsets: Offsets, contradicted: Values) -> Iterator[Span]:
    """A span ends with its sentence, since the next may be wrong in the other way."""
    for span, (first, last) in product(verdict.spans, verdict.sentence_offsets):
        if (start := max(span.start, first)) < (end := min(span.end, last)):
            own = inside(offsets, start, end)
            kind = CONTRADICTED if contradicted[own].sum() > 0 else NOT_IN_SOURCE
            risk = np.asarray(verdict.token_risk)[own].max(initial=0)
            yield Span(start, end, float(risk), verdict.answer[start:end], kind)


def _as_given(verdict: Verdict, answer: Plain) -> Verdict:
    """With offsets that count the markup too."""
    text, bounds = answer.given, [answer.around(*own) for own in verdict.sentence_offsets]
    spans = [
        Span(start, end, span.risk, text[start:end], span.kind)
        for span in verdict.spans
        for start, end in answer.pieces(span.start, span.end)
    ]
    return replace(verdict, answer=text, spans=spans, sentences=[text[a:b] for a, b in bounds], sentence_offsets=bounds)
