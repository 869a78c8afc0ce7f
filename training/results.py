"""The detector and its controls on held-out sources, task by task. The numbers go to training/results/."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import typer

from mechuq.detector.checking import UNGROUNDED_WINDOW
from mechuq.evaluation.metrics import auroc, ece
from mechuq.evaluation.span_metrics import span_metrics
from mechuq.methods.source import WORDS
from mechuq.probes.tokens import Marks
from training.folds import load, out_of_fold, plain, probe
from training.readings import READER, SMALLER, is_development

RESULTS = Path(__file__).with_name("results")
TASKS = ("QA", "Summaries", "Data-to-text")
DETECTOR = "the detector"


def save(table, name):
    RESULTS.mkdir(exist_ok=True)
    pd.DataFrame(table).round(3).to_csv(RESULTS / f"{name}.csv", index=False)


def measured(name, found):
    for task in TASKS:
        own = [one for one in found if one.task == task]
        wrong, risk = np.array([(bool(one.example.spans), found[one].answer) for one in own]).T
        row = {"method": name, "task": task, "n": len(own), "wrong": int(wrong.sum())}
        row |= span_metrics([one.labelled for one in own], [found[one] for one in own])
        row["within_writer_auroc"] = within(np.array([one.example.writer for one in own]), wrong, risk)
        if name == DETECTOR:
            sentences = [one.labelled.wrong_tokens[span].any() for one in own for span in one.labelled.sentences]
            row["response_ece"] = ece(wrong, risk)
            row["sentence_ece"] = ece(sentences, np.concatenate([found[one].sentences for one in own]))
        print(name, task, *(f"{key} {row[key]:.3f}" for key in row if key.endswith(("auroc", "f1", "ece"))), flush=True)
        yield row


def within(writers, wrong, risk):
    """The AUROC over pairs of responses by one model."""
    own = [writers == writer for writer in np.unique(writers)]
    scores = [(auroc(wrong[rows], risk[rows]), wrong[rows].sum() * (1 - wrong[rows]).sum()) for rows in own]
    return sum(score * pairs for score, pairs in scores if pairs) / sum(pairs for _, pairs in scores)


def of_the_response(score):
    """A control that knows nothing of the words."""
    return lambda one: Marks(score(one), np.zeros(len(one.labelled.sentences)), np.zeros(len(one.features)), 1)


def by_writer(train):
    labels = defaultdict(list)
    for one in train:
        labels[one.task, one.example.writer].append(bool(one.example.spans))
    return of_the_response(lambda one: np.mean(labels[one.task, one.example.writer]))


def learners(ends):
    yield DETECTOR, probe()
    yield "length", lambda train: of_the_response(lambda one: len(one.features))
    yield "the model that wrote it", by_writer
    yield "word overlap", plain(lambda one: one.features[:, 1 + WORDS.index("new_content")], UNGROUNDED_WINDOW)
    yield "surprisal", plain(lambda one: -one.features[:, ends["words"]], UNGROUNDED_WINDOW)
    yield "ungrounded", plain(lambda one: one.ungrounded)
    for block, end in list(ends.items())[:-1]:
        yield f"blocks up to {block}", probe(end)
    yield "answer labels alone", probe(with_spans=False)


def held_out(data, work):
    every, ends = load(data, work, READER)
    tested, table = [one for one in every if not is_development(one.example)], []
    for name, learn in learners(ends):
        table += measured(name, out_of_fold(learn, every, tested))
        save(table, "held-out")
    others = {task: probe()([one for one in every if one.task != task]) for task in TASKS}
    save([*table, *measured("trained on the other tasks", {one: others[one.task](one) for one in tested})], "held-out")


def readers(data, work):
    """The choice of the reader, on the development sources."""
    table = []
    for reader in (SMALLER, READER):
        every, _ = load(data, work, reader, development=True)
        for name, learn in (("probe", probe()), ("ungrounded", untrained := plain(lambda one: one.ungrounded))):
            table += measured(f"{reader}, {name}", out_of_fold(learn, every, every))
        print(f"With {reader}, the best threshold of `ungrounded` is {untrained(every)(every[0]).threshold:.3f}.")
    save(table, "readers")


def main(data: str, work: str = "runs/check", development: bool = False):
    (readers if development else held_out)(data, work)


if __name__ == "__main__":
    typer.run(main)
