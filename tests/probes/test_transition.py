import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from mechuq.errors import MechuqError
from mechuq.probes import TransitionModel, transition
from mechuq.probes.training import Schedule
from mechuq.probes.transition import CausalModernTCN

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


def test_long_answers_are_set_apart_with_the_results_of_one_padded_batch(monkeypatch):
    answers = [*ANSWERS[:38], RNG.normal(size=(400, 3)), RNG.normal(size=(150, 3))]
    model = TransitionModel(dropout=0, schedule=Schedule(1e-2, 16, 3, patience=3))  # dropout's draws follow the shapes
    apart, losses = model.fit(answers, WRONG).token_risk(answers), model.held_out_losses_
    monkeypatch.setattr(transition, "similar_lengths", lambda rows, lengths: [rows])
    padded = model.fit(answers, WRONG).token_risk(answers)
    np.testing.assert_allclose(np.concatenate(apart), np.concatenate(padded), atol=1e-4)
    np.testing.assert_allclose(losses, model.held_out_losses_, atol=1e-5)


def test_a_long_answer_pads_no_other(monkeypatch):
    shapes, forward = set(), CausalModernTCN.forward
    monkeypatch.setattr(CausalModernTCN, "forward", lambda self, x: shapes.add(x.shape[:2]) or forward(self, x))
    answers = [*ANSWERS[:39], RNG.normal(size=(2000, 3))]
    TransitionModel(schedule=Schedule(1e-2, 64, 1, None)).fit(answers, WRONG).token_risk(answers)
    assert shapes == {(37, 19), (1, 2000)}


@pytest.mark.parametrize("lengths", [[1] * 63 + [64], range(1, 512, 8)])
def test_a_batch_with_little_padding_stays_whole_and_so_keeps_its_dropout(lengths):
    rows = np.arange(64)[::-1]
    np.testing.assert_array_equal(list(transition.similar_lengths(rows, np.array(lengths))), [rows])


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
