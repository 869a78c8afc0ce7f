"""The detector and its controls on held-out sources, set by set. The numbers go to training/results/."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import typer

from mechuq.detector.readers import UNGROUNDED_WINDOW
from mechuq.evaluation.metrics import auroc, ece
from mechuq.evaluation.span_metrics import span_metrics
from mechuq.methods.source import WORDS
from mechuq.probes.tokens import Marks
from training.edits import DATASET as EDITS
from training.folds import by_fold, fit, load, marks, untrained
from training.readings import WORK, every_item
from training.sets import CHOSEN_QA, QA, RAGTRUTH

RESULTS = Path(__file__).with_name("results")
DETECTOR, LEFT_OUT = "the detector", "its dataset left out"
ALL_QA = "QA, both"
# The edits are made from RAGTruth, and the last two may share sources.
APART = [("RAGTruth", EDITS), ("SummEdits",), ("DeFacto",), ("Quintd", "D2T-Eval")]
RARE = 0.05  # of the answers are wrong in a good system's log
_ENTAILMENT = 0  # the column of the verdicts that has the chance that the claim is entailed


def save(table, name):
    RESULTS.mkdir(exist_ok=True)
    pd.DataFrame(table).round(3).to_csv(RESULTS / f"{name}.csv", index=False)


def by_task(cases):
    tasks = defaultdict(list)
    for case in cases:
        item = case.item
        wholes = [ALL_QA] if item.task in (QA, CHOSEN_QA) else [item.dataset] * (item.dataset == "SummEdits")
        for task in [item.task, *wholes]:
            tasks[task].append(case)
    return sorted(tasks.items())


def measured(name, found, resamples=1000):
    for task, own in by_task(found):
        wrong, risk = np.array([(bool(case.labelled.spans), found[case].answer) for case in own]).T
        row = {"method": name, "task": task, "n": len(own), "wrong": int(wrong.sum())}
        row |= span_metrics([case.labelled for case in own], [found[case] for case in own], resamples=resamples)
        row["within_writer_auroc"] = within(np.array([case.response.writer for case in own]), wrong, risk)
        if name in (DETECTOR, LEFT_OUT):
            sentences = [case.labelled.wrong_tokens[span].any() for case in own for span in case.labelled.sentences]
            row["response_ece"] = ece(wrong, risk)
            row["sentence_ece"] = ece(sentences, np.concatenate([found[case].sentences for case in own]))
        yield row


def within(writers, wrong, risk):
    """The AUROC over pairs of responses by one model."""
    own = [writers == writer for writer in np.unique(writers)]
    pairs = [wrong[rows].sum() * (1 - wrong[rows]).sum() for rows in own]
    scores = [auroc(wrong[rows], risk[rows]) if count else 0 for rows, count in zip(own, pairs, strict=True)]
    return np.average(scores, weights=pairs) if any(pairs) else np.nan


def when_rare(found):
    """Each right answer counts so many times that one answer in twenty is wrong."""
    for task, own in by_task(case for case in found if case.item.task in RAGTRUTH):
        wrong, risk = np.array([(bool(case.labelled.spans), found[case].answer) for case in own]).T
        weights = np.where(wrong, RARE / wrong.sum(), (1 - RARE) / (1 - wrong).sum())
        bins, flagged = (10 * risk).astype(int), risk >= 0.5
        yield {
            "task": task,
            "mean_risk": weights @ risk,
            "ece": abs(np.bincount(bins, weights * (risk - wrong))).sum(),
            "flagged": weights @ flagged,
            "precision": weights @ (flagged * wrong) / (weights @ flagged),
            "recall": weights @ (flagged * wrong) / RARE,
        }


def kinds(detectors, cases):
    """Of the spans that people marked, how many of each kind are called so."""
    for task, own in by_task(case for case in cases if case.item.task in RAGTRUTH):
        odds = [(detectors[case.fold].contradicted(case.features), case.kinds) for case in own]
        said, truth = np.array([(each[span].sum() > 0, kind) for each, spans in odds for span, kind in spans]).T
        yield {
            "task": task,
            "contradicted": truth.sum(),
            "called_contradicted": said[truth].mean(),
            "not_in_source": (~truth).sum(),
            "called_not_in_source": (~said[~truth]).mean(),
        }


def of_the_response(score):
    """A control that knows nothing of the words."""
    return lambda case: Marks(score(case), np.zeros(len(case.labelled.sentences)), np.zeros(len(case.judged)), 1)


def by_writer(train):
    labels = defaultdict(lambda: [0.5])
    for case in train:
        labels[case.item.task, case.response.writer].append(bool(case.labelled.spans))
    return of_the_response(lambda case: np.mean(labels[case.item.task, case.response.writer]))


CONTROLS = {
    "length": lambda train: of_the_response(lambda case: len(case.judged)),
    "the model that wrote it": by_writer,
    "word overlap": untrained(lambda case: case.block("words")[:, WORDS.index("new_content")], UNGROUNDED_WINDOW),
    "the NLI model's verdict": untrained(lambda case: 1 - case.block("verdicts")[:, _ENTAILMENT].astype(float)),
}


def out_of_fold(predictors, cases):
    return {case: predictors[case.fold](case) for case in cases}


def held_out(cases):
    tested, detectors = [case for case in cases if not case.item.is_development], by_fold(fit, cases)
    found = out_of_fold([partial(marks, detector) for detector in detectors], tested)
    save(table := [*measured(DETECTOR, found)], "held-out")
    save(when_rare(found), "rare-errors")
    save(kinds(detectors, tested), "kinds")
    for datasets in APART:
        others = fit([case for case in cases if case.item.dataset not in datasets])
        table += measured(LEFT_OUT, {case: marks(others, case) for case in tested if case.item.dataset in datasets})
    for name, learn in CONTROLS.items():
        table += measured(name, out_of_fold(by_fold(learn, cases), tested), resamples=200)
    save(table, "held-out")


def development(cases):
    """What each block of features adds."""
    table = []
    for block in list(cases[0].columns)[1:]:
        predictors = [partial(marks, detector) for detector in by_fold(partial(fit, last=block), cases)]
        table += measured(f"blocks up to {block}", out_of_fold(predictors, cases), resamples=200)
    save(table, "development")


def main(data: str, work: str = WORK):
    """The choice of features, on the development sources. `training.ship` scores the others."""
    development(load([item for item in every_item(data) if item.is_development], work))


if __name__ == "__main__":
    typer.run(main)
