"""Out-of-fold scores. Everything that is learnt, calibration included, is learnt without the fold it is used on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from scipy.special import expit
from sklearn.utils.parallel import Parallel, delayed

from mechuq.errors import MechuqError
from mechuq.evaluation.calibration import Calibration, Values
from mechuq.probes import folds, make_probe
from mechuq.store import Run

Mask = Bool[np.ndarray, " n"]

# With fewer examples and feature values than these, starting worker processes takes longer than the fits.
_MANY_EXAMPLES, _MANY_VALUES = 2000, 500_000


@dataclass(frozen=True)
class HeldOut:
    """In the table's order, with NaN where there is no value.

    Attributes:
        score: The raw score, or the probe's out-of-fold one. AUROC and PRR use it.
        risk: The chance of a wrong answer. ECE uses it.
        token_risk: For each answer, the probe's output at every token, where the method allows.
    """

    score: Values
    risk: Values
    token_risk: list[np.ndarray | None] | None = None


def labels(run: Run) -> tuple[Mask, Mask]:
    """Which examples are labelled, and which are wrong."""
    correct = run.table["correct"].astype("boolean")
    return correct.notna().to_numpy(), (~correct).fillna(False).to_numpy(dtype=bool)


def usable(run: Run, method: str) -> Mask:
    return labels(run)[0] & run.results(method)["scored"].to_numpy()


def fold_numbers(run: Run) -> Int[np.ndarray, " n"]:
    """Five stratified folds that keep groups together, the same for every method. Unlabelled examples get -1."""

    def split() -> Int[np.ndarray, " n"]:
        labelled, wrong = labels(run)
        numbers = np.full(len(run), -1)
        numbers[labelled] = folds(wrong[labelled], run.table["group"].to_numpy()[labelled], run.seed)
        return numbers

    return run.remember("folds", split)


def splits(run: Run, rows: Mask) -> list[tuple[Mask, Mask]]:
    """The run's folds, narrowed to some rows, as pairs of training and test rows."""
    numbers, wrong = fold_numbers(run), labels(run)[1]
    found = [(rows & (numbers != fold), rows & (numbers == fold)) for fold in np.unique(numbers[rows])]
    if not found or any(len(np.unique(wrong[train])) < 2 for train, _ in found):
        counts = f"{(rows & ~wrong).sum()} right and {(rows & wrong).sum()} wrong"
        raise MechuqError(f"Of the answers that it scored, {counts} are too few for every fold to learn from both.")
    return found


def held_out(run: Run, method: str, columns: Sequence[int] | None = None) -> HeldOut:
    """A method's scores and risks on the run's folds. `columns` keeps only some of its features."""

    def work() -> HeldOut:
        if run.has_array(method):
            return _cross_validate(run, method, columns)
        score = raw_scores(run, method)
        return HeldOut(score, score if run.methods[method].probability else calibrated(run, score))

    return run.remember(("held out", method, columns and tuple(columns)), work)


def raw_scores(run: Run, method: str) -> Values:
    """As `held_out(...).score`, but a plain score needs no folds, so it has one however few the examples."""
    if run.has_array(method):
        return held_out(run, method).score
    return np.where(usable(run, method), run.results(method)["score"], np.nan)


def calibrated(run: Run, score: Values, fit: Callable[[Values, Mask], Calibration] = Calibration.fit) -> Values:
    risk, wrong = np.full(len(run), np.nan), labels(run)[1]
    for train, test in splits(run, labels(run)[0] & ~np.isnan(score)):
        risk[test] = fit(score[train], wrong[train])(score[test])
    return risk


def probe_input(probe: str, features: np.ndarray) -> np.ndarray:
    """Features, [N, ...], in the shape that a probe takes."""
    is_flat = probe in ("mlp", "icr", "saplma", "fused") or (probe == "linear" and features.ndim > 3)
    return features.reshape(len(features), -1) if is_flat else features


@dataclass(frozen=True)
class Task:
    """What a method's probe learns from in one run."""

    probe: str
    seed: int
    features: np.ndarray
    target: np.ndarray
    wrong: Mask
    groups: np.ndarray
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, method: str, columns: Sequence[int] | None = None) -> "Task":
        probe, wrong = run.methods[method].probe, labels(run)[1]
        features = probe_input(probe, run.features(method))
        if probe == "sep" and "target" not in run.results(method):
            raise MechuqError(f"The sep probe learns from a note named target, which {method} does not store.")
        target = run.results(method)["target"].to_numpy(dtype=float) if probe == "sep" else wrong
        features = features if columns is None else features[:, columns]
        has_blocks = run.methods[method].fuses and columns is None
        options = {"starts": run.methods[method].prepared["starts"]} if has_blocks else {}
        return cls(probe, run.seed, features, target, wrong, run.table["group"].to_numpy(), options)

    def fit(self, rows: Mask) -> Any:
        probe = make_probe(self.probe, self.seed).set_params(**self.options)
        return probe.fit(self.features[rows], self.target[rows], groups=self.groups[rows])


def _cross_validate(run: Run, method: str, columns: Sequence[int] | None) -> HeldOut:
    task, parts = Task.of(run, method, columns), splits(run, usable(run, method))
    workers = Parallel(n_jobs=-1 if len(run) >= _MANY_EXAMPLES or task.features.size >= _MANY_VALUES else 1)
    probes = workers(delayed(task.fit)(train) for train, _ in parts)
    by_token = None
    if task.probe == "transition":
        by_token = list(task.features)
    elif columns is None and run.has_array(method, "token_features"):
        by_token = run.arrays(method, "token_features")

    score, risk = np.full((2, len(run)), np.nan)
    token_risk: list[np.ndarray | None] = [None] * len(run)
    for probe, (train, test) in zip(probes, parts, strict=True):
        score[test] = probe.decision_function(task.features[test])
        if task.probe == "signed_column":  # it gives no log-odds
            risk[test] = Calibration.fit(probe.decision_function(task.features[train]), task.wrong[train])(score[test])
        else:
            risk[test] = expit(score[test])
        if by_token is not None:
            rows = np.flatnonzero(test)
            for row, values in zip(rows, _token_risk(probe, [by_token[row] for row in rows]), strict=True):
                token_risk[row] = values
    if task.probe == "sep":
        # It predicts high entropy and not error. It never sees a label, so its out-of-fold scores leak none.
        risk = calibrated(run, score)
    return HeldOut(score, risk, None if by_token is None else token_risk)


def _token_risk(probe: Any, answers: Sequence[Any]) -> list[np.ndarray]:
    if hasattr(probe, "token_risk"):
        return probe.token_risk(answers)
    tokens = np.concatenate(answers)
    risk = expit(probe.decision_function(tokens)) if len(tokens) else np.zeros(0)
    return np.split(risk, np.cumsum([len(answer) for answer in answers])[:-1])
