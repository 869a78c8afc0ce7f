"""What makes a model the same one for a run or a detector, and what makes it another."""

import json
from pathlib import Path

import peft
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import mechuq
from mechuq import MechuqError
from mechuq.model.fingerprint import other_model
from mechuq.runs.manifest import describe_model
from tests import tiny

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8, "rope_theta": 1e4}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LATER_KEYS = ("weights", "float16_fingerprint", "settings", "chat_template")


def described(folder, **options):
    return json.loads(json.dumps(describe_model(mechuq.load(folder, **options))))


def edit(folder, path, value):
    file = Path(folder, "config.json")
    config = inner = json.loads(file.read_text())
    *parents, key = path.split(".")
    for parent in parents:
        inner = inner[parent]
    inner[key] = value
    file.write_text(json.dumps(config))


def as_first_stored(description):
    return {key: value for key, value in description.items() if key not in LATER_KEYS}


@pytest.mark.parametrize(
    ("architecture", "settings", "path", "value"),
    [
        ("gemma3_text", {}, "rope_parameters.sliding_attention.rope_theta", 50.0),
        ("gemma3_text", {}, "layer_types", ["full_attention"] * 4),
        ("gemma2", {}, "final_logit_softcapping", None),
        ("llama", {"rope_parameters": LLAMA_3}, "rope_parameters.low_freq_factor", 0.1),
        ("llama", {}, "rms_norm_eps", 0.1),
        ("mixtral", {}, "num_experts_per_tok", 1),
        ("gpt2", {}, "activation_function", "relu"),
        ("gpt_neox", {}, "use_parallel_residual", False),
    ],
)
def test_a_setting_that_changes_the_logits_makes_another_model(tmp_path, architecture, settings, path, value):
    before = described(tiny.save(tmp_path, architecture, **settings))
    edit(tmp_path, path, value)
    after = described(tmp_path)
    assert f"whose {path} is" in other_model(before, after)
    assert other_model(as_first_stored(before), after) is None


def test_settings_without_effect_and_a_users_bridge_do_not(tmp_path):
    before = described(tiny.save(tmp_path))
    harmless = {"use_cache": False, "attention_dropout": 0.5, "max_position_embeddings": 2048, "trained_by": "me"}
    for path, value in harmless.items():
        edit(tmp_path, path, value)
    lens = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    assert other_model(before, describe_model(mechuq.Model(lens, tiny.tokenizer()))) is None


def test_another_transformers_may_spell_settings_otherwise(model):
    def under_another_version(**changes):
        values = {key: value for key, value in before["settings"]["values"].items() if key != "mlp_bias"}
        return before | {"settings": {"transformers": "99", "values": values | changes}}

    before = describe_model(model)
    respelt = {"is_causal": True, "hidden_act": ["silu"], "new_switch": False}
    assert other_model(before, under_another_version(**respelt)) is None
    assert "hidden_act is silu, not relu" in other_model(before, under_another_version(hidden_act="relu"))


@pytest.mark.parametrize(("architecture", "saved"), [("llama", torch.bfloat16), ("gpt_neox", torch.float32)])
def test_a_checkpoint_is_the_same_model_in_float16(tmp_path, architecture, saved):
    inner = tiny.hf_model(architecture)
    inner.get_input_embeddings().weight.data[:20] *= 1e-5  # real models have weights too small for float16
    inner.to(saved).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    full, half = described(tmp_path), described(tmp_path, dtype="float16")
    assert half["fingerprint"] == full["fingerprint"] == described(tmp_path, dtype="bfloat16")["fingerprint"]

    # A user's own bridge has only the rounded weights, as has a run that was first stored in float16.
    model = mechuq.load(tmp_path, dtype="float16")
    rounded = describe_model(mechuq.Model(model.lens, model.tokenizer))
    assert rounded["fingerprint"] != full["fingerprint"]
    assert other_model(full, rounded, any_dtype=True) is other_model(as_first_stored(rounded), half) is None
    model.lens.blocks[0].mlp.out.original_component.weight.data *= 2
    assert "fingerprint differs" in other_model(half, describe_model(model))


def test_with_its_adapter_off_a_model_is_its_base_and_what_it_was_first_stored_as(model):
    adapted = peft.get_peft_model(tiny.hf_model(), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    on = describe_model(mechuq.Model(adapted, tiny.tokenizer()))
    with adapted.disable_adapter():
        off = describe_model(mechuq.Model(adapted, tiny.tokenizer()))
    assert other_model(describe_model(model), off) is None
    # Such a description had the sample of all weights, and a digest of four layers with no adapter on.
    older = as_first_stored(on) | {"configuration": {"adapter": "453a39b98df63598"}}
    assert other_model(older, off) is None
    assert other_model(older, on) and other_model(as_first_stored(on), off)


@pytest.mark.parametrize("own", [False, True])
def test_an_overflow_is_blamed_on_float16(tmp_path, own):
    inner = tiny.hf_model()
    for projection in (inner.model.layers[1].mlp.down_proj, inner.model.layers[1].mlp.up_proj):
        projection.weight.data *= 1000
    inner.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(MechuqError, match="overflows in float16"):
        if own:
            mechuq.Model(TransformerBridge.boot_transformers(str(tmp_path), device="cpu", dtype=torch.float16))
        else:
            mechuq.load(tmp_path, dtype="float16")
