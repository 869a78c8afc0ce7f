import json

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from transformer_lens import patching

import mechuq
from mechuq import MechuqError, hooks
from tests import tiny

CLEAN = tiny.random_ids(9)
LLAMAS = [name for name in tiny.MODELS if name.startswith("llama")]


def logit_difference(logits):
    return logits[0, -1, 5] - logits[0, -1, 6]


def lens_own_patching(lens, corrupt, site):
    """TransformerLens's patching by layer, with every position restored."""

    def whole(activation, index, clean):
        return clean

    cache = lens.run_with_cache(CLEAN[None])[1]
    return patching.generic_activation_patch(lens, corrupt[None], cache, logit_difference, whole, site, ["layer"])


@pytest.mark.parametrize("name", [*LLAMAS, "gpt2"])
@torch.no_grad()
def test_other_ids_equal_the_lens_own_patching(model_of, name):
    lens, corrupt = model_of(name).lens, torch.cat([CLEAN[:4], tiny.random_ids(2, seed=1), CLEAN[6:]])
    sites = ("attn_out", "mlp_out", "resid_pre", "resid_post")
    expected = torch.stack([lens_own_patching(lens, corrupt, site) for site in sites])
    for options in ({}, {"last": 1}, {"last": 2, "memory": 1}, {"method": "reference"}):
        found = mechuq.patch(lens, CLEAN, corrupt=corrupt, metric=logit_difference, sites=sites, **options)
        assert_close(found.restored, expected, atol=1e-4, rtol=0)
    assert_close(found.clean, logit_difference(lens(CLEAN[None])), atol=1e-4, rtol=0)
    assert_close(found.effects, expected - logit_difference(lens(corrupt[None])), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "point", ["hook_embed", "blocks.1.hook_resid_pre", "blocks.2.attn.hook_v", "blocks.3.hook_attn_out"]
)
@pytest.mark.parametrize("name", LLAMAS)
@torch.no_grad()
def test_hooks_written_for_one_row_corrupt_every_branch(model_of, name, point):
    def ablate(activation, hook):
        activation[0, [2, 8]] = 0

    lens = model_of(name).lens
    cache = lens.run_with_cache(CLEAN[None])[1]
    plain = [
        logit_difference(
            lens.run_with_hooks(CLEAN[None], fwd_hooks=[(point, ablate), *hooks.restore(cache, layer, site)])
        )
        for site in hooks.MODULES
        for layer in range(tiny.N_LAYERS)
    ]
    for memory in (None, 1):
        found = mechuq.patch(lens, CLEAN, [(point, ablate)], logit_difference, last=1, memory=memory)
        assert_close(found.restored.flatten(), torch.stack(plain), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_noise_hook_equals_the_lens_own_patching(model):
    noise = hooks.noise(torch.randn(5, tiny.D_MODEL, generator=torch.Generator().manual_seed(0)))
    cache = model.lens.run_with_cache(CLEAN[None])[1]
    with model.lens.hooks(fwd_hooks=noise):
        by_position = patching.get_act_patch_mlp_out(model.lens, CLEAN[None], cache, logit_difference)
    found = mechuq.patch(model, CLEAN, noise, logit_difference, last=1, restore="last")
    assert_close(found.restored[1], by_position[:, -1], atol=1e-4, rtol=0)


def test_a_metric_may_be_any_tensor(model):
    found = mechuq.patch(model, CLEAN, CLEAN.flip(0), lambda logits: logits[0, :, :3])
    assert found.restored.shape == (2, tiny.N_LAYERS, 9, 3)
    assert_close(found.clean, tiny.hf_model()(CLEAN[None]).logits[0, :, :3], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corrupt": CLEAN[:3]}, "must match"),
        ({"corrupt": [("blocks.9.hook_mlp_out", print)]}, "no hook point named"),
        ({"corrupt": [("ln_final.hook_scale", print)]}, "after every layer"),
        ({"corrupt": [("hook_embed", lambda x, hook: x + torch.randn_like(x))]}, "is random"),
        ({"restore": "last", "positions": [2]}, "not both"),
        ({"sites": ["mlp"]}, "Unknown site"),
        ({"last": 10}, "last 10 positions of 9"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.patch(model, CLEAN, **{"corrupt": CLEAN, "metric": logit_difference} | options)


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize("point", ["blocks.1.mlp.hook_out", lambda name: name == "blocks.1.mlp.hook_out"])
def test_a_hook_comes_before_the_restoration_under_any_name(model, point, method):
    def effects(name):
        halved = [(name, lambda activation, hook: activation / 2)]
        return mechuq.patch(model, CLEAN, halved, logit_difference, method=method).effects

    expected = effects("blocks.1.hook_mlp_out")
    assert expected[1, 1].abs() > 0.01
    assert_close(effects(point), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["exact", "reference", "gradient"])
def test_a_corrupting_edit_of_resid_mid_reaches_the_skip_connection(model, method):
    ids, ablate = tiny.random_ids(6), mechuq.Edit.ablate("resid_mid", 1, positions=[2, 5])
    found = mechuq.patch(model, ids, ablate.hooks(), lambda logits: logits[0, -1, 7], method=method)
    with torch.no_grad():
        expected = model.lens.run_with_hooks(ids[None], fwd_hooks=ablate.hooks())[0, -1, 7]
    torch.testing.assert_close(found.corrupt, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_sweep_by_layer_of_format_version_1_gets_its_gaps(model, tmp_path, method):
    found = mechuq.patch(model, CLEAN, CLEAN.flip(0), lambda logits: logits[0, -1, :3], method=method)
    names = ("clean", "corrupt", "restored", "effects", "position_effects", "head_effects", "exact", "each")
    tensors = {name: value.contiguous().clone() for name in names if (value := getattr(found, name)) is not None}
    plain = dict.fromkeys([*{*names} - {*tensors}, "gaps", "screening"])
    plain |= {name: getattr(found, name) for name in ("sites", "axes", "direction", "metric", "tokens")}
    safetensors.torch.save_file(tensors, tmp_path / "old", {"mechuq_patch": json.dumps(plain | {"format_version": 1})})
    loaded = mechuq.Patch.load(tmp_path / "old")
    assert_close(loaded.normalised, found.normalised)
    assert loaded.prompt == found.prompt and loaded.ids is None
