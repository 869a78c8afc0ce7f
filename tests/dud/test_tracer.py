import gc
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechuq
from mechuq import MechuqError, Noise
from mechuq.dud import Trace, trace_ids, tracer
from mechuq.dud.paper import three_runs
from mechuq.dud.tracer import Subject, trace_batch
from mechuq.engine import PrefixCache, blocks, passes
from tests import oracle, tiny

PROMPT, ANSWER = tiny.random_ids(14), tiny.random_ids(3, seed=1)


def noise_on(start, stop, length=14, level=0.3):
    noise = torch.zeros(length, tiny.D_MODEL)
    noise[start:stop] = level * torch.randn(stop - start, tiny.D_MODEL, generator=torch.Generator().manual_seed(2))
    return noise


def by_the_paper(model, prompt, answer, noise, restore):
    positions = slice(-len(answer) if restore == "answer" else None, None)
    return three_runs(model.lens, prompt, answer, noise, positions, forked=True)


def assert_logs_close(found, clean, corrupt, restored):
    for probabilities, expected in ((found.p_clean, clean), (found.p_corrupt, corrupt), (found.p_restored, restored)):
        assert_close(probabilities.log(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("restore", ["all", "answer"])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_exact_path_equals_hugging_face_hooks(model_of, name, restore, monkeypatch):
    model, noise = model_of(name), noise_on(8, 12)
    expected = oracle.trace(tiny.hf_model(name), PROMPT, ANSWER, noise, restore)
    assert (expected[2] - expected[1]).abs().mean() > 0.005, "restoring must matter, or this test shows nothing"
    assert model.shortcuts.cache and model.shortcuts.fork
    assert_logs_close(trace_ids(model, PROMPT, ANSWER, noise, restore, "reference"), *expected)
    for fast in {model.fast, False}:
        monkeypatch.setattr(model, "fast", fast)
        for memory in (None, 1):
            assert_logs_close(trace_ids(model, PROMPT, ANSWER, noise, restore, memory=memory), *expected)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.data())
def test_exact_equals_the_paper_on_random_shapes(model_of, data):
    model = model_of(data.draw(st.sampled_from(["llama", "mistral", "gpt2"])))
    length = data.draw(st.integers(1, 50))
    start = data.draw(st.integers(0, length))
    noise = noise_on(start, data.draw(st.integers(start, length)), length)
    arguments = model, tiny.random_ids(length), tiny.random_ids(data.draw(st.integers(1, 4)), 1), noise
    restore, memory = data.draw(st.sampled_from(["all", "answer"])), data.draw(st.sampled_from([1, 400_000, None]))
    assert_logs_close(trace_ids(*arguments, restore, memory=memory), *by_the_paper(*arguments, restore))


@pytest.mark.parametrize("restore", ["all", "answer"])
@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_gradient_is_the_exact_effect_to_first_order(model_of, name, restore):
    arguments = model_of(name), PROMPT, ANSWER, noise_on(8, 14, level=2e-3), restore
    exact, linear = trace_ids(*arguments), trace_ids(*arguments, "gradient")
    assert (linear.log_effects - exact.log_effects).norm() < 0.1 * exact.log_effects.norm()
    assert linear.p_restored is linear.scores is linear.token_scores is None
    assert_close(linear.position_effects.sum(-1), linear.log_effects)
    assert not linear.position_effects[..., :8].any()
    if not name.startswith("gemma2"):  # whose attention output passes through a norm
        assert_close(linear.head_effects.sum(-1), linear.log_effects[0], atol=1e-5, rtol=1e-2)


def test_only_a_row_too_long_for_a_batch_is_run_again_on_the_way_back(model):
    def traced(batch_tokens):
        with (
            mock.patch("mechuq.patching.estimates.gradient_tokens", return_value=batch_tokens),
            mock.patch.object(blocks, "checkpoint", wraps=blocks.checkpoint) as checkpoint,
        ):
            return trace_ids(model, PROMPT, ANSWER, noise_on(8, 14), method="gradient"), checkpoint.called

    (kept, is_kept_run_again), (long, is_long_run_again) = traced(len(PROMPT)), traced(4)
    assert is_long_run_again and not is_kept_run_again
    assert_close(long.log_effects, kept.log_effects)


def test_the_gradient_leaves_none_on_the_weights_and_needs_none_there(folder_of):
    model = mechuq.load(folder_of("llama"))
    with torch.inference_mode():
        first = trace_ids(model, PROMPT, ANSWER, noise_on(8, 12), method="gradient")
    assert all(weight.grad is None for weight in model.lens.parameters())
    model.lens.requires_grad_(False)
    assert_close(trace_ids(model, PROMPT, ANSWER, noise_on(8, 12), method="gradient").log_effects, first.log_effects)


@pytest.mark.parametrize(("clean", "denominator"), [([0.9, 0.5], 0.4), ([0.404, 0.2], 0.01), ([0.396, 0.2], -0.01)])
def test_scores_divide_by_a_total_effect_of_at_least_a_hundredth(clean, denominator):
    found = Trace(torch.tensor(clean), torch.tensor([0.4, 0.2]), torch.tensor([[[0.6, 0.1]]] * 2), torch.zeros(2, 1))
    assert_close(found.token_scores[0, 0], torch.tensor([0.2, -0.1]) / denominator)
    assert_close(found.scores[1, 0].item(), 0.05 / denominator, atol=1e-4, rtol=1e-4)
    assert found.flagged == (denominator != 0.4)


@pytest.mark.parametrize("start", [12, 13])
def test_noise_on_the_last_prompt_tokens_alone_is_not_lost(model, start):
    noise = noise_on(start, 14)
    expected = oracle.trace(tiny.hf_model(), PROMPT, ANSWER, noise, "answer")
    assert_logs_close(trace_ids(model, PROMPT, ANSWER, noise, "answer"), *expected)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_many_unrestored_tokens_are_read_in_a_pass_of_their_own(model_of, name):
    arguments = model_of(name), tiny.random_ids(50), ANSWER, noise_on(5, 48, 50), "answer"
    assert_logs_close(trace_ids(*arguments), *by_the_paper(*arguments))
    split, whole = trace_ids(*arguments, "gradient"), trace_ids(*arguments[:-1], "all", "gradient")
    assert_close(split.log_effects, whole.position_effects[..., 49:].sum(-1), atol=1e-4, rtol=1e-3)


def test_zero_noise_changes_nothing_and_is_flagged(model):
    found = trace_ids(model, PROMPT, ANSWER, Noise(0))
    assert found.flagged
    assert_close(found.p_restored, found.p_clean.expand_as(found.p_restored))
    assert found.scores.abs().max() < 1e-3
    estimate = trace_ids(model, PROMPT, ANSWER, Noise(0), method="gradient")
    assert not (estimate.log_effects.any() or estimate.position_effects.any() or estimate.head_effects.any())


def test_an_empty_answer_has_zero_scores(model):
    found = mechuq.trace(model, "Who?", answer=" ")
    assert found.flagged and found.tokens == []
    assert torch.equal(found.scores, torch.zeros(2, tiny.N_LAYERS))


def test_draws_are_averaged(model):
    noise = Noise(0.3, draws=3)
    singles = [trace_ids(model, PROMPT, ANSWER, draw) for draw in noise.draw(model, torch.ones(14, dtype=torch.bool))]
    assert not torch.allclose(singles[0].p_corrupt, singles[1].p_corrupt)
    assert_close(trace_ids(model, PROMPT, ANSWER, noise).p_restored, sum(one.p_restored for one in singles) / 3)


def test_relative_noise_follows_gemmas_scaled_embeddings(model_of):
    model = model_of("gemma2")
    assert model.embedding_spread == pytest.approx(0.2 * tiny.D_MODEL**0.5, rel=0.1)
    assert trace_ids(model, PROMPT, ANSWER, Noise(3, relative=True)).noise_ratio == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("options", "span"),
    [({}, "query"), ({"preset": "paper"}, "prompt"), *(({"noise": Noise(span=s)}, s) for s in ("context", "question"))],
)
def test_trace_puts_noise_on_the_span(model, options, span):
    prompt = mechuq.model.prompts.Prompter(model.text).prompt(mechuq.Example("", "Who?", "It was Ann."))
    noise = Noise().draw(model, prompt.mask(span))[0]
    assert torch.equal(noise.any(-1), prompt.mask(span))
    assert noise[prompt.mask(span)].std() == pytest.approx(0.15, rel=0.2)
    expected = oracle.trace(tiny.hf_model(), prompt.ids, torch.tensor(model.text.encode_answer("Ann")), noise)
    assert_logs_close(mechuq.trace(model, "Who?", "It was Ann.", "Ann", **options), *expected)


@pytest.mark.parametrize(
    "options", [{}, {"restore": "answer"}, {"method": "gradient"}, {"noise": Noise(span="question")}]
)
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_the_passes_that_wrote_an_answer_serve_as_the_clean_one(model_of, name, options, monkeypatch):
    def traced():
        with mock.patch.object(passes, "one_pass", wraps=passes.one_pass) as counted:
            found = mechuq.trace(model, "Who?", "It was Ann.", decoding=mechuq.Decoding(4), **options)
        return found, counted.call_count

    model = model_of(name)
    reused, fewer = traced()
    monkeypatch.setattr(tracer, "clean_pass", lambda *arguments: None)
    anew, more = traced()
    assert fewer == more - 1 and len(anew.p_clean) > 1
    for field in ("p_clean", "p_restored", "log_effects", "position_effects", "head_effects"):
        assert_close(getattr(reused, field), getattr(anew, field), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_prompts_of_several_attention_blocks_equal_hugging_face(model_of, name):
    prompt, noise = tiny.random_ids(600), noise_on(30, 600, 600)
    assert_logs_close(
        trace_ids(model_of(name), prompt, ANSWER, noise), *oracle.trace(tiny.hf_model(name), prompt, ANSWER, noise)
    )


def test_a_prefix_cache_serves_different_prompts(model):
    prefix, other = PrefixCache(model), torch.cat([PROMPT[:4], tiny.random_ids(10, seed=5)])
    for prompt, start in ((PROMPT, 8), (other, 10), (PROMPT, 3), (PROMPT, 11)):
        found = trace_ids(model, prompt, ANSWER, noise_on(start, 13), prefix=prefix)
        assert_close(found.p_restored, trace_ids(model, prompt, ANSWER, noise_on(start, 13)).p_restored)


@pytest.mark.parametrize("name", [*tiny.SUPPORTED, *tiny.FURTHER])
def test_a_batch_of_unequal_answers_is_traced_as_each_is_by_the_paper(model_of, name, monkeypatch):
    model, subjects = model_of(name), []
    for shared, own, length in ((8, 5, 3), (8, 1, 0), (3, 14, 1), (8, 2, 6)):
        prompt = torch.cat([PROMPT[:shared], tiny.random_ids(own, seed=own)])
        noise = mechuq.Noise(0.3, seed=own).draw(model, torch.arange(len(prompt)) >= shared)
        subjects.append(Subject(prompt, tiny.random_ids(length, seed=length), noise))
    for restore in ("all", "answer"):
        for subject, found in zip(subjects, trace_batch(model, subjects, restore), strict=True):
            if len(subject.answer):
                assert_logs_close(found, *by_the_paper(model, *subject[:2], subject.draws[0], restore))
            assert found.p_restored.shape == (2, tiny.N_LAYERS, len(subject.answer))
    together = trace_batch(model, subjects, method="gradient")
    monkeypatch.setattr(model, "fast", False)
    for subject, found in zip(subjects, together, strict=True):
        expected = trace_ids(model, *subject[:3], method="gradient")
        for part in ("position_effects", "head_effects"):
            assert_close(getattr(found, part), getattr(expected, part), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_float32_results(folder_of, model, dtype):
    half = mechuq.load(folder_of("llama"), dtype=dtype)
    found, expected = (trace_ids(one, PROMPT, ANSWER, noise_on(8, 12)) for one in (half, model))
    assert found.scores.dtype == torch.float32
    assert_close(found.p_restored.log(), expected.p_restored.log(), atol=0.25, rtol=0)
    assert (found.log_effects - expected.log_effects).norm() < 0.3 * expected.log_effects.norm()


def test_values_that_are_not_finite_are_reported(model):
    with pytest.raises(MechuqError, match="not finite"):
        trace_ids(model, PROMPT, ANSWER, noise_on(8, 12) + torch.inf)


@pytest.mark.filterwarnings("ignore")  # looking at every object wakes deprecated ones
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_traces_keep_no_tensors(model, method):
    def tensors_after(count):
        for _ in range(count):
            trace_ids(model, PROMPT, ANSWER, method=method)
        gc.collect()
        return sum(type(found) is torch.Tensor for found in gc.get_objects())

    assert tensors_after(1) == tensors_after(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "fast"}, "Unknown tracing method"),
        ({"restore": "some"}, "Unknown restore"),
        ({"noise": torch.zeros(3, 3)}, r"shape \[14, 32\]"),
        ({"noise": Noise(span="context")}, "pass a noise tensor"),
        ({"prompt_ids": torch.tensor([5000])}, "outside the model's vocabulary"),
        ({"prompt_ids": torch.ones(2, 3, dtype=torch.long)}, "one sequence"),
        ({"prompt_ids": tiny.random_ids(2000)}, "more than the 1024"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(MechuqError, match=message):
        trace_ids(model, **{"prompt_ids": PROMPT, "answer_ids": ANSWER} | options)


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_trace_shows_itself(model, method):
    found = mechuq.trace(model, "Who?", answer="<b>$a$", method=method)
    assert "".join(found.tokens) == found.answer == "<b>$a$"
    assert found.to_frame().query("module == 'mlp'")["log_effect"].tolist() == found.log_effects[1].tolist()
    shown = found._repr_mimebundle_()["application/vnd.plotly.v1+json"]
    assert [drawn["type"] for drawn in shown["data"]] == ["scatter", "heatmap"] * 2
    assert "&lt;b&gt;&#36;a&#36;" in shown["layout"]["title"]["text"]


def test_effects_by_head_and_position_have_maps(model):
    found = mechuq.trace(model, "Who is <b>?", answer="Ann", method="gradient")
    assert_close(torch.tensor(mechuq.plots.head_map(found).data[0].z), found.head_effects.T)
    assert "&lt;" in mechuq.plots.position_map(found).layout.yaxis.ticktext

    other = torch.cat([PROMPT[:5], PROMPT[5:].flip(0)])
    sites = ["resid_pre", "mlp_out", "attn_out"]
    patch = mechuq.patch(model, PROMPT, other, lambda logits: logits[0, -1, 7], method="gradient", sites=sites)
    figure = mechuq.plots.position_map(patch, list("abcdefghijklmn"))
    assert [title.text for title in figure.layout.annotations] == ["Residual stream", "MLP", "Attention"]
    assert figure.layout.yaxis.ticktext[0] == "f"
    assert_close(torch.tensor(figure.data[1].z), patch.position_effects[1, :, 5:].T)
    with pytest.raises(MechuqError, match='method="gradient" gives them'):
        mechuq.plots.head_map(mechuq.trace(model, "Who?", answer="Ann"))
