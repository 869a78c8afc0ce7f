"""Scoring new answers: fit on a run, save, load, score, stream and abstain. Fitting needs no language model."""

from mechuq.detector.abstention import Abstention
from mechuq.detector.detector import Detector, Step
from mechuq.detector.verdict import Verdict

__all__ = ["Abstention", "Detector", "Step", "Verdict"]
