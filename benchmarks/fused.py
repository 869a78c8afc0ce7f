"""`fused` against its rivals on runs that had no part in its design: paired differences, cost, and a learning curve."""

from pathlib import Path

import numpy as np
import pandas as pd
import typer

import mechuq
from mechuq.evaluation.comparison import on_the_same_examples
from mechuq.evaluation.heldout import Task, labels, raw_scores, splits, usable
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc

SIZES = (40, 80, 160, 320)


def from_few_labels(run, method, size, draw):
    """Out-of-fold scores, each fold's from `size` of its training answers, which are the same for every method."""
    if not run.has_array(method):
        return raw_scores(run, method)
    task, score, rng = Task.of(run, method), np.zeros(len(run)), np.random.default_rng(draw)
    for train, test in splits(run, usable(run, "fused")):
        shuffled = rng.permutation(np.flatnonzero(train))
        # Evenly spaced after sorting by label, so that each class keeps its share.
        by_label = shuffled[np.argsort(task.wrong[shuffled], kind="stable")]
        chosen = by_label[np.linspace(0, len(by_label) - 1, size).astype(int)]
        score[test] = task.fit(chosen).decision_function(task.features[test])
    return score


def learning_curve(run, rivals, draws):
    rows = usable(run, "fused")
    wrong, curve = labels(run).wrong[rows], {}

    def mean_auroc(scores, chosen=slice(None)):
        return np.mean([auroc(wrong[chosen], score[rows][chosen]) for score in scores])

    def point(size):
        scores = {name: [from_few_labels(run, name, size, draw) for draw in range(draws)] for name in rivals}
        found = {name: mean_auroc(scores[name]) for name in rivals}
        ours, theirs = [from_few_labels(run, "fused", size, draw) for draw in range(draws)], max(found, key=found.get)
        lead = resample(
            lambda chosen: mean_auroc(ours, chosen) - mean_auroc(scores[theirs], chosen),
            run.table["group"][rows],
            run.seed,
        )
        gap = "{:+.2f} ({:+.2f} to {:+.2f})".format(mean_auroc(ours) - found[theirs], *interval(lead))
        return {"fused": mean_auroc(ours), **found, "fused less the best": gap}

    for size in SIZES:
        if size <= 0.81 * rows.sum():
            curve[size] = point(size)
    return pd.DataFrame.from_dict(curve, orient="index").rename_axis("labels")


def main(runs: list[Path], draws: int = 2):
    for path in runs:
        run = mechuq.open_run(path)
        run = run if "fused" in run.methods else run.with_fused()
        metrics = mechuq.evaluate(run).sort_values("auroc", ascending=False).set_index("method")
        best = on_the_same_examples(metrics).drop("fused").index[0]
        rivals = list(dict.fromkeys([best, *run.of_kind("sequence_probability", "linear_probe")]))
        others = [*rivals, *run.of_kind("semantic_entropy")]
        paired = pd.concat(mechuq.compare(run, "fused", other).iloc[:1] for other in others).set_index("other")
        both = {other: usable(run, other) & usable(run, "fused") for other in others}
        paired["cost ratio"] = [
            run.results("fused")["seconds"][rows].mean() / run.results(other)["seconds"][rows].mean()
            for other, rows in both.items()
        ]
        print(f"{run.summary()}\n{metrics.loc[['fused', *others], ['n', 'auroc', 'auroc_low', 'auroc_high', 'ece']]}")
        print(f"{paired.round(3).to_string()}\n{learning_curve(run, rivals, draws).round(3).to_string()}\n")


if __name__ == "__main__":
    typer.run(main)
