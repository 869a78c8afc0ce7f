"""Sweeps by position, head and neuron, against TransformerLens's own patching and the plain loop."""

import numpy as np
import pytest
import torch
from transformer_lens import patching

import mechuq
from mechuq import Marked, MechuqError, Noise, Patch, metrics
from mechuq.engine import passes
from mechuq.engine.blocks import blocks_of
from mechuq.patching import trials
from mechuq.patching.grid import SITES
from tests import tiny
from tests.tiny import N_LAYERS, random_ids

CLEAN = random_ids(7)
CORRUPT = torch.cat([CLEAN[:2], random_ids(2, seed=1), CLEAN[4:]])
DIFFERENCE = metrics.logit_difference(5, 6)
FACTS = [Marked("The capital of Peru is", subject="Peru"), Marked("What is the sum it", subject="the")]


def close(found, expected, atol=2e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-4, equal_nan=True)


def difference(logits):
    return logits[0, -1, 5] - logits[0, -1, 6]


@pytest.mark.parametrize(
    ("site", "by", "theirs"),
    [
        ("resid_pre", "position", "get_act_patch_resid_pre"),
        ("mlp_out", "position", "get_act_patch_mlp_out"),
        ("z", "head", "get_act_patch_attn_head_out_all_pos"),
        ("q", "head", "get_act_patch_attn_head_q_all_pos"),
        ("k", "head", "get_act_patch_attn_head_k_all_pos"),
        ("pattern", "head", "get_act_patch_attn_head_pattern_all_pos"),
        ("v", ("position", "head"), "get_act_patch_attn_head_v_by_pos"),
    ],
)
@torch.no_grad()
def test_a_sweep_equals_the_lens_own(model_of, site, by, theirs):
    lens = model_of("gpt2").lens
    expected = getattr(patching, theirs)(lens, CORRUPT[None], lens.run_with_cache(CLEAN[None])[1], difference)
    for metric in (DIFFERENCE, difference):
        found = mechuq.patch(lens, CLEAN, CORRUPT, metric, sites=[site], by=by)
        close(found.restored[0], expected)
    assert found.exact.all() and found.effects.abs().max() > 0.05


@pytest.mark.parametrize("name", [*tiny.MODELS, *tiny.FURTHER])
def test_every_site_equals_the_plain_loop(model_of, name):
    model = model_of(name)
    sites = [site for site in SITES if model.has_site(site)]
    options = {"sites": sites, "by": "position", "positions": [3], "layers": [0, 2]}
    found, plain = (
        mechuq.patch(model, CLEAN, CORRUPT, DIFFERENCE, method=way, **options) for way in ("exact", "reference")
    )
    close(found.restored, plain.restored)
    assert {"q", "k", "v", "z"} <= {*sites} and found.effects.abs().amax(1).min() > 1e-4
    assert not model.is_fast or {*sites} - {"post", "pattern"} <= {*blocks_of(model).sites}


@pytest.mark.parametrize(
    "options",
    [
        {"by": "position", "window": 3, "sites": ["mlp_out"], "layers": [0, 3]},
        {"by": "head", "sites": ["z", "k"], "direction": "corrupt", "layers": 1, "positions": "last token"},
        {"by": ("neuron", "position"), "neurons": [3, 40], "layers": 1},
        {"heads": [0, 2], "window": 2, "positions": "subject"},
        {"by": "head", "ablate": "mean", "layers": 2},
        {"by": "position", "ablate": "zero", "sites": ["resid_mid"], "layers": 1},
    ],
)
def test_unequal_prompts_under_noise_equal_the_plain_loop(model, monkeypatch, options):
    monkeypatch.setattr(trials, "_TOKENS_WORTH_A_PASS", 1)
    arguments = (model, FACTS, Noise(0.5, draws=2, on="subject"), metrics.log_probability([5, 9]))
    plain = mechuq.patch(*arguments, method="reference", **options)
    assert plain.each.nan_to_num().abs().max() > 0.01
    for fast in (True, False):
        monkeypatch.setattr(model, "fast", fast)
        close(mechuq.patch(*arguments, **options).each, plain.each)


@torch.no_grad()
def test_heads_as_pairs_are_patched_alone_or_together(model):
    pairs, arguments = [(3, 0), (1, 2), (1, 1)], (model, CLEAN, CORRUPT, DIFFERENCE)
    every, found = (mechuq.patch(*arguments, by="head", heads=heads).to_frame() for heads in (None, pairs))
    found = found.dropna(subset="effect").merge(every, on=["layer", "head"])
    assert [*zip(found["layer"], found["head"], strict=True)] == sorted(pairs)
    np.testing.assert_allclose(found["effect_x"], found["effect_y"], atol=2e-4)
    hooks = mechuq.hooks.restore(model.lens.run_with_cache(CLEAN[None])[1], None, "z", heads=pairs)
    together = mechuq.patch(*arguments, heads=pairs, layers=2, window=3).restored[0, 0]
    close(together, difference(model.lens.run_with_hooks(CORRUPT[None], fwd_hooks=hooks)))


def test_hooks_corrupt_a_sweep_by_position(model):
    hooks = mechuq.Edit.ablate("attn_out", 1, positions=[2]).hooks()
    found, plain = (
        mechuq.patch(model, CLEAN, hooks, lambda logits: logits[0, :, 3], by="position", layers=[1, 2], method=way)
        for way in ("exact", "reference")
    )
    assert found.restored.shape == (2, 2, 7, 7)
    close(found.restored, plain.restored)
    close(found.restored[0, 0, 2], found.clean)


@torch.no_grad()
def test_ablations_equal_hugging_faces_hooks(model):
    oracle, seen = tiny.hf_model(), []
    mlp, prompts = oracle.model.layers[1].mlp, torch.stack([CLEAN, CLEAN.flip(0)])
    with mlp.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        oracle(prompts)
    for ablate, value in (("zero", 0), ("mean", seen[0].mean(0))):
        with mlp.register_forward_hook(lambda module, inputs, output, value=value: output * 0 + value):
            logits = oracle(prompts).logits[:, -1]
        found = mechuq.patch(model, prompts, None, DIFFERENCE, sites=["mlp_out"], layers=1, ablate=ablate)
        close(found.restored[0, 0], (logits[:, 5] - logits[:, 6]).mean())
    close(found.normalised, 1 - found.restored / found.clean)


@torch.no_grad()
def test_the_ready_metrics_equal_torchs_distributions(model):
    clean, corrupt = (
        torch.distributions.Categorical(logits=tiny.hf_model()(ids[None]).logits[0, -1]) for ids in (CLEAN, CORRUPT)
    )
    letter = model.tokenizer.convert_tokens_to_ids("Z")
    for metric, expected in (
        (metrics.kl(), torch.distributions.kl_divergence(clean, corrupt)),
        (metrics.entropy(), corrupt.entropy()),
        (metrics.log_probability("Z"), corrupt.logits[letter]),
        (metrics.probability(letter), corrupt.probs[letter]),
    ):
        close(mechuq.patch(model, CLEAN, CORRUPT, metric, layers=0).corrupt, expected)


@pytest.mark.parametrize(("worth_a_pass", "unpatched"), [(32, 2 * 7), (1, 2 + 2 * 5)])
def test_a_branch_computes_nothing_before_its_layer_or_position(model, monkeypatch, worth_a_pass, unpatched):
    monkeypatch.setattr(trials, "_TOKENS_WORTH_A_PASS", worth_a_pass)
    work, one_pass = [], passes.one_pass

    def counting(model, rows, **options):
        work.extend((N_LAYERS - row.first_layer) * row.count for row in rows)
        return one_pass(model, rows, **options)

    monkeypatch.setattr(passes, "one_pass", counting)
    found = mechuq.patch(model, CLEAN, CORRUPT, DIFFERENCE, sites=["resid_pre"], by="position")
    assert sum(work) == N_LAYERS * unpatched + (4 + 3 + 2 + 1) * (5 + 4 + 3 + 2 + 1)
    assert not found.effects[..., :2].any()


def test_prompts_are_aligned_by_their_spans(model):
    noise, options = Noise(0.5, on="subject"), {"by": "position", "sites": ["resid_pre"]}
    found = mechuq.patch(model, FACTS, noise, DIFFERENCE, **options)
    assert found.axes["position"] == [
        "start", "subject, first", "subject, middle", "subject, last", "after subject", "last token",
    ]  # fmt: skip
    alone = mechuq.patch(model, FACTS[0], noise, DIFFERENCE, **options)
    tokens = [token.strip() for token in alone.tokens]
    close(found.each[0, 0, ..., 3], alone.effects[..., tokens.index("u")])
    close(found.each[0, 0, ..., 2], alone.effects[..., tokens.index("P") + 1 : tokens.index("u")].mean(-1))
    close(found.each[0, 0, ..., 5], alone.effects[..., -1])
    assert found.each[1, 0, ..., 2].isnan().all() and found.effects.isfinite().all()
    unmarked = mechuq.patch(model, [CLEAN, CLEAN[2:]], Noise(0.5), DIFFERENCE, layers=0, **options)
    assert unmarked.axes["position"] == list(range(-7, 0))


@pytest.mark.parametrize("options", [{"by": "head_position", "sites": ["z", "v", "pattern"]}, {"by": "neuron"}, {}])
def test_estimates_of_a_small_corruption_are_nearly_exact(model, options):
    arguments = (model, FACTS, Noise(0.002, on="subject"), DIFFERENCE)
    exact = mechuq.patch(*arguments, layers=[1, 3], **options).effects
    for method in ("gradient", "screened"):
        found = mechuq.patch(*arguments, layers=[1, 3], method=method, **options)
        close(found.effects, exact, atol=0.05 * exact.nan_to_num().abs().max())


def test_screening_finds_the_largest_cells_and_says_which_are_exact(model):
    arguments = (model, CLEAN, CORRUPT, metrics.entropy())
    exact, found = (mechuq.patch(*arguments, by="neuron", method=way, share=0.4) for way in ("exact", "screened"))
    close(found.effects[found.exact], exact.effects[found.exact])
    assert found.exact.flatten()[exact.effects.flatten().abs().topk(10).indices].sum() >= 9
    assert found.exact.sum() == found.screening.largest + found.screening.sampled < 128
    errors = (found.effects - exact.effects).abs()[~found.exact]
    assert errors.mean() / 3 < found.screening.mean_error < 3 * errors.mean()
    assert "mark estimates" in found.plot().layout.title.text and "of them estimates" in repr(found)


def test_a_result_has_its_spread_a_table_figures_and_a_file(model, tmp_path):
    for by in ("layer", "position", "head", "neuron", ("head", "position")):
        found = mechuq.patch(model, FACTS, Noise(0.5, draws=3, on="subject"), DIFFERENCE, by=by, method="gradient")
        assert "estimates" in found.plot(normalised=True).layout.title.text
    each = found.each[..., -1].numpy()
    np.testing.assert_allclose(found.spread()[..., -1], each.std((0, 1), ddof=1), atol=1e-5)
    np.testing.assert_allclose(found.spread("prompts")[..., -1], each.mean(1).std(0, ddof=1), atol=1e-5)
    np.testing.assert_allclose(found.spread("draws")[..., -1], each.var(1, ddof=1).mean(0) ** 0.5, atol=1e-5)
    table = found.to_frame().set_index(["site", "layer", "head", "position"])
    assert table.loc[("z", 2, 1, "last token"), "effect"] == found.effects[0, 2, 1, -1]
    found.save(path := tmp_path / "found.safetensors")
    found.save(path)
    assert Patch.load(path).to_frame().equals(found.to_frame())
    path.write_text("my notes")
    for action in (Patch.load, found.save):
        with pytest.raises(MechuqError, match="not a saved result"):
            action(path)


def test_a_trace_shows_how_it_depends_on_the_noise(model):
    trace = mechuq.trace(model, "Who wrote Hamlet?", answer="Ada", noise=Noise(1.0, draws=3, on="Hamlet"))
    first = mechuq.trace(model, "Who wrote Hamlet?", answer="Ada", noise=Noise(1.0, on="Hamlet"))
    close(trace.by_draw[0], first.scores, atol=1e-3)
    assert trace.to_frame()["spread"].max() > 0 and "of 3 draws" in trace.plot().layout.title.text
    assert first.spread is None and "draw" not in first.plot().layout.title.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "token"}, "Unknown axis"),
        ({"by": "head", "sites": ["mlp_out"]}, "has no heads"),
        ({"by": ("head", "neuron")}, "not both"),
        ({"by": "head", "heads": [4]}, "from 0 to 3"),
        ({"heads": [(1, 0)], "layers": 2}, "None of the heads"),
        ({"sites": ["pattern"], "ablate": "mean"}, "no mean"),
        ({"positions": [9]}, "no position 9"),
        ({"positions": [True, False]}, "no position"),
        ({"sites": ["z", "z"]}, "each site once"),
        ({"positions": "subject"}, "not a marked span"),
        ({"metric": metrics.kl(), "direction": "corrupt", "method": "gradient"}, "no slope"),
        ({"metric": lambda logits: logits[0, -1, 3].item(), "method": "screened"}, "needs the metric's gradient"),
        ({"corrupt": None}, "how to ablate"),
        ({"clean": [CLEAN, CLEAN]}, "pair up"),
        ({"metric": metrics.log_probability([1, 2])}, "2 tokens for 1 prompts"),
        ({"clean": Marked("a b a", name="a")}, "occurs 2 times"),
        ({"clean": [FACTS[0], "Other"], "corrupt": Noise()}, "the same names"),
        ({"clean": [CLEAN, CLEAN[1:]], "corrupt": Noise(), "metric": lambda x: x[0, :, 0]}, "another shape"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.patch(model, **{"clean": CLEAN, "corrupt": CORRUPT, "metric": DIFFERENCE} | options)


def test_positions_and_layers_come_in_any_usual_form(model):
    def effects(**where):
        return mechuq.patch(model, CLEAN, CORRUPT, DIFFERENCE, **where).effects

    close(effects(positions=CLEAN != CORRUPT, layers=np.arange(2)), effects(positions=[2, 3], layers=[0, 1]))
    found = mechuq.patch(model, "Z Q Z", Noise(on=[1, 2]), DIFFERENCE, by="position", positions=("Z", 1))
    assert found.axes["position"] == [len(found.tokens) - 1]
    assert effects(sites=["q", "k"], heads=[3]).isnan().all(1).tolist() == [False, True]


def test_a_column_that_one_prompt_lacks_is_normalised_by_the_others_gap(model):
    arguments, options = (Noise(0.5, on="subject"), DIFFERENCE), {"by": "position", "layers": 1}
    both, alone = (mechuq.patch(model, prompts, *arguments, **options) for prompts in (FACTS, FACTS[0]))
    close(both.normalised[..., 2], both.effects[..., 2] / (alone.clean - alone.corrupt))
    close(both.restored[..., 2], both.effects[..., 2] + alone.corrupt)


def test_first_tokens_are_averaged_only_with_each_other(model):
    prompts, options = [CLEAN, CLEAN[:5]], {"ablate": "mean", "sites": ["resid_pre"], "by": "position", "layers": 2}
    found = mechuq.patch(model, prompts, None, DIFFERENCE, **options)
    close(found.each[[0, 1], 0, 0, 0, [0, 2]], torch.zeros(2))  # each prompt's first token, which is the same in both
    assert found.each[0, 0, 0, 0, -1].abs() > 0.01
