"""Path patching against TransformerLens's split inputs, Wang et al.'s algorithm in its hooks, and the plain loop."""

from functools import partial

import pandas as pd
import pytest
import torch

import mechuq
from mechuq import Edit, MechuqError, Noise, Patch
from mechuq.engine import passes
from tests import tiny
from tests.patching.test_sweeps import CLEAN, CORRUPT, DIFFERENCE, FACTS, close, difference

MANY = [("q", 2, 1), ("kv", 2, 0), ("mlp", 1), ("mlp", 2), ("v", 3), "logits"]


def swept(model, **options):
    return mechuq.patch(model, CLEAN, CORRUPT, DIFFERENCE, **options)


@pytest.mark.parametrize("name", ["gpt2", *(["llama-hooked", "gpt_neox-hooked"] if tiny.LENS_3 else [])])
@torch.no_grad()
def test_direct_paths_equal_the_lens_split_inputs(model_of, folder_of, name):
    lens = model_of(name).lens if "hooked" in name else mechuq.load(folder_of(name), "cpu").lens
    to = [("q", 2, 1), ("k", 2, 0), ("v", 3, 1), ("mlp", 2)]
    found, plain = (swept(lens, by="head", layers=[0, 1], to=to, method=way) for way in ("exact", "reference"))
    clean, corrupt = (lens.run_with_cache(ids[None])[1] for ids in (CLEAN, CORRUPT))

    def add(resid, hook, change, head=None):
        resid = resid.clone()
        resid[(0, slice(None)) if head is None else (0, slice(None), head)] += change
        return resid

    lens.set_use_split_qkv_input(True), lens.set_use_hook_mlp_in(True)
    try:
        for layer, head in [(0, 0), (0, 3), (1, 2)]:
            z = f"blocks.{layer}.attn.hook_z"
            change = (clean[z] - corrupt[z])[0, :, head] @ lens.W_O[layer, head]
            hooks = [
                (f"blocks.{at}.hook_{site}_input", partial(add, change=change, head=one)) for site, at, one in to[:3]
            ]
            hooks.append(("blocks.2.hook_mlp_in", partial(add, change=change)))
            expected = difference(lens.run_with_hooks(CORRUPT[None], fwd_hooks=hooks))
            close(found.restored[0, layer, head], expected)
            close(plain.restored[0, layer, head], expected)
    finally:
        lens.set_use_split_qkv_input(False), lens.set_use_hook_mlp_in(False)
    assert found.effects.abs().min() > 1e-3


@torch.no_grad()
def test_paths_through_mlps_equal_wang_et_als_three_passes(model):
    lens, to = model.lens, [("q", 2, 1), ("v", 3, 0)]
    clean, corrupt = (lens.run_with_cache(ids[None])[1] for ids in (CLEAN, CORRUPT))

    def freeze(z, hook, layer):
        z = clean[f"blocks.{layer}.attn.hook_z"].clone()
        if layer == 0:
            z[:, :, 2] = corrupt["blocks.0.attn.hook_z"][:, :, 2]
        return z

    def receive(activation, hook, name, head):
        activation[:, :, head] = between[name][:, :, head]
        return activation

    with lens.hooks([(f"blocks.{layer}.attn.hook_z", partial(freeze, layer=layer)) for layer in range(4)]):
        frozen, between = lens.run_with_cache(CLEAN[None])
    names = {f"blocks.{layer}.attn.hook_{site}": head for site, layer, head in to}
    received = lens.run_with_hooks(
        CLEAN[None], fwd_hooks=[(at, partial(receive, name=at, head=names[at])) for at in names]
    )
    for receivers, logits in ((to, received), ("logits", frozen)):
        options = {"heads": [(0, 2)], "to": receivers, "direction": "corrupt"}
        close(swept(model, through_mlps=True, **options).restored[0, 0], difference(logits))
        assert (swept(model, **options).restored[0, 0] - difference(logits)).abs() > 0.01


@pytest.mark.parametrize("through_mlps", [False, True])
def test_a_head_that_shares_its_keys_receives_as_one_with_its_own_does(model, through_mlps):
    ungrouped, weights = tiny.hf_model(num_key_value_heads=4), tiny.hf_model().state_dict()
    for name in [name for name in weights if "k_proj" in name or "v_proj" in name]:
        weights[name] = weights[name].unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
    ungrouped.load_state_dict(weights)
    options = {"to": [(2, 1), ("qkv", 3, 2)], "layers": [0, 1], "through_mlps": through_mlps}
    found = swept(model, **options)
    close(found.effects, swept(mechuq.Model(ungrouped, tiny.tokenizer()), **options).effects)
    assert found.effects.abs().min() > 1e-3 and found.only.endswith("qkv of 2.1, qkv of 3.2")


def test_heads_come_as_a_table_or_as_any_pairs(model):
    table = pd.DataFrame({"site": ["z", "z", "k"], "layer": [2, 2, 3], "head": [3, 3, 1]})
    assert swept(model, to=table, layers=0).only.endswith("to qkv of 2.3, k of 3.1")
    assert swept(model, to=torch.tensor([[2, 3]]), layers=0).only.endswith("to qkv of 2.3")
    for heads in (table, zip([2, 3], [3, 1], strict=True)):
        found = swept(model, heads=heads, by="head").to_frame().dropna(subset="effect")
        assert found[["layer", "head"]].to_numpy().tolist() == [[2, 3], [3, 1]]
    for flattened in ({"heads": iter([(0, 2), (1, 3)])}, {"neurons": [(1, 20)]}):
        with pytest.raises(MechuqError, match="distinct numbers"):
            swept(model, **flattened)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_neox", "olmo2", "granite", "gemma4_text", "lfm2"])
def test_the_paths_to_every_reader_make_up_the_whole_patch(model_of, name):
    model = model_of(name)
    if name in ("gemma4_text", "lfm2"):  # whose readers are not all receivers, except after the last attention
        options, to = {"sites": ["attn_out"], "layers": [3]}, [("mlp", 3), "logits"]
    else:
        options = {"sites": ["z", "post", "resid_pre"], "layers": [1]}
        to = [*((site, layer) for site in ("qkv", "mlp") for layer in range(4)), "logits"]
    close(swept(model, to=to, **options).effects, swept(model, **options).effects)


@pytest.mark.parametrize("name", ["gemma2", "gpt_neox", "gemma4_text", "lfm2"])
@pytest.mark.parametrize(
    ("to", "through_mlps"),
    [([("q", 2, 0), ("k", 2, 0), (2, 3), ("mlp", 2)], False), (("q", 2, 1), False), ([("k", 2, 1), ("mlp", 3)], True)],
)
def test_every_family_equals_the_plain_loop(model_of, name, to, through_mlps):
    options = {"to": to, "through_mlps": through_mlps, "layers": [0, 2], "sites": ["attn_out", "mlp_out"]}
    found, plain = (swept(model_of(name), method=way, **options) for way in ("exact", "reference"))
    close(found.effects, plain.effects)
    assert found.effects[:, 0].abs().min() > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"to": MANY, "heads": [(0, 1), (2, 1)], "by": "head", "sites": ["z", "k", "pattern"], "direction": "corrupt"},
        {"to": "logits", "by": "position", "sites": ["v", "resid_mid"], "layers": 1, "positions": [-3, -1]},
        {"to": "logits", "through_mlps": True, "ablate": "mean", "layers": [1, 3]},
        {"to": ("mlp", 3), "along": torch.eye(32)[:2], "by": "direction", "layers": 1, "ablate": "zero"},
    ],
)
def test_unequal_prompts_under_noise_equal_the_plain_loop(model, monkeypatch, options):
    arguments = (model, FACTS, Noise(0.5, on="subject"), DIFFERENCE)
    plain = mechuq.patch(*arguments, method="reference", **options)
    assert plain.each.nan_to_num().abs().max() > 0.01
    for fast in (True, False):
        monkeypatch.setattr(model, "fast", fast)
        close(mechuq.patch(*arguments, **options).each, plain.each)


@pytest.mark.parametrize("edit", [Edit.ablate("z", heads=[(1, 1), (2, 1)]), Edit("resid_post", 1, "scale", 0.5)])
@pytest.mark.parametrize("to", [MANY, ("q", 2, 0)])
def test_paths_in_an_edited_or_hooked_model(model, edit, to):
    with model.edited([edit]):
        found, plain = (swept(model, to=to, layers=0, method=way).effects for way in ("exact", "reference"))
    close(found, plain)
    with model.lens.hooks(edit.hooks()):
        close(swept(model, to=to, layers=0).effects, plain)


def test_a_direct_path_skips_the_layers_between(model, monkeypatch, tmp_path):
    spans, one_pass = set(), passes.one_pass

    def noting(model, rows, record, **options):
        spans.update((row.first_layer, record.until) for row in rows if row.edits)
        return one_pass(model, rows, record, **options)

    monkeypatch.setattr(passes, "one_pass", noting)
    found = swept(model, by="head", layers=[0, 3], to=[("q", 3, 1)])
    assert spans == {(0, ("attn_out", 0)), (3, ("q", 3)), (3, None)} and not found.effects[0, 1].any()
    assert swept(model, by="head", to=("q", 3, 1)).axes["layer"] == [0, 1, 2]
    found.save(tmp_path / "found")
    assert "direct path to q of 3.1" in Patch.load(tmp_path / "found").plot().layout.title.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": ("z", 2, 1)}, "A path goes to"),
        ({"to": []}, "not to nothing"),
        ({"to": ("k", 2, 2)}, "2 key heads"),
        ({"to": ("qk", 2, 1)}, "share their keys"),
        ({"to": ("mlp", 4)}, "no hook point"),
        ({"to": ("q", 0, 0)}, "Nothing at"),
        ({"to": MANY, "through_mlps": True}, "patch it alone"),
        ({"to": "logits", "window": 2}, "only one"),
        ({"to": "logits", "method": "gradient"}, "mechuq.circuit"),
        ({"through_mlps": True}, "where they end"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(MechuqError, match=message):
        swept(model, **options)
