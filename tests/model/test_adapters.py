"""LoRA adapters give the numbers of peft itself, however they arrive."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

import mechuq
from mechuq import MechuqError
from mechuq.dud import trace_ids
from mechuq.model import hub
from tests import tiny

IDS = tiny.random_ids(12)
JOINT = ["gpt2", "gpt_neox", "phi3"]
EXAMPLES = [mechuq.Example("e", "Who?")]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(folder, base, seed=0, **options):
    """Gives the adapted model's logits."""
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    plain = model(IDS[None]).logits
    torch.manual_seed(seed)
    config = {"r": 2, "target_modules": "all-linear", "lora_dropout": 0.5, "init_lora_weights": False} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    logits = model(IDS[None]).logits.detach()
    assert not torch.allclose(logits, plain, atol=0.1)
    return logits


def own_bridge(adapter, base):
    inner = AutoModelForCausalLM.from_pretrained(adapter, attn_implementation="eager")
    return TransformerBridge.boot_transformers(base, hf_model=inner, device="cpu")


@torch.no_grad()
def assert_gives(model, expected):
    assert_close(model.lens(IDS[None]), expected, atol=1e-3, rtol=0)
    for model.fast in (False, True):
        assert model.is_fast == model.fast
        assert_close(model.readout(model.states(IDS)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in ["llama", *JOINT]),
        ("gpt_neox", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_an_adapter_folder_gives_hugging_faces_logits(folder_of, tmp_path, architecture, options):
    expected = save_adapter(tmp_path, folder_of(architecture), **options)
    model = mechuq.load(tmp_path)
    assert_gives(model, expected)
    exact, plain = (trace_ids(model, IDS[:9], IDS[9:], method=method) for method in ("exact", "reference"))
    assert_close(exact.p_restored, plain.p_restored, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", JOINT)
def test_a_users_bridge_computes_its_adapter_and_follows_its_switch(folder_of, tmp_path, architecture):
    expected = save_adapter(tmp_path, folder_of(architecture))
    lens = own_bridge(tmp_path, folder_of(architecture))
    with pytest.warns(UserWarning, match="now computes it"):
        model = mechuq.Model(lens)
    assert_gives(model, expected)
    lens.original_model.disable_adapters()
    assert_gives(model, tiny.hf_model(architecture)(IDS[None]).logits)


def test_a_bridge_whose_split_weights_were_edited_is_told_to_merge(folder_of, tmp_path):
    save_adapter(tmp_path, folder_of("gpt_neox"))
    lens = own_bridge(tmp_path, folder_of("gpt_neox"))
    lens.blocks[0].attn.v.original_component.weight = torch.nn.Parameter(torch.zeros(tiny.D_MODEL, tiny.D_MODEL))
    with pytest.raises(MechuqError, match="merge the adapter"):
        mechuq.Model(lens)


def test_prompt_tuning_is_refused(folder_of, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder_of("llama")), config).save_pretrained(tmp_path)
    with pytest.raises(MechuqError, match="adds to the prompt"):
        mechuq.load(tmp_path)


def test_another_adapter_or_strength_is_another_model(folder_of, tmp_path):
    def run(name):
        return mechuq.run(mechuq.load(name), EXAMPLES, tmp_path / "run", "length", decoding={"max_new_tokens": 1})

    for name, options in {"first": {}, "second": {"seed": 1}, "stronger": {"lora_alpha": 16}}.items():
        save_adapter(tmp_path / name, folder_of("gpt2"), **options)
    assert len(run(tmp_path / "first")) == len(run(tmp_path / "first")) == 1
    for name, what in [(tmp_path / "second", "fingerprint"), (tmp_path / "stronger", "adapter")]:
        with pytest.raises(MechuqError, match=f"another model .* whose {what}"):
            run(name)


def test_an_adapter_beside_a_study_is_found(folder_of, tmp_path):
    save_adapter(tmp_path / "tuned", folder_of("llama"))
    lines = ['model = "tuned"', 'data = "demo"', "limit = 1", 'methods = "length"', "max_new_tokens = 1", "[runs.a]"]
    (tmp_path / "study.toml").write_text("\n".join(lines))
    [run] = mechuq.read_study(tmp_path / "study.toml", tmp_path / "out").run(progress=False)
    assert run.model == str(tmp_path / "tuned") and len(run) == 1


@pytest.mark.parametrize("load", [mechuq.load, hub.require_model])
def test_what_an_adapter_lacks_is_named(folder_of, tmp_path, monkeypatch, load):
    save_adapter(tmp_path, folder_of("llama"))
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(MechuqError, match="gone', the base of the adapter"):
        load(str(tmp_path))
    monkeypatch.setattr(hub, "find_spec", lambda name: None)
    with pytest.raises(MechuqError, match="pip install peft"):
        load(str(tmp_path))


@pytest.mark.parametrize("file", ["base/model.safetensors", "adapter/adapter_model.safetensors"])
def test_weights_missing_from_an_adapter_or_its_base_are_refused(tmp_path, file):
    save_adapter(tmp_path / "adapter", tiny.save(tmp_path / "base"))
    weights = load_file(path := Path(tmp_path, file))
    save_file({name: value.clone() for name, value in weights.items() if "up_proj" not in name}, path)
    with pytest.raises(MechuqError, match=r"lacks .*up_proj"):
        mechuq.load(tmp_path / "adapter")
