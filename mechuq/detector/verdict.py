"""What a detector says of one answer."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from mechuq.data.segmenting import marked_spans, sentence_spans, token_offsets
from mechuq.drawing.look import Style
from mechuq.drawing.verdict import verdict_html, verdict_profile
from mechuq.probes.tokens import Marks

LEAST_RISK = 1e-6
CONTRADICTED, NOT_IN_SOURCE = "contradicted", "not_in_source"
_DIGITS = 6


class _Place(NamedTuple):
    start: int
    end: int
    risk: float
    text: str


class Span(_Place):
    """`answer[start:end]`, which is `text`, and the risk of its riskiest token. It unpacks into those four.

    Its `kind` is "contradicted" or "not_in_source", or None from any detector but the shipped one.
    """

    kind: str | None = None

    def __new__(cls, start: int, end: int, risk: float, text: str, kind: str | None = None) -> "Span":
        span = super().__new__(cls, start, end, risk, text)
        span.kind = kind
        return span

    def _replace(self, **changes: Any) -> "Span":
        return Span(**{**self._asdict(), "kind": self.kind, **changes})

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, kind={self.kind!r})"


class Evidence(NamedTuple):
    """`source[start:end]`, which is `text`."""

    start: int
    end: int
    text: str


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """An answer, and the chance that it is wrong.

    Attributes:
        answer: Its text.
        risk: The calibrated chance, strictly between 0 and 1. None where `check` has no source, or no English.
        method: The detector's.
        tokens: The text of each token. `check` reads an answer without its markup.
        token_risk: For FLUE, the risk of the answer up to each token. For the others, that of each token alone.
        sentences: The text of each sentence.
        sentence_risk: The risk of each, as if it were the whole answer. None where `token_risk` is.
        keep: Whether the risk is within the detector's threshold, if it was fitted with a `max_error`.
        warnings: Reasons to doubt the risk, such as a length unlike any in training.
        quadrant: For DUD, which modules deviate three quarters of the way up.
        deviations: For DUD, a row per module and layer, furthest first: its `score`, the `typical` one of right
            answers, their `spread`, and the `deviation` in units of that.
        spans: For `check` and `token_probe`, the words that are marked as unsupported.
        sentence_offsets: For those, the start and end of each sentence in the answer.
        evidence: For `check`, the sentence of the source that each sentence leans on most, or that contradicts it.
            It is empty for a sentence that states no fact, or whose marked words are not in the source.
        source: What the answer was checked against, as the model saw it.
    """

    answer: str
    risk: float | None
    method: str | None
    tokens: list[str]
    token_risk: Float[np.ndarray, " token"] | None = None
    sentences: list[str] = field(default_factory=list)
    sentence_risk: Float[np.ndarray, " sentence"] | None = None
    keep: bool | None = None
    warnings: list[str] = field(default_factory=list)
    quadrant: str | None = None
    deviations: pd.DataFrame | None = None
    spans: list[Span] = field(default_factory=list)
    sentence_offsets: list[tuple[int, int]] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    source: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `mechuq check` writes it."""
        risks = [] if self.sentence_risk is None else self.sentence_risk.astype(float).round(_DIGITS).tolist()
        evidence = [one._asdict() if one.text else None for one in self.evidence] or [None] * len(risks)
        sentences = [
            {"start": start, "end": end, "risk": risk, "text": self.answer[start:end], "evidence": cited}
            for (start, end), risk, cited in zip(self.sentence_offsets, risks, evidence, strict=False)
        ]
        spans = [span._asdict() | {"risk": round(span.risk, _DIGITS), "kind": span.kind} for span in self.spans]
        about = {"answer": self.answer, "method": self.method, "warnings": self.warnings}
        return {"risk": self.risk and round(self.risk, _DIGITS), "spans": spans, "sentences": sentences, **about}

    def to_frame(self) -> pd.DataFrame:
        """A row per token."""
        return pd.DataFrame({"token": self.tokens, "risk": self.token_risk})

    def plot(self, **style: Unpack[Style]) -> go.Figure:
        """DUD's score by layer, over the median and spread of right answers. `style` is a `plots.Style`."""
        return verdict_profile(self, **style)

    def _repr_html_(self) -> str:
        return verdict_html(self)

    def __repr__(self) -> str:
        decision = "" if self.keep is None else ", keep" if self.keep else ", abstain"
        marks = f", marked {[span.text for span in self.spans]}" if self.spans else ""
        risk = "no risk" if self.risk is None else f"risk {self.risk:.2f}"
        return " ".join([f"<Verdict on {self.answer!r}: {risk}{decision}{marks}>", *self.warnings])


def marked(answer: str, tokens: list[str], method: str, risks: Marks) -> Verdict:
    """A verdict with spans, whose offsets count the characters of `answer`."""
    offsets, bounds = token_offsets(tokens, answer), []
    for span in sentence_spans(tokens):
        start, end = int(offsets[span.start, 0]), int(offsets[span.stop - 1, 1])
        text = answer[start:end]
        bounds.append((min(end - len(text.lstrip()), start + len(text.rstrip())), start + len(text.rstrip())))
    found = marked_spans(answer, offsets, risks.tokens, risks.threshold)
    whole, by_sentence, by_token = (np.clip(np.asarray(risk, float), LEAST_RISK, 1 - LEAST_RISK) for risk in risks[:3])
    return Verdict(
        answer,
        float(whole),
        method,
        tokens,
        by_token,
        [answer[start:end] for start, end in bounds],
        by_sentence,
        spans=[Span(start, end, risk, answer[start:end]) for start, end, risk in found],
        sentence_offsets=bounds,
    )
