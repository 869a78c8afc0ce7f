"""What fitting learns from a run: the best method, its calibrated risk, and what the training answers were like."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logit
from scipy.stats import iqr

from mechuq.data import Example
from mechuq.data.chats import text_of
from mechuq.detector import storage
from mechuq.detector.verdict import LEAST_RISK
from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import CONTROLS, Bootstrap, compare, compared_rows
from mechuq.evaluation.dud import DUD_KINDS, QUADRANTS, by_site, quadrant_layer, quadrant_limits, quadrant_numbers
from mechuq.evaluation.heldout import (
    Calibration,
    Mask,
    Task,
    Values,
    calibrated,
    fold_numbers,
    held_out,
    labels,
    raw_scores,
    usable,
)
from mechuq.evaluation.metrics import auroc
from mechuq.probes.registry import ProbeKind, probe_kind
from mechuq.probes.tokens import Marks
from mechuq.runs import Run
from mechuq.runs.joining import EXTERNAL

_LEAST_SLOPE = 0.01
_CHECKED_ANSWERS = 32
Tokens = Float[np.ndarray, "token ..."]
BEST = "best"


@dataclass(frozen=True)
class Scorer:
    """A fitted probe, where the method has features, and a calibration of its output or of the plain score.

    `sample` has a few of the probe's training inputs, on which its saved state is checked. It is not saved.
    """

    kind: ProbeKind | None
    probe: Any
    calibration: Calibration
    sample: Any = field(default=None, repr=False)

    @classmethod
    def fit(cls, run: Run, method: str, by_fold: Mapping[int, str] | None = None) -> tuple["Scorer", dict[str, float]]:
        """The probe learns from all labels, and the calibration from out-of-fold scores, which the metrics judge.

        If the method was chosen on these answers, the metrics judge each fold by the one that the others chose.
        """
        rows, score = usable(run, method), held_out(run, method).score
        task = Task.of(run, method) if run.has_array(method) else None
        calibrate, wrong = _calibrator(run, method), labels(run).wrong[rows]
        ranked, risk = score, calibrated(run, score, calibrate)
        for fold, other in (by_fold or {}).items():
            if other != method:  # two methods' scores have no common scale, but their risks do
                theirs = calibrated(run, held_out(run, other).score, _calibrator(run, other))
                ranked = risk = np.where((fold_numbers(run) == fold) & ~np.isnan(theirs), theirs, risk)
        metrics = Bootstrap.of(run, rows, ranked, risk).named()
        calibration = calibrate(score[rows], wrong)
        if task is None:
            scorer = cls(None, None, calibration)
        else:
            sample = task.features[np.flatnonzero(rows)[:_CHECKED_ANSWERS]]
            scorer = cls(task.kind, task.fit(rows), calibration, sample)
        return scorer, {"n": int(rows.sum()), "n_wrong": int(wrong.sum()), **metrics}

    @property
    def probe_name(self) -> str | None:
        return self.kind.name if self.kind else None

    @property
    def is_causal(self) -> bool:
        """Whether the probe reads the features of the tokens in order."""
        return self.kind is not None and self.kind.reads_sequences

    @property
    def marks_tokens(self) -> bool:
        return hasattr(self.probe, "marks")

    def marks(self, tokens: Tokens) -> Marks:
        """Tokens and sentences keep the probe's own calibration, since no answer's label speaks of them."""
        return self.probe.marks(tokens)._replace(answer=float(self.risk([tokens])[0]))

    def risk(self, inputs: Sequence[Any]) -> Values:
        """Of each answer, from its features or else its plain score."""
        if self.kind is None or not len(inputs):
            return self.calibrate(np.asarray(inputs, dtype=float))
        return self.calibrate(self.probe.decision_function(self.kind.inputs(inputs)))

    def token_risk(self, tokens: Tokens) -> Values:
        return self.calibrate(self.kind.token_scores(self.probe, [tokens])[0] if self.kind else tokens)

    def span_risk(self, tokens: Tokens, spans: Sequence[slice]) -> Values:
        """Each span is scored as if it were the whole answer, whose features are the mean of its tokens'."""
        return self.risk([tokens[span] if self.is_causal else tokens[span].mean(0) for span in spans])

    def calibrate(self, score: Values) -> Values:
        return self.calibration(score).clip(LEAST_RISK, 1 - LEAST_RISK)

    def to_dict(self) -> dict[str, Any]:
        state = self.kind.state_of(self.probe) if self.kind else None
        if self.kind and self.sample is not None:
            _require_restorable(self.kind, self.probe, self.sample)
        return {"probe_name": self.probe_name, "probe": state, "calibration": asdict(self.calibration)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Scorer":
        calibration = Calibration(**stored["calibration"])
        if stored["probe_name"] is None:
            return cls(None, None, calibration)
        kind = probe_kind(stored["probe_name"])
        return cls(kind, kind.restore(stored["probe"]), calibration)


def _require_restorable(kind: ProbeKind, probe: Any, sample: Any) -> None:
    """A state that leaves something out would otherwise show only when the detector is loaded, or never."""
    refusal = f"The probe {kind.name} cannot be saved, since its state ({', '.join(kind.state)})"
    try:
        restored = kind.restore(storage.as_saved(kind.state_of(probe))).decision_function(sample)
    except Exception as error:  # a user's probe may raise anything
        raise MechuqError(f"{refusal} does not restore it: {error}") from error
    if not np.allclose(restored, probe.decision_function(sample), atol=1e-5):
        raise MechuqError(f"{refusal} restores one that gives other scores.")


def _calibrator(run: Run, method: str) -> Callable[[Values, Mask], Calibration]:
    gives_risk = run.has_array(method) and probe_kind(run.methods[method].probe).gives_risk
    return partial(_rising, by_rank=not gives_risk)


def _rising(score: Values, wrong: Mask, by_rank: bool) -> Calibration:
    """Higher always means riskier. A score that says nothing, or the opposite, gives about the rate of errors."""
    found = Calibration.fit(score, wrong, by_rank)
    if found.slope >= _LEAST_SLOPE:
        return found
    middle = 0.5 if by_rank else score.mean()
    return replace(found, slope=_LEAST_SLOPE, intercept=float(logit(wrong.mean()) - _LEAST_SLOPE * middle))


def best_method(run: Run) -> tuple[str, dict[int, str]]:
    """The method with the highest AUROC out of fold, and for each fold the one that has it on the other folds.

    One that was tried on only some of the answers is taken if there is no other.
    """
    judged, folds = compared_rows(run), fold_numbers(run)

    def best_on(rows: Mask) -> str | None:
        found = {name: _auroc(run, name, judged[name][0] & rows) for name in _candidates(run)}
        ranked = [name for name, value in found.items() if not np.isnan(value)]
        return max(ranked, key=lambda name: (not judged[name][1], found[name]), default=None)

    if not (best := best_on(labels(run).labelled)):
        raise MechuqError(
            f"{run.path} has no method to choose: that takes right and wrong answers, and more than controls."
        )
    return best, {fold: best_on(folds != fold) or best for fold in np.unique(folds[folds >= 0]).tolist()}


def clearly_better(run: Run, method: str) -> str | None:
    """A sentence on the method that leads this one most, if the paired 95% interval of its lead is above zero."""
    judged, leads = compared_rows(run), {}
    for name in _candidates(run):
        rows = judged[name][0] & judged[method][0]
        if (lead := _auroc(run, name, rows) - _auroc(run, method, rows)) > 0:
            leads[name] = lead
    for name in sorted(leads, key=leads.__getitem__, reverse=True):
        found = compare(run, name, method).set_index("metric").loc["auroc"]
        if found["low"] > 0:
            margin = "{difference:.2f} ({low:.2f} to {high:.2f})".format_map(found.to_dict())
            return f"{name} clearly beats {method} on these answers, by {margin} in AUROC: fit {name}, or {BEST}."
    return None


def _candidates(run: Run) -> list[str]:
    """Controls judge no answer, and another tool's scores cannot be had for a new one."""
    return [name for name, method in run.methods.items() if method.kind not in (*CONTROLS, EXTERNAL)]


def _auroc(run: Run, method: str, rows: np.ndarray) -> float:
    with suppress(Exception):  # too few labels, or whatever a user's probe raises
        if len(np.unique(wrong := labels(run).wrong[rows])) == 2:
            return auroc(wrong, raw_scores(run, method)[rows])
    return np.nan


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
