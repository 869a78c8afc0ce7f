"""A site holds the real heads or neurons, or is refused."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge

import mechuq
from mechuq import Edit, MechuqError, hooks
from mechuq.engine import Record, Row, forward
from mechuq.metrics import logit_difference
from tests import tiny

pytestmark = pytest.mark.skipif(tiny.LENS_3, reason="3.9 lacks some of these families")

CLEAN, CORRUPT = tiny.random_ids(6), tiny.random_ids(6, seed=1)
VALUE_SIZE, METRIC = 6, logit_difference(5, 6)
FAMILIES = {
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": VALUE_SIZE}
    | {"qk_rope_head_dim": 2, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    "gpt_oss": {"layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {},
    "qwen3_next": {"num_key_value_heads": 2, "head_dim": 8, "layer_types": ["full_attention"] * 2}
    | {"mlp_only_layers": [0, 1]},
    "bloom": {},
}


def plain(family):
    return tiny.hf_model(family, num_hidden_layers=2, **FAMILIES[family])


@cache
def wrapped(family):
    return mechuq.Model(plain(family), tiny.tokenizer())


@torch.no_grad()
def logits_with(ids, module, change):
    """Of Hugging Face's own DeepSeek, with the input of one module changed in place."""
    model = plain("deepseek_v3")
    model.get_submodule(module).register_forward_pre_hook(lambda _, inputs: change(inputs[0]))
    return model(ids[None]).logits


def without_neuron(post):
    post[..., 40] = 0


def without_head(z):
    z[..., 2 * VALUE_SIZE : 3 * VALUE_SIZE] = 0


@torch.no_grad()
def test_a_value_head_of_another_size_is_edited_whole():
    model, edit = wrapped("deepseek_v3"), Edit.ablate("z", 1, heads=[2])
    expected = logits_with(CLEAN, "model.layers.1.self_attn.o_proj", without_head)
    assert_close(model.lens.run_with_hooks(CLEAN[None], fwd_hooks=edit.hooks()), expected, atol=1e-4, rtol=0)
    with model.edited([edit]):
        assert_close(model.readout(model.states(CLEAN)), expected, atol=1e-4, rtol=0)


def test_patch_and_explain_have_deepseeks_heads():
    model = wrapped("deepseek_v3")
    [output] = forward(model, [Row(CLEAN)], Record(sites=["z"]))
    assert output.by_site["z"].shape == (2, len(CLEAN), 4, VALUE_SIZE)
    assert mechuq.explain(model, "Who?", answer="Ann").heads.shape[:2] == (2, 4)
    assert mechuq.patch(model, CLEAN[None], CORRUPT[None], METRIC, by="head").effects.shape == (1, 2, 4)


def test_a_users_bridge_is_mended_with_a_warning():
    lens = TransformerBridge.boot_transformers(
        "x", hf_model=plain("deepseek_v3"), tokenizer=wrapped("bloom").lens.tokenizer
    )
    with pytest.warns(UserWarning, match="wrong size of head"):
        assert mechuq.Model(lens).width("z") == 4


@torch.no_grad()
def test_a_dense_layer_among_experts_has_its_neurons():
    model = wrapped("deepseek_v3")
    expected = logits_with(CLEAN, "model.layers.0.mlp.down_proj", without_neuron)
    with model.edited([Edit.ablate("post", 0, neurons=[40])]):
        assert_close(model.readout(model.states(CLEAN)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "site", "cause"),
    [
        *((family, "post", "mixture of experts") for family in ("gpt_oss", "mixtral", "deepseek_v3")),
        ("gpt_oss", "pre", "mixture of experts"),
        *(("deepseek_v3", site, "each token and head") for site in "qkv"),
        ("qwen3_next", "q", "each token and head"),
    ],
)
def test_a_site_that_holds_something_else_is_refused(family, site, cause):
    model, edit = wrapped(family), Edit.ablate(site, 1)
    uses = [
        lambda: model.edited([edit]).__enter__(),
        lambda: model.lens.run_with_hooks(CLEAN[None], fwd_hooks=edit.hooks()),
        lambda: model.lens.run_with_hooks(CLEAN[None], fwd_hooks=hooks.record({}, [1], [site])),
        lambda: model.states(CLEAN, edit.hooks()),
        lambda: model.plain_states(CLEAN, edit.hooks()),
        lambda: forward(model, [Row(CLEAN, edits=[edit])]),
        lambda: forward(model, [Row(CLEAN)], Record(sites=[site])),
    ]
    assert not model.has_site(site)
    for use in uses:
        with pytest.raises(MechuqError, match=cause):
            use()


def test_patch_refuses_the_neurons_of_experts():
    with pytest.raises(MechuqError, match="mixture of experts"):
        mechuq.patch(wrapped("gpt_oss"), CLEAN[None], CORRUPT[None], METRIC, by="neuron")


def test_widths_are_measured_and_not_read_from_the_configuration():
    assert wrapped("bloom").width("post") == 4 * tiny.D_MODEL != wrapped("bloom").lens.cfg.d_mlp
    assert [wrapped("gpt_oss").width(site) for site in ("q", "k", "z", "mlp_out")] == [4, 2, 4, tiny.D_MODEL]
