"""Current families against Hugging Face's own hooks, on prompts that are longer than their windows."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Edit, MechuqError
from mechuq.dud import trace_ids
from mechuq.engine import Row, forward, greedy, prefill, recurrence
from mechuq.methods import registry
from mechuq.model.prompts import Prompt
from mechuq.patching import estimates
from tests import oracle, tiny

pytestmark = pytest.mark.skipif(tiny.LENS_3, reason="3.9 lacks most of these families")

PROMPT, ANSWER = tiny.random_ids(2 * tiny.WINDOW), tiny.random_ids(3, seed=1)
NOISE = torch.randn(len(PROMPT), tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
NOISE[:5] = 0  # so that a prefix is cached
HYBRIDS = ["qwen3_5_text", "lfm2"]
plain = cache(tiny.hf_model)


@pytest.fixture(scope="session")
def family(folder_of, model_of):
    """To `model_of`, which other tests share, a dash means a HookedTransformer."""
    return cache(lambda name: mechuq.load(folder_of(name), "cpu") if "-" in name else model_of(name))


def table():
    """The manual's, by the name of each tiny model."""
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    rows = [line.split(" | ") for line in page.split("| Family |")[1].split("\n\n")[0].splitlines()[2:]]
    return {
        name + "-inputs" * ("inputs" in kinds): [cell.strip(" |") for cell in cells]
        for _, kinds, *cells in rows
        for name in re.findall(r"`(\w+)`", kinds)
    }


@pytest.mark.parametrize("name", [*tiny.SUPPORTED, *tiny.FURTHER, *tiny.FAMILIES])
def test_the_manuals_table_is_true(family, name):
    model = family(name)

    def share(*sites):
        counts = {len(model.layers_with(site)) for site in sites}
        return "all" if counts == {model.n_layers} else "some" if any(counts) else "none"

    found = [share("z"), share("q", "k", "v"), share("post"), "yes" if model.is_additive else "no"]
    assert table()[name] == ["fast" if model.is_fast else "slow", *found]


@pytest.mark.parametrize("name", ["lfm2", "gemma4_text-inputs"])
def test_every_method_runs_where_layers_differ_most(family, run_in, name):
    methods = [name for name, method in registry.all_methods().items() if not method.helpers]
    methods.remove("verbalized")  # for which a random model has no number to say
    run = run_in(methods=methods, model=family(name), limit=1)
    assert not [error for method in run.methods for error in run.results(method)["error"].dropna()]


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_dud_equals_hugging_faces_hooks(family, name):
    found = trace_ids(family(name), PROMPT, ANSWER, NOISE)
    # Granite scales its embeddings after the module that gives them, and `hook_embed` shows them scaled.
    noise = NOISE / getattr(plain(name).config, "embedding_multiplier", 1)
    clean, corrupted, restored = oracle.trace(plain(name), PROMPT, ANSWER, noise)
    for own, expected in ((found.p_clean, clean), (found.p_corrupt, corrupted), (found.p_restored, restored)):
        assert_close(own.log(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", tiny.FAMILIES)
@torch.no_grad()
def test_a_head_and_a_neuron_are_hugging_faces(family, name):
    model, blocks = family(name), oracle.blocks(plain(name))
    edits = [Edit.ablate("z", model.layers_with("z")[-1], heads=[1])]
    edits += [Edit.ablate("post", layer, neurons=[7]) for layer in model.layers_with("post")[:1]]
    with_heads, *with_neurons = (blocks[edit.layers[0]] for edit in edits)
    with oracle.without_head(with_heads, 1, of=4), oracle.without_neuron(with_neurons, 7):
        expected = plain(name)(PROMPT[None]).logits
    with model.edited(edits):
        assert_close(model.readout(model.states(PROMPT)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*HYBRIDS, "gemma4_text-inputs"])
@pytest.mark.parametrize("fast", [True, False])
@torch.no_grad()
def test_a_batch_generates_what_hugging_face_does_for_each_prompt(family, name, fast, monkeypatch):
    model = family(name)
    monkeypatch.setattr(model, "fast", fast)
    prompts = [PROMPT, PROMPT[:15], torch.cat([PROMPT[:9], ANSWER]), PROMPT[:1]]
    starts = prefill(model, [Prompt(ids) for ids in prompts], room=20)
    for ids, (answer, reading) in zip(prompts, greedy(model, starts, mechuq.Decoding(4, multiline=True)), strict=True):
        logits = plain(name)(torch.cat([ids, answer.ids])[None]).logits[0, len(ids) - 1 : -1]
        assert len(answer.ids) and torch.equal(answer.ids, logits.argmax(-1))
        assert_close(reading.log_probs, logits.log_softmax(-1).amax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_step_of_a_hybrid_reads_one_token_of_every_row_at_once(family, name, monkeypatch):
    model, shapes, run = family(name), set(), recurrence._run
    starts = prefill(model, [Prompt(PROMPT), Prompt(PROMPT[3:])], room=4)
    monkeypatch.setattr(recurrence, "_run", lambda mixer, x, before: shapes.add(x.shape[:2]) or run(mixer, x, before))
    greedy(model, starts, mechuq.Decoding(2, multiline=True))
    assert shapes == {(2, 1)}


@pytest.mark.parametrize("name", [*HYBRIDS, "gemma4_text-inputs"])
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_are_the_same_on_both_paths(family, name, recompute, monkeypatch):
    monkeypatch.setattr(estimates, "_must_recompute", lambda *_: recompute)
    fast = trace_ids(family(name), PROMPT, ANSWER, NOISE, method="gradient")
    monkeypatch.setattr(family(name), "fast", False)
    slow = trace_ids(family(name), PROMPT, ANSWER, NOISE, method="gradient")
    assert_close(fast.scores, slow.scores, atol=1e-4, rtol=1e-3)


def test_a_model_that_also_reads_images_is_left_whole_and_is_the_one_that_load_gives(family):
    whole = tiny.hf_model("mistral3")
    before = tiny.snapshot(whole)
    assert mechuq.Model(whole, tiny.tokenizer()).fingerprint == family("mistral3").fingerprint
    assert tiny.snapshot(whole) == before


def test_a_site_is_refused_and_not_its_model(family):
    with pytest.raises(MechuqError, match=r"heads only in the layers \[2\]"):
        forward(family("lfm2"), [Row(PROMPT, edits=[Edit.ablate("z", 0, heads=[1])])])
    with pytest.raises(MechuqError, match="a change there has no effect"):
        forward(family("gemma4_text"), [Row(PROMPT, edits=[Edit.ablate("pattern", 0)])])
    mamba = mechuq.Model(tiny.hf_model("mamba"), tiny.tokenizer())
    assert_close(mamba.readout(mamba.states(PROMPT)), plain("mamba")(PROMPT[None]).logits, atol=1e-4, rtol=0)
    with pytest.raises(MechuqError, match="hook_mlp_out is missing"):
        trace_ids(mamba, PROMPT, ANSWER)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_the_slow_path_scores_attention_in_float32(dtype):
    narrow = tiny.hf_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for block in narrow.model.layers:  # in a pair of dimensions that hardly turns, so that all scores rise alike
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj):
            projection.bias[3::8], projection.weight[3::8] = 512, 0
    model = mechuq.Model(narrow.to(dtype), tiny.tokenizer())
    found = model.readout(model.plain_states(PROMPT))
    expected = narrow.float()(PROMPT[None]).logits
    assert (found - expected).norm() < 0.1 * expected.norm()
