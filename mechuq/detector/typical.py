"""What the training answers were like, to set a new one against."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.stats import iqr

from mechuq.data import Example
from mechuq.data.chats import text_of
from mechuq.evaluation.dud import DUD_KINDS, QUADRANTS, by_site, quadrant_layer, quadrant_limits, quadrant_numbers
from mechuq.evaluation.heldout import labels, usable
from mechuq.runs import Run


@dataclass(frozen=True)
class Lengths:
    """The shortest and the longest in training: of the input in characters, and of the answer in tokens."""

    input: list[int]
    answer: list[int]

    @classmethod
    def of(cls, run: Run, method: str) -> "Lengths":
        seen = run.answers[usable(run, method)]
        ids = set(seen["id"])
        return cls.spanning([example for example in run.examples() if example.id in ids], [*map(len, seen["tokens"])])

    @classmethod
    def spanning(cls, examples: list[Example], tokens: list[int]) -> "Lengths":
        characters = [*map(_characters, examples)]
        return cls([min(characters), max(characters)], [min(tokens), max(tokens)])

    def warnings(self, example: Example, tokens: int, truncated: bool, shortened: bool) -> list[str]:
        measured = [("answer", tokens, "tokens", self.answer)]
        if example.id or not example.templated:  # token ids hold the shots too, which training did not count
            measured.insert(0, ("input", _characters(example), "characters", self.input))
        found = [
            f"The {part} has {size} {unit}, and those in training had {least} to {most}."
            for part, size, unit, (least, most) in measured
            if not least <= size <= most
        ]
        if truncated:
            found.append("The answer was cut off.")
        if shortened:
            found.append("The context was shortened.")
        return found


def _characters(example: Example) -> int:
    texts = [text_of(turn) for turn in example.messages or []] or [example.question, example.context or ""]
    return sum(map(len, texts))


@dataclass(frozen=True)
class RightProfile:
    """DUD's scores for right answers. They have heavy tails, so this takes medians and quartiles."""

    median: Float[np.ndarray, "2 layer"]
    spread: Float[np.ndarray, "2 layer"]
    limits: Float[np.ndarray, " 2"]

    @classmethod
    def of(cls, run: Run, method: str) -> "RightProfile | None":
        rows = usable(run, method) & ~labels(run).wrong & ~run.table["empty"].to_numpy()
        if run.methods[method].kind not in DUD_KINDS or not rows.any():
            return None
        right = run.features(method)[rows].reshape(rows.sum(), 2, -1)
        spread = iqr(right, axis=0, scale="normal")
        # A site that hardly varied must not stand out for a difference that is all but rounding.
        spread = spread.clip(max(1e-6, 0.01 * np.median(spread)))
        return cls(np.median(right, axis=0), spread, quadrant_limits(right[:, :, quadrant_layer(run.n_layers)]))

    def quadrant(self, features: Float[np.ndarray, " site"]) -> str:
        scores = features.reshape(2, -1)
        return QUADRANTS[quadrant_numbers(scores[:, quadrant_layer(scores.shape[1])], self.limits)]

    def deviations(self, features: Float[np.ndarray, " site"]) -> pd.DataFrame:
        scores = features.reshape(2, -1)
        columns: dict[str, Any] = {"score": scores, "typical": self.median, "spread": self.spread}
        table = by_site(columns | {"deviation": (scores - self.median) / self.spread})
        return table.sort_values("deviation", key=abs, ascending=False, ignore_index=True)
