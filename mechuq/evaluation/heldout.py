"""Out-of-fold scores. Everything that is learnt, calibration included, is learnt without the fold it is used on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import QuantileTransformer
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from mechuq.data.segmenting import Offsets, sentence_spans, token_offsets
from mechuq.errors import MechuqError
from mechuq.probes import folds, probe_kind
from mechuq.probes.registry import KINDS, ProbeKind
from mechuq.probes.tokens import Marks
from mechuq.runs import Run

Values = Float[np.ndarray, " n"]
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
        marks: By row, all that a probe which marks tokens says.
    """

    score: Values
    risk: Values
    token_risk: list[np.ndarray | None] | None = None
    marks: dict[int, Marks] | None = None


class Labels(NamedTuple):
    """Which examples have a label, and which are wrong."""

    labelled: Mask
    wrong: Mask


def labels(run: Run) -> Labels:
    correct = run.table["correct"].to_numpy(dtype=float, na_value=np.nan)
    return Labels(~np.isnan(correct), correct == 0)


@dataclass(frozen=True, eq=False)
class Labelled:
    """A response with its tokens, and the spans that are wrong in it."""

    response: str
    tokens: Sequence[str]
    spans: Sequence[Sequence[int]]
    group: str = ""

    @cached_property
    def offsets(self) -> Offsets:
        return token_offsets(self.tokens, self.response)

    @cached_property
    def sentences(self) -> list[slice]:
        return sentence_spans(self.tokens)

    @cached_property
    def wrong_characters(self) -> Bool[np.ndarray, " character"]:
        return self.characters(self.spans)

    @cached_property
    def wrong_tokens(self) -> Bool[np.ndarray, " token"]:
        """By each one's last character, so that a space before it does not count."""
        return np.append(self.wrong_characters, False)[self.offsets[:, 1] - 1]

    def characters(self, spans: Sequence[Sequence[Any]]) -> Bool[np.ndarray, " character"]:
        inside = np.zeros(len(self.response), dtype=bool)
        for start, end, *_ in spans:
            inside[start:end] = True
        return inside


def labelled_spans(run: Run) -> dict[int, Labelled]:
    """By row, the answers whose data says which of their words are wrong."""

    def work() -> dict[int, Labelled]:
        rows = enumerate(run.answers[["response", "tokens", "spans", "group"]].itertuples(index=False))
        return {row: Labelled(*own) for row, own in rows if isinstance(own.spans, list) and own.tokens}

    return run.remember("spans", work)


def usable(run: Run, method: str) -> Mask:
    return labels(run).labelled & run.results(method)["scored"].to_numpy()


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
    numbers, wrong = fold_numbers(run), labels(run).wrong
    found = [(rows & (numbers != fold), rows & (numbers == fold)) for fold in np.unique(numbers[rows])]
    if not found or any(len(np.unique(wrong[train])) < 2 for train, _ in found):
        counts = f"{(rows & ~wrong).sum()} right and {(rows & wrong).sum()} wrong"
        raise MechuqError(f"Of the answers that it scored, {counts} are too few for every fold to learn from both.")
    return found


def out_of_fold(run: Run, rows: Mask, predict: Callable[[Mask, Mask], Values]) -> Values:
    """The scores that `predict(train, test)` gives on each of the run's folds, with NaN outside `rows`."""
    score = np.full(len(run), np.nan)
    for train, test in splits(run, rows):
        score[test] = predict(train, test)
    return score


def held_out(run: Run, method: str, columns: Sequence[int] | None = None) -> HeldOut:
    """A method's scores and risks on the run's folds. `columns` keeps only some of its features."""

    def work() -> HeldOut:
        if run.has_array(method):
            return _cross_validate(run, method, columns)
        score = raw_scores(run, method)
        return HeldOut(score, score if run.methods[method].probability else calibrated(run, score))

    return run.remember(("held out", method, registered_probe(run, method), columns and tuple(columns)), work)


def registered_probe(run: Run, method: str) -> ProbeKind | None:
    """Part of the key of whatever is remembered of a probe, since a notebook may register it anew."""
    return KINDS.get(run.methods[method].probe) if method in run.methods else None


def raw_scores(run: Run, method: str) -> Values:
    """As `held_out(...).score`, but a plain score needs no folds, so it has one however few the examples."""
    if run.has_array(method):
        return held_out(run, method).score
    return np.where(usable(run, method), run.results(method)["score"], np.nan)


@dataclass(frozen=True)
class Calibration:
    """Logistic regression on a score, or on its rank among the `knots`. It is plain numbers, for saving."""

    slope: float
    intercept: float
    knots: Float[np.ndarray, " knot"] | None = None
    ranks: Float[np.ndarray, " knot"] | None = None

    @classmethod
    def fit(cls, score: Values, wrong: Bool[np.ndarray, " n"], by_rank: bool = True) -> "Calibration":
        """Ranks suit any score but log-odds: a few huge perplexities would otherwise flatten the curve."""
        inputs, knots, ranks = score[:, None], None, None
        if by_rank:
            ranking = QuantileTransformer(n_quantiles=min(len(score), 1000), subsample=None).fit(inputs)
            knots = np.unique(ranking.quantiles_)
            inputs, ranks = ranking.transform(inputs), ranking.transform(knots[:, None])[:, 0]
        model = LogisticRegression(C=10).fit(inputs, wrong)
        return cls(float(model.coef_[0, 0]), float(model.intercept_[0]), knots, ranks)

    def __call__(self, score: Values) -> Values:
        inputs = score if self.knots is None or self.ranks is None else np.interp(score, self.knots, self.ranks)
        return expit(self.slope * inputs + self.intercept)


def calibrated(run: Run, score: Values, fit: Callable[[Values, Mask], Calibration] = Calibration.fit) -> Values:
    labelled, wrong = labels(run)
    rows = labelled & ~np.isnan(score)
    return out_of_fold(run, rows, lambda train, test: fit(score[train], wrong[train])(score[test]))


@dataclass(frozen=True)
class Task:
    """What a method's probe learns from in one run."""

    kind: ProbeKind
    seed: int
    features: np.ndarray
    target: np.ndarray
    wrong: Mask
    groups: np.ndarray
    options: dict[str, Any] = field(default_factory=dict)
    spans: dict[int, Labelled] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Run, method: str, columns: Sequence[int] | None = None) -> "Task":
        kind, wrong = probe_kind(run.methods[method].probe), labels(run).wrong
        features = kind.inputs(run.features(method))
        if kind.target and kind.target not in run.results(method):
            raise MechuqError(
                f"The {kind.name} probe learns from a note named {kind.target}, which {method} does not store."
            )
        target = run.results(method)[kind.target].to_numpy(dtype=float) if kind.target else wrong
        features = features if columns is None else features[:, columns]
        prepared = run.methods[method].prepared
        has_blocks = isinstance(prepared, dict) and columns is None
        options = {name: prepared[name] for name in kind.prepared if has_blocks and name in prepared}
        spans = labelled_spans(run) if kind.reads_sequences else {}
        return cls(kind, run.seed, features, target, wrong, run.table["group"].to_numpy(), options, spans)

    def fit(self, rows: Mask) -> Any:
        probe = self.kind.make(self.seed).set_params(**self.options)
        more: dict[str, Any] = {"groups": self.groups[rows]} if has_fit_parameter(probe, "groups") else {}
        if has_fit_parameter(probe, "spans"):
            more["spans"] = [
                self.spans[row].wrong_tokens if row in self.spans else None for row in np.flatnonzero(rows).tolist()
            ]
        probe.fit(self.features[rows], self.target[rows], **more)
        return probe

    def predict(self, train: Mask, test: Mask) -> Values:
        return self.fit(train).decision_function(self.features[test])


def _cross_validate(run: Run, method: str, columns: Sequence[int] | None) -> HeldOut:
    task, parts = Task.of(run, method, columns), splits(run, usable(run, method))
    workers = Parallel(n_jobs=-1 if len(run) >= _MANY_EXAMPLES or task.features.size >= _MANY_VALUES else 1)
    probes = workers(delayed(task.fit)(train) for train, _ in parts)
    by_token = None
    if task.kind.reads_sequences:
        by_token = list(task.features)
    elif columns is None and run.has_array(method, "token_features"):
        by_token = run.arrays(method, "token_features")

    score, risk = np.full((2, len(run)), np.nan)
    token_risk: list[np.ndarray | None] = [None] * len(run)
    marks: dict[int, Marks] = {}
    for probe, (_, test) in zip(probes, parts, strict=True):
        score[test] = probe.decision_function(task.features[test])
    for probe, (train, test) in zip(probes, parts, strict=True):
        to_chance, rows = _to_chance(task, probe, train, score), np.flatnonzero(test).tolist()
        risk[test] = to_chance(score[test])
        if hasattr(probe, "marks"):
            marks |= {row: probe.marks(task.features[row]) for row in rows}
        if by_token is not None:
            for row, scores in zip(rows, task.kind.token_scores(probe, [by_token[row] for row in rows]), strict=True):
                token_risk[row] = to_chance(scores)
    if task.kind.target:
        # It predicts its target and not error. It never sees a label, so its out-of-fold scores leak none.
        risk = calibrated(run, score)
    return HeldOut(score, risk, None if by_token is None else token_risk, marks or None)


def _to_chance(task: Task, probe: Any, train: Mask, out_of_fold: Values) -> Callable[[Values], Values]:
    """What turns the output of a probe that was fitted on these rows into a probability."""
    if task.kind.log_odds:
        return expit
    # Ours only picks a column. Any other may overfit, and be too sure on its own training answers.
    seen = probe.decision_function(task.features[train]) if task.kind.is_built_in else out_of_fold[train]
    return Calibration.fit(seen, task.wrong[train])
