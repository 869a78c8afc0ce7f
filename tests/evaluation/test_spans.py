"""The token probe on planted errors, and the span metrics against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, roc_auc_score

from mechuq.evaluation.heldout import Labelled
from mechuq.evaluation.span_metrics import span_metrics
from mechuq.probes import TokenProbe, tokens
from mechuq.probes.tokens import Marks


def planted(count, seed):
    random, answers, marks = np.random.default_rng(seed), [], []
    for index in range(count):
        wrong = np.zeros(40, dtype=bool)
        wrong[(start := 10 * random.integers(4) + random.integers(3)) : start + 8 * (index % 2)] = True
        features = random.normal(size=(40, 20))
        features[:, 0], features[:, 10:14] = np.arange(40) % 10 == 0, features[:, 10:14] + wrong[:, None]
        answers.append(features.astype(np.float16))
        marks.append(wrong)
    return answers, marks


@pytest.mark.parametrize(("with_spans", "least"), [(True, 0.97), (False, 0.8)])
def test_the_probe_finds_planted_spans_even_from_answer_labels_alone(with_spans, least):
    (train, known), (test, hidden) = planted(200, 0), planted(60, 1)
    probe = TokenProbe(narrow=3).fit(train, [own.any() for own in known], spans=known if with_spans else None)
    assert roc_auc_score(np.concatenate(hidden), np.concatenate(probe.token_log_odds(test))) > least
    assert roc_auc_score([own.any() for own in hidden], probe.decision_function(test)) > 0.8
    assert len(probe.marks(test[0]).sentences) == 4


def test_the_sharp_probe_marks_one_wrong_token_and_every_sentence_that_is_likely_wrong():
    random = np.random.default_rng(0)
    answers, wrong = random.normal(size=(300, 24, 4)), random.random((300, 24)) < 0.02
    answers[..., 0], answers[..., 2] = np.arange(24) % 8 == 0, answers[..., 2] + 8 * wrong
    probe = tokens.SharpTokenProbe(narrow=2).fit(list(answers[:250]), wrong[:250].any(1), spans=list(wrong[:250]))
    found = [probe.marks(answer) for answer in answers[250:]]
    by_token, by_sentence = np.array([one.tokens for one in found]), np.array([one.sentences for one in found])
    assert ((by_sentence > 0.5) == wrong[250:].reshape(50, 3, 8).any(2)).mean() > 0.95
    assert (by_token.reshape(50, 3, 8).max(2) >= by_sentence)[by_sentence > 0.5].all()
    assert (by_token[wrong[250:]] > 0.5).mean() > 0.85


def test_the_first_scores_are_scikit_learns_ridge_without_the_answers_own_part():
    answers, marks = planted(9, 0)
    parts = np.arange(9) % 3
    scores = (ours := tokens._Ridge(answers, parts, narrow=0, window=7, stride=3)).fit(marks)[1]
    every, target = [ours._windows(one) for one in answers], [own[::3] for own in marks]
    mean, scale, rate = np.concatenate(every).mean(0), np.concatenate(every).std(0), np.concatenate(target).mean()
    inputs, wanted = (
        np.concatenate([own for own, part in zip(x, parts, strict=True) if part]) for x in (every, target)
    )
    ridge = Ridge(tokens._PENALTY, fit_intercept=False).fit((inputs - mean) / scale, wanted - rate)
    np.testing.assert_allclose(scores[0][::3], ridge.predict((every[0] - mean) / scale), rtol=1e-2, atol=1e-6)


def test_the_metrics_equal_scikit_learns():
    random, words = np.random.default_rng(0), ["One", " two", ".", " Three", " four", "."]
    answers = [Labelled("".join(words), words, [[9, 14]] * (n % 3 == 0), str(n // 2)) for n in range(30)]
    found = [Marks(random.random(), random.random(2), random.random(6).round(1), 0.6) for _ in answers]
    metrics = span_metrics(answers, found, resamples=50)
    wrong = np.array([[0, 0, 0, bool(one.spans), 0, 0] for one in answers])
    scores = np.array([one.tokens for one in found])
    assert metrics["token_auroc"] == pytest.approx(roc_auc_score(wrong.ravel(), scores.ravel()))
    assert metrics["token_f1"] == pytest.approx(f1_score(wrong.ravel(), scores.ravel() >= 0.6))
    assert metrics["sentence_auroc"] == pytest.approx(
        roc_auc_score(wrong[:, 2:4].ravel(), np.ravel([one.sentences for one in found]))
    )
    assert metrics["response_auroc"] == pytest.approx(roc_auc_score(wrong.any(1), [one.answer for one in found]))
    assert metrics["token_auroc_low"] < metrics["token_auroc"] < metrics["token_auroc_high"]
    marking = [Marks(0, np.zeros(2), np.array([0, 0, 0, 1, 1, 0]), 0.5)] * 30  # "Three four", for "Three"
    assert span_metrics(answers, marking, resamples=2)["character_f1"] == pytest.approx(2 * 50 / (50 + 300))
