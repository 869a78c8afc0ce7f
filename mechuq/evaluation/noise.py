"""Does DUD need stronger noise, and does dividing by the total effect throw its signal away?"""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import compared_rows
from mechuq.evaluation.heldout import Mask, Task, Values, labels, raw_scores, registered_probe, usable
from mechuq.evaluation.metrics import auroc
from mechuq.evaluation.paired import out_of_fold, paired_aurocs
from mechuq.evaluation.profiles import DUD_KINDS
from mechuq.runs import Run

DIVIDED, UNDIVIDED, TOTAL_EFFECT = "divided by the total effect", "not divided", "total effect alone"


def noise_trial(run: Run, resamples: int = 1000) -> pd.DataFrame:
    """AUROC against noise, for a run that holds one kind of DUD at several levels of it. A row per level and features.

    The `features` are DUD's scores, which are divided by the total effect; the probability that each restoration gives
    back, not divided, read by the same probe; and the total effect alone, with its sign chosen on the training fold.
    `dud_gradient` never divides. `difference`, `low` and `high` are the paired change from the method's own features.
    """
    if not (methods := noise_methods(run)):
        raise MechuqError(f"{run.path} does not hold one kind of DUD at two or more levels of noise.")
    judged, table = compared_rows(run), []
    for method in methods:
        if run.methods[method].kind == "dud_gradient":
            scores = {UNDIVIDED: raw_scores(run, method)}
        else:
            key = ("undivided", method, registered_probe(run, method))
            scores = {DIVIDED: raw_scores(run, method), UNDIVIDED: run.remember(key, partial(_undivided, run, method))}
        scores[TOTAL_EFFECT] = _total_effect(run, method)
        found = paired_aurocs(run, judged[method][0], list(scores.values()), resamples)
        table.append(found.assign(method=method, noise_ratio=_ratio(run, method), features=list(scores)))
    return pd.concat(table).set_index(["method", "noise_ratio", "features"]).reset_index()


def noise_methods(run: Run) -> list[str]:
    """Of the most exact kind of DUD that has several levels of noise, a method for each, the weakest first."""
    for kind in DUD_KINDS:
        if len(by_ratio := {_ratio(run, name): name for name in reversed(run.of_kind(kind))}) > 1:
            return [by_ratio[ratio] for ratio in sorted(by_ratio)]
    return []


def _ratio(run: Run, method: str) -> float:
    return float(run.methods[method].prepared["noise_ratio"])


def _undivided(run: Run, method: str) -> Values:
    task = Task.of(run, method)
    given_back = np.full_like(task.features, np.nan)
    pairs = zip(run.arrays(method, "p_restored"), run.arrays(method, "p_corrupt"), strict=True)
    for row, (restored, corrupt) in enumerate(pairs):
        if restored is not None and corrupt is not None:
            given_back[row] = (restored - corrupt).sum(-1).flatten() / max(1, len(corrupt))
    task = replace(task, features=given_back)
    return out_of_fold(
        run, usable(run, method), lambda train, test: task.fit(train).decision_function(given_back[test])
    )


def _total_effect(run: Run, method: str) -> Values:
    effect, wrong = run.results(method)["total_effect"].to_numpy(dtype=float), labels(run).wrong

    def predict(train: Mask, test: Mask) -> Values:
        return effect[test] if auroc(wrong[train], effect[train]) >= 0.5 else -effect[test]

    return out_of_fold(run, usable(run, method), predict)
