"""Does a result hold on another dataset, or under another label rule?"""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import as_runs, by_model, compared_rows, run_names
from mechuq.evaluation.dud import DUD_KINDS, GRADIENTS
from mechuq.evaluation.heldout import Task, Values, labels, raw_scores, registered_probe, usable
from mechuq.evaluation.metrics import auroc
from mechuq.runs import Run

PAPERS_LABEL = "rouge_l:0.5"
LABEL_RULES = ("rouge_l:0.3", PAPERS_LABEL, "rouge_l:0.7", "exact_match", "match")
# The answers to these tasks are a letter or a page of reasoning, whose overlap with a reference says nothing.
_NOT_BY_WORDS = ("choice", "reasoning")
# Each label rule trains every probe again. So the slow ones are trained under the papers' rule alone, as the claims
# need, or under no other rule than the run's.
_UNDER_THE_PAPERS_RULE = (
    "combined",
    "linear_probe",
    "icr",
    "sep",
    "flue",
    "flue_tuned",
    "dud_answer",
    "dud_noising",
    "dud_noising_answer",
)
_UNDER_NO_OTHER = (*GRADIENTS, "token_probe", "question_only", "fused", "lap_eigvals", "lookback_lens", "harp")


def transfer(runs: Iterable[Run], methods: Sequence[str] | None = None, progress: bool = True) -> pd.DataFrame:
    """The AUROC of each probe, trained on one run and tested on another. The diagonal is cross-validated.

    The runs must be of one model. Questions, contexts and groups that the test run has are left out of the
    training. FLUE's probe goes with each run's own block of layers.
    """
    found = as_runs(runs)
    if len(found) < 2 or len(by_model(found)) > 1:
        raise MechuqError("Transfer needs two or more runs of the same model.")
    trained = [name for name in found[0].methods if found[0].has_array(name) and _alike(found, name)]
    for name in methods or ():
        if name not in trained:
            raise MechuqError(f"{name} is not a trained method with the same settings in all of these runs.")
    named, table = list(zip(run_names(found), found, strict=True)), []
    trainable = [name for name in trained if registered_probe(found[0], name)]
    work = list(product(methods or trainable, named, named))
    for method, (train_name, train), (test_name, test) in tqdm(work, "Transfer", delay=2, disable=not progress):
        table.append((method, train_name, test_name, *_carried(train, test, method)))
    return pd.DataFrame(table, columns=["method", "train", "test", "n_train", "n", "auroc"])


def transfer_pair(train: Run, test: Run) -> pd.DataFrame:
    """One cell of `transfer`, for each probe that the two runs have in common."""
    methods = [name for name in train.methods if _alike([train, test], name) and registered_probe(train, name)]
    table = [(method, *_carried(train, test, method)) for method in methods]
    return pd.DataFrame(table, columns=["method", "n_train", "n", "auroc"])


def _carried(train: Run, test: Run, method: str) -> tuple[int, int, float]:
    rows = compared_rows(test)[method][0]
    if train is test:
        value = _auroc(test, method, rows)
    else:
        scores = transferred_scores(train, test, method)
        value = np.nan if scores is None else auroc(labels(test).wrong[rows], scores[rows])
    return _trainable(train, test, method).sum(), rows.sum(), value


def _trainable(train: Run, test: Run, method: str) -> np.ndarray:
    """Group names are compared only within one dataset, since two files may both number theirs from 1."""
    columns = ["question", "context", "group"] if train.dataset == test.dataset else ["question", "context"]
    shared = np.any([train.answers[name].isin(test.answers[name].dropna()) for name in columns], axis=0)
    return usable(train, method) & (train is test or ~shared)


def _alike(runs: Sequence[Run], method: str) -> bool:
    if not all(method in run.methods and run.has_array(method) for run in runs):
        return False
    first, *others = (_description(run, method) for run in runs)
    return all(other == first for other in others)


def _description(run: Run, method: str) -> object:
    stored = run.methods[method]
    if stored.is_fused:
        return [(part.kind, part.settings) for part in stored.parts]
    return stored.kind, stored.settings, stored.probe


def transferred_scores(train: Run, test: Run, method: str) -> Values | None:
    """Those of a probe trained on one run, for the other's table. None if there is nothing to train it on."""
    if not _alike([train, test], method):
        return None
    allowed, rows = _trainable(train, test, method), compared_rows(test)[method][0]
    if len(np.unique(labels(train).wrong[allowed])) < 2 or not rows.any():
        return None
    key = ("probe", method, registered_probe(train, method), allowed.tobytes())
    probe = train.remember(key, lambda: Task.of(train, method).fit(allowed))
    scores = np.full(len(test), np.nan)
    scores[rows] = probe.decision_function(Task.of(test, method).features[rows])
    return scores


def label_rules(
    run: Run, rules: Sequence[str] | None = None, methods: Sequence[str] | None = None, progress: bool = True
) -> pd.DataFrame:
    """Each method's AUROC under other labels, with its probe trained anew: by default, all that suit the run."""
    table = []
    for rule in tqdm(dict.fromkeys(rules or suitable_labels(run)), "Label rules", delay=2, disable=not progress):
        other = run.relabel(rule)
        judged = compared_rows(other)
        for method in methods or run.methods:
            other.results(method)  # refuses an unknown name
            rows, subset = judged[method]
            counts = {"n": rows.sum(), "n_wrong": labels(other).wrong[rows].sum(), "subset": subset}
            table.append({"label": rule, "method": method, **counts, "auroc": _auroc(other, method, rows)})
    return pd.DataFrame(table, columns=["label", "method", "n", "n_wrong", "subset", "auroc"])


def quick_label_rules(run: Run) -> pd.DataFrame:
    """As `label_rules`, without training the slow probes under every rule."""
    rules, table = dict.fromkeys(suitable_labels(run)), []
    # Of several methods of one kind, such as the levels of a noise trial, the first stands for all.
    never = [*run.of_kind(*_UNDER_NO_OTHER), *(name for kind in DUD_KINDS for name in run.of_kind(kind)[1:])]
    for rule in rules:
        is_own = run.relabel(rule).table["correct"].equals(run.table["correct"])  # whose probes are trained already
        spared = [] if is_own else never if rule == PAPERS_LABEL else [*never, *run.of_kind(*_UNDER_THE_PAPERS_RULE)]
        methods = [name for name in run.methods if name not in spared]
        table.append(label_rules(run, [rule], methods, progress=False))
    return pd.concat(table)


def suitable_labels(run: Run) -> list[str]:
    """The rules that compare words, where they make sense, the examples' own if they share one, and all stored."""
    answers = run.answers
    by_words = not (answers["task"].isin(_NOT_BY_WORDS).any() or answers["choices"].notna().any())
    own = answers["label_rule"].replace("rouge_l", PAPERS_LABEL).unique().tolist()
    return [*(LABEL_RULES if by_words else ["match"]), *(own if len(own) == 1 else ()), *run.stored_labels()]


def _auroc(run: Run, method: str, rows: np.ndarray) -> float:
    try:
        return auroc(labels(run).wrong[rows], raw_scores(run, method)[rows])
    except MechuqError:  # too few of one class, which the table's counts show
        return np.nan
