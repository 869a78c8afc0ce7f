"""A detector's scores for all the answers of a run, from their stored features."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mechuq.detector.scorer import Scorer
from mechuq.runs import Run

if TYPE_CHECKING:
    from mechuq.detector.detector import Detector

SCORE_COLUMNS = ["id", "question", "answer", "risk", "keep", "quadrant", "warnings", "error"]


def stored_inputs(scorer: Scorer, run: Run, method: str) -> list[Any]:
    """What the scorer takes for each example, or None."""
    if scorer.probe_name:
        return run.arrays(method, "features") if run.has_array(method) else [None] * len(run)
    return [None if np.isnan(score) else score for score in run.results(method)["score"]]


def score_table(detector: "Detector", run: Run, method: str) -> pd.DataFrame:
    inputs, examples = stored_inputs(detector.scorer, run, method), {example.id: example for example in run.examples()}
    scored = run.answers[[value is not None for value in inputs]]
    inputs = [value for value in inputs if value is not None]
    found = pd.DataFrame({"risk": detector.scorer.risk(inputs)}, scored.index)
    found["warnings"] = [
        " ".join(detector.lengths.warnings(examples[row.id], len(row.tokens), bool(row.truncated), row.shortened))
        for row in scored.itertuples()
    ]
    if profile := detector.profile:
        found["quadrant"] = pd.Series(map(profile.quadrant, inputs), scored.index).mask(scored["answer"] == "")
    table = run.answers.join(found)
    table["error"] = table["error"].combine_first(run.results(method)["error"])
    if detector.abstention:
        table["keep"] = detector.abstention.keeps(table["risk"].to_numpy())
    return table[[column for column in SCORE_COLUMNS if column in table]]
