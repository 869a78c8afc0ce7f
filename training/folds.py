"""The responses with their features, the fitting of the detector, and predictions out of fold."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter1d
from sklearn.linear_model import LogisticRegression
from tqdm import tqdm

from mechuq.data import seed_for
from mechuq.data.segmenting import inside
from mechuq.detector.features import blocks, features
from mechuq.detector.findings import judged_only, marks_of_judged
from mechuq.detector.markup import Plain
from mechuq.detector.nli_probe import NliProbe
from mechuq.evaluation.heldout import Labelled
from mechuq.probes.tokens import Marks, SharpTokenProbe, best_threshold
from training.readings import answers_of, stored
from training.sets import Item, Response

FOLDS = 5
DOMAINS = ["ectsum", "news", "podcast", "qmsumm"]


@dataclass(eq=False)
class Case:
    """A response as `check` reads it, without its markup. `columns` says where each block of its features lies."""

    item: Item
    response: Response
    labelled: Labelled
    judged: np.ndarray
    features: np.ndarray
    columns: dict[str, slice]

    @property
    def fold(self):
        """Each of SummEdits' domains is in one fold, and so is scored by a probe that saw none of it."""
        if self.item.task in DOMAINS:
            return DOMAINS.index(self.item.task)
        return seed_for(0, "fold", self.item.group) % FOLDS

    @cached_property
    def kinds(self):
        """The tokens of each span whose kind is known, and whether it is contradicted."""
        spans = [inside(self.labelled.offsets, *span) & self.judged for span in self.labelled.spans]
        return [pair for pair in zip(spans, self.response.contradicted or [], strict=False) if pair[0].any()]

    def block(self, name):
        return self.features[:, self.columns[name]]


def load(items, work):
    cases = []
    for item in tqdm(items, "Features"):
        answers = answers_of(item)
        for response, answer, read in zip(item.responses, answers, stored(work, answers), strict=True):
            plain = Plain.of(response.text)
            labelled = Labelled(
                plain.text, answer.tokens, np.searchsorted(plain.places, response.spans).tolist(), item.group
            )
            named = blocks(item.source, answer, read) if read else {}
            edges = np.cumsum([1, *(block.shape[1] for block in named.values())])
            columns = dict(zip(named, map(slice, edges, edges[1:]), strict=False))
            cases.append(Case(item, response, labelled, answer.judged, features(named) if read else None, columns))
    # A response that only declines or copies has no claim to read.
    usual = next(case for case in cases if case.columns)
    for case in (one for one in cases if not one.columns):
        case.features, case.columns = np.zeros((len(case.judged), usual.features.shape[1]), np.float16), usual.columns
    return cases


def fit(cases, last="state"):
    """On the blocks up to the `last`. The result lacks only what names its model."""
    cases = [case for case in cases if case.judged.any()]
    end = cases[0].columns[last].stop
    narrow = min(end, cases[0].columns["attention"].start) - 1
    probe = SharpTokenProbe(narrow).fit(
        [judged_only(case.features[:, :end], case.judged, case.labelled.sentences) for case in cases],
        [bool(case.labelled.spans) for case in cases],
        [case.item.group for case in cases],
        [case.labelled.wrong_tokens[case.judged] for case in cases],
    )
    return NliProbe("", "", probe, _contradiction(cases, narrow), "")


def _contradiction(cases, narrow):
    spans = [(case.features[own, 1 : 1 + narrow].mean(0, float), kind) for case in cases for own, kind in case.kinds]
    if not spans:  # only RAGTruth and its edits have kinds
        return np.zeros(narrow + 1)
    kinds = LogisticRegression(max_iter=1000).fit(*zip(*spans, strict=True))
    return np.append(kinds.coef_[0], kinds.intercept_)


def marks(detector, case):
    own = case.features[:, : detector.probe.example_shape_[0]]
    return marks_of_judged(detector.probe.marks, own, case.judged, case.labelled.sentences)


def untrained(values, window=1):
    """From training cases to a function that predicts one, for a score of which only the threshold is learnt."""

    def smooth(case):
        return uniform_filter1d(values(case).astype(float), window, mode="nearest") * case.judged

    def learn(train):
        wrong = np.concatenate([case.labelled.wrong_tokens for case in train])
        threshold = best_threshold(wrong, np.concatenate([smooth(case) for case in train]))

        def predict(case):
            tokens = smooth(case)
            sentences = np.array([tokens[span].max() for span in case.labelled.sentences])
            return Marks(tokens.max(), sentences, tokens, threshold)

        return predict

    return learn


def by_fold(learn, cases):
    """What is learnt without each fold."""
    return [learn([case for case in cases if case.fold != fold]) for fold in tqdm(range(FOLDS), "Folds")]
