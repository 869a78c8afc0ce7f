"""From what a method gives for an answer to a calibrated risk."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import logit

from mechuq.evaluation.calibration import Calibration
from mechuq.evaluation.comparison import Bootstrap
from mechuq.evaluation.heldout import Mask, Task, Values, calibrated, held_out, probe_input, usable
from mechuq.probes import make_probe
from mechuq.store import Run

_LEAST_RISK, _LEAST_SLOPE = 1e-6, 0.01
Tokens = Float[np.ndarray, "token ..."]


@dataclass(frozen=True)
class Scorer:
    """A fitted probe, where the method has features, and a calibration of its output or of the plain score."""

    probe_name: str | None
    probe: Any
    calibration: Calibration

    @classmethod
    def fit(cls, run: Run, method: str) -> tuple["Scorer", dict[str, float]]:
        """The probe learns from all labels, and the calibration from out-of-fold scores, which the metrics judge."""
        rows, score = usable(run, method), held_out(run, method).score
        name = run.methods[method].probe if run.has_array(method) else None
        calibrate = partial(_rising, by_rank=name in (None, "signed_column", "sep"))
        wrong = ~run.table["correct"][rows].to_numpy(dtype=bool)
        metrics = Bootstrap.of(run, rows, score, calibrated(run, score, calibrate)).named()
        scorer = cls(name, name and Task.of(run, method).fit(rows), calibrate(score[rows], wrong))
        return scorer, {"n": int(rows.sum()), "n_wrong": int(wrong.sum()), **metrics}

    def risk(self, inputs: Sequence[Any]) -> Values:
        """Of each answer, from its features or else its plain score."""
        if self.probe_name is None or not len(inputs):
            return self.calibrate(np.asarray(inputs, dtype=float))
        features = inputs if self.is_causal else probe_input(self.probe_name, np.stack(inputs))
        return self.calibrate(self.probe.decision_function(features))

    def token_risk(self, tokens: Tokens) -> Values:
        return self.calibrate(self.probe.token_log_odds([tokens])[0]) if self.is_causal else self.risk(list(tokens))

    def span_risk(self, tokens: Tokens, spans: Sequence[slice]) -> Values:
        """Each span is scored as if it were the whole answer, whose features are the mean of its tokens'."""
        return self.risk([tokens[span] if self.is_causal else tokens[span].mean(0) for span in spans])

    def calibrate(self, score: Values) -> Values:
        return self.calibration(score).clip(_LEAST_RISK, 1 - _LEAST_RISK)

    @property
    def is_causal(self) -> bool:
        """Whether the probe reads the features of the tokens in order."""
        return self.probe_name == "transition"

    def to_dict(self) -> dict[str, Any]:
        # A schedule serves only to train.
        state = self.probe and {key: value for key, value in vars(self.probe).items() if key != "schedule"}
        return {"probe_name": self.probe_name, "probe": state, "calibration": asdict(self.calibration)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Scorer":
        if probe := stored["probe_name"] and make_probe(stored["probe_name"]):
            vars(probe).update(stored["probe"])
        return cls(stored["probe_name"], probe, Calibration(**stored["calibration"]))


def _rising(score: Values, wrong: Mask, by_rank: bool) -> Calibration:
    """Higher always means riskier. A score that says nothing, or the opposite, gives about the rate of errors."""
    found = Calibration.fit(score, wrong, by_rank)
    if found.slope >= _LEAST_SLOPE:
        return found
    middle = 0.5 if by_rank else score.mean()
    return replace(found, slope=_LEAST_SLOPE, intercept=float(logit(wrong.mean()) - _LEAST_SLOPE * middle))
