"""DUD's variants side by side: its directions, and where and how strong its noise is."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import bootstrap, compared_rows, paired_aurocs
from mechuq.evaluation.dud import (
    DUD_KINDS,
    GRADIENTS,
    NOISING,
    direction,
    dud_method,
    layer_auroc,
    noise_ratio,
    papers_layers,
    profiles_of,
)
from mechuq.evaluation.heldout import Mask, Task, Values, labels, out_of_fold, raw_scores, registered_probe, usable
from mechuq.evaluation.intervals import estimate, interval, with_intervals
from mechuq.evaluation.metrics import auroc
from mechuq.runs import Run

DIVIDED, UNDIVIDED, TOTAL_EFFECT = "divided by the total effect", "not divided", "total effect alone"
_SHAPE = ("negative_share", "early_valley", "late_valley", "gap")
# Among the paper's 32 layers: attention's valley, the layers between, and the MLP's valley (its appendix A).
_EARLY, _BETWEEN, _LATE = (0, 5), (6, 19), (20, 28)


def dud_variants(run: Run, resamples: int = 1000) -> pd.DataFrame:
    """A row per DUD of the run, with what the paper says of its own. Intervals are 95%.

    - `negative_share` is that of all scores, which the paper has mostly negative.
    - `early_valley` is attention's mean score in the paper's layers 0 to 5 minus that in 6 to 19, and `late_valley`
      the MLP's in 20 to 28 minus that in 6 to 19. A valley is below 0.
    - `gap` is `mean_wrong` minus `mean_right`. The paper's wrong answers lie two or three times as deep.
    - `best_auroc` is that of the best site alone, beside the range that chance gives it. `auroc` is the probe's.
    """
    dud_method(run, None)  # refuses a run without one
    table = []
    for method in run.of_kind(*DUD_KINDS):
        sites = layer_auroc(run, method)
        best = sites.loc[sites["auroc"].idxmax()]
        probe = bootstrap(run, method, compared_rows(run)[method][0], resamples).named()
        table.append(
            {"method": method, **_variant(run, method), "direction": direction(run, method)}
            | {"noise_ratio": noise_ratio(run, method), **_shape(run, method, resamples)}
            | {f"best_{name}": best[name] for name in ("module", "layer", "auroc")}
            | {name: best[name] for name in ("chance_low", "chance_high")}
            | {name: probe[name] for name in ("auroc", "auroc_low", "auroc_high")}
        )
    return pd.DataFrame(table)


def _shape(run: Run, method: str, resamples: int) -> dict[str, Any]:
    rows = usable(run, method) & ~run.table["empty"].to_numpy()
    scores, wrong = profiles_of(run, method)[rows], labels(run).wrong[rows]
    if wrong.all() or not wrong.any():
        raise MechuqError(f"{method} has not scored both right and wrong answers that are not empty.")
    early, between, late = (
        scores[..., papers_layers(*ends, run.n_layers)].mean(2) for ends in (_EARLY, _BETWEEN, _LATE)
    )
    by_answer = np.stack([(scores < 0).mean((1, 2)), (early - between)[:, 0], (late - between)[:, 1]], axis=1)
    depth = scores.mean((1, 2))

    def measures(chosen: Int[np.ndarray, " rows"]) -> list[float]:
        own, is_wrong = depth[chosen], wrong[chosen]
        gap = own[is_wrong].mean() - own[~is_wrong].mean() if 0 < is_wrong.sum() < len(chosen) else np.nan
        return [*by_answer[chosen].mean(0), gap]

    values, draws = estimate(measures, run.table["group"].to_numpy()[rows], run.seed, resamples)
    means = {"mean_right": float(depth[~wrong].mean()), "mean_wrong": float(depth[wrong].mean())}
    return {"n": len(scores)} | with_intervals(_SHAPE, values, map(interval, draws.T)) | means


def noise_trial(run: Run, resamples: int = 1000) -> pd.DataFrame:
    """AUROC against noise, for each `kind` of DUD and `span` with several levels of it. A row per level and features.

    The `features` are DUD's scores, which are divided by the total effect; the probability that each patch gives or
    takes, not divided, read by the same probe; and the total effect alone, with its sign chosen on the training fold.
    The gradients never divide. `difference`, `low` and `high` are the paired change from the method's own features.
    """
    if not (methods := noise_methods(run)):
        raise MechuqError(f"{run.path} does not hold one kind of DUD at two or more levels of noise.")
    judged, table = compared_rows(run), []
    for method in methods:
        if run.methods[method].kind in GRADIENTS:
            scores = {UNDIVIDED: raw_scores(run, method)}
        else:
            key = ("undivided", method, registered_probe(run, method))
            scores = {DIVIDED: raw_scores(run, method), UNDIVIDED: run.remember(key, partial(_undivided, run, method))}
        scores[TOTAL_EFFECT] = _total_effect(run, method)
        found = paired_aurocs(run, judged[method][0], list(scores.values()), resamples)
        table.append(
            found.assign(
                method=method, noise_ratio=noise_ratio(run, method), features=list(scores), **_variant(run, method)
            )
        )
    return pd.concat(table).set_index(["method", "noise_ratio", "features"]).reset_index()


def noise_methods(run: Run) -> list[str]:
    """For each kind of DUD and span that has several levels of noise, a method for each level, the weakest first."""
    trials: dict[tuple[str, ...], dict[float, str]] = {}
    for name in run.of_kind(*DUD_KINDS):
        trials.setdefault(tuple(_variant(run, name).values()), {}).setdefault(noise_ratio(run, name), name)
    return [levels[ratio] for levels in trials.values() if len(levels) > 1 for ratio in sorted(levels)]


def _variant(run: Run, method: str) -> dict[str, str]:
    stored = run.methods[method]
    return {"kind": stored.kind, "span": stored.settings.get("span", "query")}


def _undivided(run: Run, method: str) -> Values:
    task = Task.of(run, method)
    given_back = np.full_like(task.features, np.nan)
    pairs = zip(run.arrays(method, "p_restored"), run.arrays(method, "p_corrupt"), strict=True)
    for row, (restored, corrupt) in enumerate(pairs):
        if restored is not None and corrupt is not None:
            given_back[row] = (restored - corrupt).sum(-1).flatten() / max(1, len(corrupt))
    if run.methods[method].kind in NOISING:  # its passes start from the clean one
        given_back -= run.results(method)["total_effect"].to_numpy(dtype=float)[:, None]
    return out_of_fold(run, usable(run, method), replace(task, features=given_back).predict)


def _total_effect(run: Run, method: str) -> Values:
    effect, wrong = run.results(method)["total_effect"].to_numpy(dtype=float), labels(run).wrong

    def predict(train: Mask, test: Mask) -> Values:
        return effect[test] if auroc(wrong[train], effect[train]) >= 0.5 else -effect[test]

    return out_of_fold(run, usable(run, method), predict)
