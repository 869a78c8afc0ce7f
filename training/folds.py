"""RAGTruth's responses with their features, and out-of-fold predictions for them."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import uniform_filter1d

from mechuq.data import Example, seed_for
from mechuq.detector.checking import ungrounded
from mechuq.evaluation.heldout import Labelled
from mechuq.methods import token_probe
from mechuq.methods.source import Source
from mechuq.methods.token_probe import token_features
from mechuq.probes.tokens import NARROW, Marks, TokenProbe, best_threshold
from training.readings import by_source, folder_of, is_development, stored, task_of

FOLDS = 5


@dataclass(eq=False)
class Response:
    example: Example
    labelled: Labelled
    features: np.ndarray
    ungrounded: np.ndarray

    @property
    def task(self):
        return task_of(self.example)

    @property
    def fold(self):
        return seed_for(0, "fold", self.example.group) % FOLDS


def load(data, work, reader, development=False):
    """The responses, and where each block of their features ends."""
    responses = []
    for examples in by_source(data):
        if development and not is_development(examples[0]):
            continue
        source = Source.of(examples[0])
        for example, (tokens, found) in zip(examples, stored(folder_of(work, reader), examples), strict=True):
            labelled = Labelled(example.response, tokens, example.spans, example.group)
            own = token_features(source, tokens, found), ungrounded(source, tokens, found)
            responses.append(Response(example, labelled, *own))
    blocks = token_probe.blocks(source, tokens, found)
    return responses, dict(zip(blocks, 1 + np.cumsum([block.shape[1] for block in blocks.values()]), strict=True))


def fit(train, end=None, with_spans=True):
    """On the features up to the column `end`."""
    return TokenProbe(min(NARROW, end - 1) if end else NARROW).fit(
        [one.features[:, :end] for one in train],
        [bool(one.example.spans) for one in train],
        [one.example.group for one in train],
        [one.labelled.wrong_tokens for one in train] if with_spans else None,
    )


def probe(end=None, with_spans=True):
    """A learner: from training responses to a function that predicts one."""

    def learn(train):
        fitted = fit(train, end, with_spans)
        return lambda one: fitted.marks(one.features[:, :end])

    return learn


def plain(values, window=1):
    """The learner of a score that is not trained. Only its threshold is."""

    def smooth(one):
        return uniform_filter1d(values(one).astype(float), window, mode="nearest")

    def learn(train):
        wrong = np.concatenate([one.labelled.wrong_tokens for one in train])
        threshold = best_threshold(wrong, np.concatenate([smooth(one) for one in train]))

        def predict(one):
            tokens = smooth(one)
            return Marks(
                tokens.max(), np.array([tokens[span].max() for span in one.labelled.sentences]), tokens, threshold
            )

        return predict

    return learn


def out_of_fold(learn, every, tested):
    """Predictions for `tested`, each learnt from all the responses but those of its own fold."""
    found, held_out = {}, set(tested)
    for fold in range(FOLDS):
        predict = learn([one for one in every if one not in held_out or one.fold != fold])
        found |= {one: predict(one) for one in tested if one.fold == fold}
    return found
