"""What a detector says of one answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

# Not after an initial, as in "J. K. Rowling".
_SENTENCE_GAP = re.compile(r"""(?:(?<!\b[A-Z])[.!?]["'”’)\]]*\s|[。！？]|\n)\s*(?=\S)""")


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    """An answer, and the chance that it is wrong.

    Attributes:
        answer: Its text.
        risk: The calibrated chance, strictly between 0 and 1.
        method: The detector's.
        tokens: The text of each token.
        token_risk: For FLUE, the risk of the answer up to each token. For DUD and ICR, that of each token alone.
        sentences: The text of each sentence.
        sentence_risk: The risk of each, as if it were the whole answer. None where `token_risk` is.
        keep: Whether the risk is within the detector's threshold, if it was fitted with a `max_error`.
        warnings: Reasons to doubt the risk, such as a length unlike any in training.
        quadrant: For DUD, which modules deviate three quarters of the way up.
        deviations: For DUD, a row per module and layer, furthest first: its `score`, the `typical` one of right
            answers, their `spread`, and the `deviation` in units of that.
    """

    answer: str
    risk: float
    method: str
    tokens: list[str]
    token_risk: Float[np.ndarray, " token"] | None = None
    sentences: list[str] = field(default_factory=list)
    sentence_risk: Float[np.ndarray, " sentence"] | None = None
    keep: bool | None = None
    warnings: list[str] = field(default_factory=list)
    quadrant: str | None = None
    deviations: pd.DataFrame | None = None

    def to_frame(self) -> pd.DataFrame:
        """A row per token."""
        return pd.DataFrame({"token": self.tokens, "risk": self.token_risk})

    def plot(self) -> "Figure":
        """DUD's profile, against those of right answers."""
        from mechuq.plots import verdict_profile

        return verdict_profile(self)

    def _repr_html_(self) -> str:
        from mechuq.plots import verdict_html

        return verdict_html(self)

    def __repr__(self) -> str:
        decision = "" if self.keep is None else ", keep" if self.keep else ", abstain"
        return " ".join([f"<Verdict on {self.answer!r}: risk {self.risk:.2f}{decision}>", *self.warnings])


def sentence_spans(tokens: Sequence[str]) -> list[slice]:
    """A sentence starts with the token that holds its first character."""
    text, ends = "".join(tokens), np.cumsum([len(token) for token in tokens])
    gaps = [gap.end() for gap in _SENTENCE_GAP.finditer(text) if text[: gap.start()].strip()]
    edges = sorted({0, *np.searchsorted(ends, gaps, side="right").tolist(), len(tokens)})
    return [slice(first, last) for first, last in pairwise(edges)]
