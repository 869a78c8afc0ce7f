from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import MechuqError, Noise
from mechuq.dud import Trace, trace_ids
from mechuq.dud.paper import three_runs
from tests import oracle, tiny
from tests.dud.test_tracer import ANSWER, PROMPT, assert_logs_close, noise_on


@pytest.mark.parametrize("restore", ["all", "answer"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mistral"])
def test_corrupting_equals_hugging_face_hooks_on_every_path(model_of, name, restore, monkeypatch):
    model, noise = model_of(name), noise_on(8, 12)
    expected = oracle.trace(tiny.hf_model(name), PROMPT, ANSWER, noise, restore, "corrupt")
    assert (expected[2] - expected[0]).abs().mean() > 0.005, "corrupting must matter, or this test shows nothing"
    positions = slice(-len(ANSWER) if restore == "answer" else None, None)
    forked = three_runs(model.lens, PROMPT, ANSWER, noise, positions, forked=True, direction="corrupt")
    assert_close(tuple(forked), expected, atol=1e-3, rtol=0)
    for fast, method in ((True, "exact"), (False, "exact"), (False, "reference")):
        monkeypatch.setattr(model, "fast", fast)
        assert_logs_close(trace_ids(model, PROMPT, ANSWER, noise, restore, method, direction="corrupt"), *expected)


@pytest.mark.parametrize("restore", ["all", "answer"])
def test_the_gradient_of_corrupting_is_its_effect_to_first_order(model, restore):
    arguments = model, PROMPT, ANSWER, noise_on(8, 14, level=2e-3), restore
    exact, linear = (trace_ids(*arguments, method, direction="corrupt") for method in ("exact", "gradient"))
    assert (linear.log_effects - exact.log_effects).norm() < 0.1 * exact.log_effects.norm()
    assert_close(linear.p_corrupt, exact.p_corrupt)


@pytest.mark.parametrize("restore", ["all", "answer"])
@pytest.mark.parametrize("span", ["query", "prompt"])
def test_the_passes_of_generation_serve_corrupting_too(model, restore, span):
    options = {"noise": Noise(0.3, span, draws=2), "restore": restore, "direction": "corrupt"}
    fast, plain = (
        mechuq.trace(model, "Who?", "It was Ann.", decoding=mechuq.Decoding(3), method=method, **options)
        for method in ("exact", "reference")
    )
    assert_logs_close(fast, plain.p_clean.log(), plain.p_corrupt.log(), plain.p_restored.log())
    assert_close(fast.by_draw.mean(0).sign(), plain.by_draw.mean(0).sign())
    assert fast.direction == "corrupt" and "corrupting" in repr(fast)


def test_a_module_that_carries_the_whole_effect_scores_minus_one():
    patched = torch.tensor([[[0.1]], [[0.9]]])
    found = Trace(torch.tensor([0.9]), torch.tensor([0.1]), patched, torch.zeros(2, 1), direction="corrupt")
    assert_close(found.scores, torch.tensor([[-1.0], [0.0]]))
    by_draw = torch.tensor([[[-1.0], [0.0]], [[-0.5], [-0.1]], [[0.0], [-0.2]]])
    assert "2 of 3" in replace(found, by_draw=by_draw).stability


def test_the_method_stores_the_scores_of_corrupting(run_in):
    run = run_in("noising", ["dud_noising", "dud"], limit=2)
    for index, log_probs in enumerate(run.answers["log_probs"]):
        p_corrupt, p_restored = (
            torch.tensor(run.arrays("dud_noising", name)[index]) for name in ("p_corrupt", "p_restored")
        )
        expected = Trace(
            torch.tensor(log_probs).float().exp(), p_corrupt, p_restored, p_restored[..., 0], direction="corrupt"
        )
        assert_close(
            torch.tensor(run.features("dud_noising")[index]).float(), expected.scores.flatten(), atol=1e-3, rtol=1e-2
        )
        assert_close(torch.tensor(run.arrays("dud", "p_corrupt")[index]), p_corrupt)


def test_an_unknown_direction_is_refused(model):
    with pytest.raises(MechuqError, match="direction"):
        mechuq.trace(model, "Who?", answer="Ann", direction="noising")


def test_each_map_of_a_trace_is_one_call_away(model):
    exact, linear = (
        mechuq.trace(model, "Who?", answer="Ann", method=one, direction="corrupt") for one in ("exact", "gradient")
    )
    by_token = exact.to_frame("token").set_index(["module", "layer", "token"])
    assert by_token.loc["mlp", 2, 0].tolist() == [exact.token_scores[1, 2, 0].item(), exact.tokens[0]]
    assert linear.to_frame("head").set_index(["layer", "head"]).loc[(2, 1), "log_effect"] == linear.head_effects[2, 1]
    sums = linear.to_frame("position").groupby(["module", "layer"])["log_effect"].sum()
    assert sums.tolist() == pytest.approx(linear.to_frame()["log_effect"].tolist(), abs=1e-5)
    assert "Noising score" in exact.plot().to_json()
    with pytest.raises(MechuqError, match="no effects by head"):
        exact.to_frame("head")
