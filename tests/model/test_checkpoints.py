"""Odd architectures and odd checkpoints: right, or refused."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import mechuq
from mechuq import MechuqError
from mechuq.dud import trace_ids
from tests import tiny

PROMPT, ANSWER = tiny.random_ids(12), tiny.random_ids(3, seed=1)
GROUPED = {"num_key_value_heads": 2}
OPT = {"ffn_dim": 64, "word_embed_proj_dim": 32, "pad_token_id": 1}
OTHERS = dict.fromkeys(["phi", "phi3", "olmo", "olmo2", "stablelm", "cohere", "smollm3", "starcoder2"], GROUPED) | {
    "gemma": GROUPED | {"head_dim": 8},
    "gemma3_text": GROUPED | {"head_dim": 8, "sliding_window": 6},
    "qwen3_moe": GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 6},
    "gptj": {"rotary_dim": 4},
    "bloom": {},
    "falcon": {},
    "opt": OPT,
    "granite": GROUPED | {"residual_multiplier": 0.3},
}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.filterwarnings("ignore:This model failed the test")  # OPT flattens its batch, so it cannot fork
@pytest.mark.parametrize("architecture", [name for name in OTHERS if name != "cohere" or not tiny.LENS_3])
def test_other_additive_architectures_work(tmp_path, architecture):
    model = mechuq.load(tiny.save(tmp_path, architecture, **OTHERS[architecture]))
    exact, plain = (trace_ids(model, PROMPT, ANSWER, method=method) for method in ("exact", "reference"))
    logits = tiny.hf_model(architecture, **OTHERS[architecture])(torch.cat([PROMPT, ANSWER])[None]).logits[0, 11:-1]
    assert_close(exact.p_clean, logits.softmax(-1)[range(3), ANSWER], atol=1e-5, rtol=1e-3)
    assert_close(exact.p_restored, plain.p_restored, atol=1e-5, rtol=1e-3)


def test_a_model_without_a_final_norm_is_refused(tmp_path):
    with pytest.raises(MechuqError, match="no final norm"):
        mechuq.load(tiny.save(tmp_path, "opt", **OPT, do_layer_norm_before=False))


@pytest.mark.skipif(not tiny.LENS_3, reason="only TransformerLens 3.9 computes Cohere wrongly")
def test_a_model_that_the_bridge_changes_is_refused(tmp_path):
    with pytest.raises(MechuqError, match="other logits"):
        mechuq.load(tiny.save(tmp_path, "cohere", **GROUPED))


@pytest.mark.parametrize(
    ("rope", "window"),
    [
        ({"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 16.0}, 64),
        ({"rope_type": "yarn", "factor": 17.0}, 1088),
    ],
)
def test_scaled_positions_are_right_up_to_the_window(tmp_path, rope, window):
    settings = {"rope_parameters": rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}}
    model, ids = mechuq.load(tiny.save(tmp_path, **settings)), tiny.random_ids(window)
    with torch.no_grad():
        found = model.readout(model.states(ids, past=model.advance(ids[:20])[1], last=1))
        assert_close(found, tiny.hf_model(**settings)(ids[None]).logits[:, -1:], atol=2e-3, rtol=0)
    with pytest.raises(MechuqError, match=f"more than the {window}"):
        model.states(tiny.random_ids(window + 1))


@pytest.mark.skipif(tiny.LENS_3, reason="TransformerLens 3.9 refuses to offload")
def test_an_offloaded_model_gives_the_same_trace(folder_of, model):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer > 1 else "cpu" for layer in range(tiny.N_LAYERS)}
    found, expected = (trace_ids(one, PROMPT, ANSWER) for one in (mechuq.load(folder_of("llama"), places), model))
    assert_close(found.p_restored, expected.p_restored, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "claim",
    [
        {"architectures": ["MiniCPMForCausalLM"]},
        {"original_architecture": "MiniCPMForCausalLM"},
        {"auto_map": {"AutoModelForCausalLM": "modeling_minicpm.MiniCPMForCausalLM"}},
    ],
)
def test_a_checkpoints_code_does_not_run(tmp_path, claim):
    folder = Path(tiny.save(tmp_path))
    (folder / "modeling_minicpm.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", **claim)
    assert mechuq.load(folder).fast and not (folder / "ran").exists()


def test_missing_or_damaged_weights_are_refused(tmp_path):
    weights = Path(tiny.save(tmp_path)) / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(weights).items() if "lm_head" not in name}, weights)
    with pytest.raises(MechuqError, match=r"lacks lm_head\.weight"):
        mechuq.load(tmp_path)
    (tmp_path / "cut").mkdir()
    (Path(tiny.save(tmp_path / "cut")) / weights.name).write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(MechuqError, match="Cannot load the model"):
        mechuq.load(tmp_path / "cut")


def test_edited_generation_settings_are_noticed(tmp_path):
    folder = Path(tiny.save(tmp_path / "model"))
    arguments = [mechuq.Example("e", "Who?")], tmp_path / "run", "length"
    mechuq.run(mechuq.load(folder), *arguments, progress=False)
    edit(folder / "generation_config.json", repetition_penalty=1.5, suppress_tokens=[5])
    with pytest.warns(UserWarning, match="ignores this checkpoint's suppress_tokens"):
        model = mechuq.load(folder)
    with pytest.raises(MechuqError, match=r"repetition_penalty is 1\.0, not 1\.5"):
        mechuq.run(model, *arguments)
