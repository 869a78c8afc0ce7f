import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from mechuq.errors import MechuqError
from mechuq.probes import TransitionModel
from mechuq.probes.tcn import CausalModernTCN
from mechuq.probes.training import Schedule

RNG = np.random.default_rng(0)
ANSWERS = np.array([RNG.normal(size=(row % 20, 3)) for row in range(40)], dtype=object)
WRONG = np.array([len(answer) % 2 == 0 for answer in ANSWERS])


@pytest.fixture(scope="module")
def model():
    return TransitionModel(blocks=2, schedule=Schedule(1e-2, 16, 3, None)).fit(ANSWERS, WRONG)


def test_later_tokens_never_change_an_earlier_risk(model):
    answer = ANSWERS[19]
    (whole,) = model.token_risk([answer])
    assert np.ptp(whole) > 0.01
    for length in range(len(answer)):
        np.testing.assert_allclose(model.token_risk([answer[:length]])[0], whole[:length], atol=1e-6)


def test_padding_and_batch_mates_never_change_a_risk(model):
    together = model.token_risk([*ANSWERS, np.full((50, 3), 1e3)])
    for answer, risk in zip(ANSWERS, together[:-1], strict=True):
        np.testing.assert_allclose(model.token_risk([answer])[0], risk, atol=1e-6)


def test_nothing_leaks_from_later_tokens_or_batch_mates_in_training():
    tokens = torch.randn(2, 9, 3, requires_grad=True)
    CausalModernTCN(3, 8, 2, (13, 5), 0.05).train()(tokens)[0, 4].backward()
    assert tokens.grad[0, :5].any(dim=-1).all()
    assert not tokens.grad[0, 5:].any()
    assert not tokens.grad[1].any()


def test_the_answers_risk_is_the_last_tokens(model):
    answers = ANSWERS[1:20]
    np.testing.assert_allclose(model.predict_proba(answers)[:, 1], [risk[-1] for risk in model.token_risk(answers)])


def test_an_empty_answer_has_the_smoothed_rate_of_empty_answers(model):
    np.testing.assert_allclose(model.predict_proba([np.empty((0, 3)), []])[:, 1], (2 + 0.5) / 3)
    assert model.token_risk([[]])[0].shape == (0,)


def test_learns_from_the_order_of_tokens():
    rng, wrong = np.random.default_rng(0), np.arange(300) % 2
    rising = np.sort(rng.normal(size=(300, 5, 1)), axis=1)
    X = [answer[::-1] if flip else answer for answer, flip in zip(rising, wrong, strict=True)]
    risk = TransitionModel().fit(X[:200], wrong[:200]).predict_proba(X[200:])[:, 1]
    assert roc_auc_score(wrong[200:], risk) > 0.9


@pytest.mark.parametrize(("answer", "message"), [(np.ones((2, 4)), "tokens, 3"), (np.full((2, 3), np.nan), "NaN")])
def test_bad_answers_are_refused(model, answer, message):
    with pytest.raises(MechuqError, match=message):
        model.predict_proba([answer])
