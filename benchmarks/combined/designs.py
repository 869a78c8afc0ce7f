"""What each idea is worth to `combined`, on the stored development sets and with no model.

Every score is out of fold. The log-odds that a set starts from are taught by the other two 360M sets.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import torch
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from benchmarks.combined.features import STORE
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc
from mechuq.methods import combined
from mechuq.probes import CombinedProbe, LinearProbe, folds

TEACHERS = ["triviaqa-360M", "squad2-360M", "nq_open-360M"]
LAYERS = slice(3, 7)  # `combined.DEPTHS`, among the eight that are stored
FEW_LABELS, DRAWS = 50, 20


def measures(answer):
    end = [answer["entropy"][-1], np.exp(answer["top"][-1, 0])]
    return combined.likelihoods(-answer["log_probs"], answer["entropy"][:-1], end)


def load(name):
    return [answer for answer in torch.load(STORE / f"{name}.pt", weights_only=False) if len(answer["ids"])]


@cache
def lesson(name):
    answers = load(name)
    found = np.stack([measures(answer) for answer in answers])
    return found - found.mean(0), np.array([answer["wrong"] for answer in answers])


def taught_by(names):
    """One regression with an intercept for each set, so that it learns nothing of which set is harder."""
    found, wrong = (np.concatenate(parts) for parts in zip(*map(lesson, names), strict=True))
    sets = np.repeat(np.eye(len(names)), [len(lesson(name)[1]) for name in names], axis=0)
    model = LogisticRegression(C=0.03, max_iter=1000).fit(np.hstack([found / found.std(0), 30 * sets]), wrong)
    return model.coef_[0, : found.shape[1]] / found.std(0)


def attention(answer, kinds):
    """The logarithms for each head of the same depths, over the answer and at its last token."""
    count = answer["attention"].shape[2]
    logs = np.log(answer["attention"][1:, kinds, count * 3 // 8 : count * 7 // 8].astype(np.float32) + 1e-3)
    return [logs.mean(0), logs[-1]]


def without(answer, part):
    other = -answer[f"without_{part}"][:, 0]
    pools = np.array([[x.mean(), x.max(), x.min(), x.sum(), x[0], x[-1]] for x in (other, other + answer["log_probs"])])
    return [np.log(pools[0] + 0.05), pools[1]]


# Blocks that were tried beside the design's own, with their starting variances.
FURTHER = {
    "each head's attention": (lambda answer: attention(answer, slice(0, 6)), 2.0),
    "each head's attention on the question and the passage": (lambda answer: attention(answer, slice(6, 8)), 2.0),
    "the probability without the question": (lambda answer: without(answer, "question"), 0.25),
    "the probability without the passage": (lambda answer: without(answer, "passage"), 0.25),
    "the state of the least likely token": (lambda one: one["states"][1 + one["log_probs"].argmin(), LAYERS], 1.5),
    "the state before the answer": (lambda answer: answer["states"][0, LAYERS], 1.5),
}


@dataclass(frozen=True)
class Design:
    features: np.ndarray
    starts: list
    variances: list
    has_offset: bool = True
    trust: float | None = CombinedProbe().trust

    def probe(self):
        return CombinedProbe(self.starts, self.variances, self.has_offset, self.trust)

    def lacking(self, blocks):
        return replace(self, variances=[0 if block in blocks else own for block, own in enumerate(self.variances)])

    def joined(self, block, variance):
        features = np.hstack([self.features, np.array(block, np.float32).reshape(len(block), -1)])
        return Design(features, [*self.starts, self.features.shape[1]], [*self.variances, variance])


def features_of(answers, taught=combined.TAUGHT):
    return np.stack(
        [combined.features(measures(one), one["states"][1:, LAYERS].astype(float), taught) for one in answers]
    )


def frozen_design(name, answers):
    taught = taught_by([other for other in TEACHERS if other.partition("-")[0] != name.partition("-")[0]])
    return Design(features_of(answers, taught), **combined.blocks(*answers[0]["states"][0, LAYERS].shape))


def other_designs(design, answers):
    yield "without the hidden states", design.lacking(range(4, 12))
    yield "without the likelihoods", replace(design.lacking(range(4)), has_offset=False)
    yield "without the mean state of all tokens", design.lacking(range(8, 12))
    yield "without the prediction after the answer", design.lacking([3])
    yield "without learning the blocks' weights", replace(design, trust=None)
    yield "without what other sets taught", replace(design, has_offset=False)
    for name, (block, variance) in FURTHER.items():
        if "without the passage" not in name or answers[0]["context"]:
            yield f"with {name}", design.joined([block(answer) for answer in answers], variance)


def from_few_labels(probe, features, wrong, groups, surprisal):
    """The mean lead over the answer's probability, on the answers outside each draw's groups."""
    leads = []
    for draw in range(DRAWS):
        shuffled = np.random.default_rng(draw).permutation(len(wrong))
        by_label = shuffled[np.argsort(wrong[shuffled], kind="stable")]
        train = by_label[np.linspace(0, len(wrong) - 1, FEW_LABELS).astype(int)]
        test = ~np.isin(groups, groups[train])
        score = probe.fit(features[train], wrong[train]).decision_function(features)
        leads.append(auroc(wrong[test], score[test]) - auroc(wrong[test], surprisal[test]))
    return f"{np.mean(leads):+.3f}"


def column(name, ideas):
    answers = load(name)
    wrong, groups = (np.array([answer[key] for answer in answers]) for key in ("wrong", "group"))
    design, split = frozen_design(name, answers), PredefinedSplit(folds(wrong, groups, seed=0))

    def held_out(probe, features):
        return cross_val_predict(
            probe, features, wrong, cv=split, params={"groups": groups}, method="decision_function"
        )

    def lead(score, other):
        spread = resample(lambda rows: auroc(wrong[rows], score[rows]) - auroc(wrong[rows], other[rows]), groups, 0)
        return "{:+.3f} ({:+.3f} to {:+.3f})".format(auroc(wrong, score) - auroc(wrong, other), *interval(spread))

    ours, surprisal = held_out(design.probe(), design.features), np.array([-one["log_probs"].sum() for one in answers])
    linear = held_out(LinearProbe(), np.stack([answer["states"][-1] for answer in answers]).astype(np.float32))
    yield "right answers", f"{(~wrong).sum()} of {len(wrong)}"
    yield "combined", f"{auroc(wrong, ours):.3f}"
    yield "lead over sequence_probability", lead(ours, surprisal)
    yield "lead over linear_probe", lead(ours, linear)
    for label, one in {"": design, ", untaught": replace(design, has_offset=False)}.items():
        yield (
            f"lead from {FEW_LABELS} labels{label}",
            from_few_labels(one.probe(), one.features, wrong, groups, surprisal),
        )
    for label, other in other_designs(design, answers) if ideas else ():
        yield label, f"{auroc(wrong, held_out(other.probe(), other.features)) - auroc(wrong, ours):+.3f}"


def main(sets: list[str], ideas: bool = True):
    """SETS are the names of stored files, such as triviaqa-360M."""
    print("TAUGHT =", taught_by(TEACHERS).round(3).tolist())
    for name in sets:
        print(pd.Series(dict(column(name, ideas))).to_frame(name).to_string(), flush=True)


if __name__ == "__main__":
    typer.run(main)
