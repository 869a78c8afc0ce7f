"""Each baseline against a worked example of its authors' formula."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax
from scipy.stats import zscore

from mechuq.hooks.mixing import ensemble_measures
from mechuq.methods import asking, attention, likelihood, sampling


def logs(*probabilities):
    return torch.tensor(probabilities).log()


def close(value):
    return pytest.approx(value, abs=1e-4)


SAMPLES = [SimpleNamespace(log_probs=logs(*chances)) for chances in ([0.5, 0.5], [0.25], [0.1, 0.1])]


def test_likelihood_scores():
    case = SimpleNamespace(clean=SimpleNamespace(log_probs=logs(0.5, 0.25)))
    assert likelihood.sequence_probability(case).score == close(2.0794)
    assert likelihood.perplexity(case).score == close(2.8284)


def test_length_normalised_and_semantic_entropy():
    assert sampling.mean_surprisal(SAMPLES) == close(1.4607)
    assert sampling.weighted_entropy([0, 0, 1], SAMPLES) == close(0.3622)
    assert sampling.discrete_entropy([0, 0, 1]) == close(0.6365)


def test_a_cluster_needs_entailment_both_ways_with_its_first_member():
    entails, asked = {"ab", "ba", "ac", "bd", "db", "ce", "ec"}, []

    def relations(pairs):
        asked.extend(pairs)
        return ["entailment" if first[-1] + second[-1] in entails else "neutral" for first, second in pairs]

    assert sampling.cluster("Q?", list("abcadeb"), relations) == [0, 0, 1, 0, 2, 1, 0]
    assert asked[0] == ("Q? a", "Q? b") and len(asked) == len(set(asked))


def test_token_and_sentence_sar():
    assert sampling.token_sar(np.log([0.5, 0.25]), np.array([0.6, 0.2])) == close(0.8664)
    assert sampling.token_sar(np.log([0.5, 0.25]), np.zeros(2)) == close(1.0397)
    assert sampling.sentence_sar(np.log([0.5, 0.25]), np.full((2, 2), 0.5)) == close(-5.1774)


def test_sar_puts_the_two_together():
    samples = [
        sampling.Sample("ab", torch.tensor([97, 98]), logs(0.5, 0.25), None),
        sampling.Sample("", torch.zeros(0).long(), logs(0.1), None),
    ]
    similar = {("Q ab", "Q b"): 0.4, ("Q ab", "Q a"): 0.8, ("Q ab", "Q "): 0.5}
    found = sampling.sar_score(
        "Q", samples, lambda ids: bytes(ids).decode(), lambda pairs: np.array([similar[p] for p in pairs])
    )
    first, second = np.exp(-0.86643), 0.1
    assert found == close(-(np.log(first + 500 * second) + np.log(second + 500 * first)) / 2)


def test_llm_check():
    rows = torch.tensor([[[1.0, -1.0], [-1.0, 1.0]]])
    assert attention.llm_check_scores(rows, logs(1, 0.5, 0.25)[None])[:, 0].tolist() == close([0.6931, -2.7606])


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_log_volume_is_the_mean_log_eigenvalue(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    centred = rows - rows.mean(1, keepdims=True)
    expected = np.log(np.linalg.eigvalsh(centred @ centred.T + 1e-3 * np.eye(len(rows)))).mean()
    assert sampling.log_volume(torch.tensor(rows)).item() == close(expected)


def test_icr_divergence():
    assert attention.divergence(torch.tensor([1.0, 2, 3]), torch.tensor([0.5, 0.3, 0.2])).item() == close(0.2551)
    assert attention.divergence(torch.ones(3), torch.ones(3)).item() == 0


def test_icr_equals_a_plain_loop():
    rng = np.random.default_rng(0)
    states, rows = rng.normal(size=(3, 9, 5)), rng.random((2, 2, 9))
    found = attention.icr_scores(torch.tensor(states), torch.tensor(rows), top_k=4)
    for layer, token in np.ndindex(2, 2):
        position = 7 + token
        top = np.argsort(rows[layer, token, : position + 1])[-4:]
        update = states[layer + 1, position] - states[layer, position]
        along = [update @ states[layer, j] / np.linalg.norm(states[layer, j]) for j in top]
        p, q = (softmax(zscore(values, ddof=1)) for values in (along, rows[layer, token, top]))
        assert found[layer, token].item() == close(jensenshannon(p, q) ** 2)


def test_dropout_measures():
    data, total, mutual, _ = ensemble_measures(torch.tensor([[0.0, -200], [-200, 0]]), torch.tensor(0)).tolist()
    assert [data, total, mutual] == close([0, 0.6931, 0.6931])


@pytest.mark.parametrize(
    ("reply", "confidence"),
    [("85%.", 0.85), ("about 7.5", 0.075), ("0", 0), ("1999", None), ("-5", None), ("high", None)],
)
def test_a_stated_confidence_is_the_first_number_in_range(reply, confidence):
    assert asking.parse_confidence(reply) == confidence


@pytest.mark.parametrize(
    ("reply", "confidence"),
    [("0.9.", 0.9), (".9", 0.9), ("1.0", 1), ("8/10", 0.8), ("4 out of 5", 0.8), ("90/100", 0.9), ("0.5%", 0.005),
     ("1.", 0.01), ("...90", 0.9), ("12/10", None)],
)  # fmt: skip
def test_a_stated_confidence_is_read_on_the_replys_own_scale(reply, confidence):
    assert asking.parse_confidence(reply) == confidence


def test_attention_to_a_sink_counts_neither_for_the_prompt_nor_for_the_answer():
    _, on_prompt, on_answer = attention._self_and_prompt([torch.tensor([[[0.2, 0.1, 0.3]]])], first=2)
    assert (on_prompt.item(), on_answer.item()) == pytest.approx((0.3, 0.3))
