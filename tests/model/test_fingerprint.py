"""Any change of any weight makes another model, and nothing else does."""

import json
import subprocess
import sys

import peft
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

import mechuq
from mechuq.engine.model import as_model
from mechuq.model import weights
from mechuq.model.fingerprint import same_weights
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def as_first_stored(description):
    return {"fingerprint": description["fingerprint"]}


def swap(first, second):
    first.data, second.data = second.data, first.data


def swap_layers(inner):
    for pair in zip(inner.model.layers[1].parameters(), inner.model.layers[2].parameters(), strict=True):
        swap(*pair)


def nudge(weight):
    """By far less than bfloat16 can tell."""
    weight.data[(3,) * weight.ndim] *= 1 + 1e-6


def mlp(inner):
    return inner.model.layers[1].mlp


CHANGES = {
    "every second neuron zeroed": lambda inner: mlp(inner).down_proj.weight.data[:, 1::2].zero_(),
    "a norm negated": lambda inner: inner.model.norm.weight.data.neg_(),
    "two layers swapped": swap_layers,
    "two matrices swapped": lambda inner: swap(mlp(inner).up_proj.weight, mlp(inner).gate_proj.weight),
    "rows reordered": lambda inner: inner.lm_head.weight.data.copy_(inner.lm_head.weight.data.flip(0)),
    "one value nudged": lambda inner: nudge(inner.lm_head.weight),
}


@pytest.fixture(scope="module")
def changeable(folder_of):
    return mechuq.load(folder_of("llama"))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_loading_is_seen(changeable, change):
    model = changeable
    before, name = model.describe_weights(), model.fingerprint
    assert same_weights(before, json.loads(json.dumps(model.describe_weights())))
    CHANGES[change](model.lens.original_model)
    assert not same_weights(before, model.describe_weights())
    assert model.fingerprint != name or change == "one value nudged"


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "phi3", "mixtral", *["gpt2-hooked"] * tiny.LENS_3])
def test_every_parameter_counts(folder_of, architecture):
    if architecture == "gpt2-hooked":
        model = mechuq.Model(tiny.hooked_transformer("gpt2", folder_of("gpt2")))
    else:
        model = mechuq.Model(tiny.hf_model(architecture, num_hidden_layers=1), tiny.tokenizer())
    before = model.describe_weights()
    for weight in {weight for module in model.modules for weight in module._parameters.values()} - {None}:
        place, kept = (-1,) * weight.ndim, weight.data.clone()
        weight.data[place] += 1e-3
        assert not same_weights(before, model.describe_weights())
        weight.data.copy_(kept)
    assert model.describe_weights() == before


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "phi3"])
def test_every_form_of_a_checkpoint_is_one_model(folder_of, model_of, architecture):
    folder = folder_of(architecture)
    bridge = TransformerBridge.boot_transformers(folder, device="cpu")
    forms = [model_of(architecture), as_model(bridge), as_model(AutoModelForCausalLM.from_pretrained(folder))]
    forms += [mechuq.load(folder, dtype=dtype) for dtype in ("bfloat16", "float16")]
    described = [model.describe_weights() for model in forms]
    assert all(same_weights(first, second) for first in described for second in described)
    assert all(same_weights(as_first_stored(described[0]), one) for one in described)
    assert len({model.fingerprint for model in forms}) == 1


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
def test_a_plain_models_twin_follows_writes_through_data(architecture):
    inner, tokenizer, ids = tiny.hf_model(architecture, num_hidden_layers=1), tiny.tokenizer(), tiny.random_ids(5)
    [weight] = [
        x for name, x in inner.named_parameters() if name.endswith(("c_attn.weight", "v_proj.weight", "value.weight"))
    ]
    for write in (lambda: weight.data.mul_(2), lambda: setattr(weight, "data", -weight.data)):
        before = as_model((inner, tokenizer)).describe_weights()
        write()
        model = as_model((inner, tokenizer))
        assert not same_weights(before, model.describe_weights())
        torch.testing.assert_close(model.readout(model.states(ids)), inner(ids[None]).logits, atol=1e-4, rtol=0)


@pytest.mark.skipif(tiny.LENS_3, reason="3.9 cannot offload")
def test_offloaded_weights_count(folder_of, model, tmp_path):
    def offloaded(folder):
        places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
        places |= {f"model.layers.{layer}": "disk" if layer == 1 else "cpu" for layer in range(tiny.N_LAYERS)}
        return mechuq.load(folder, places).describe_weights()

    inner = tiny.hf_model()
    nudge(mlp(inner).up_proj.weight)
    inner.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert same_weights(model.describe_weights(), offloaded(folder_of("llama")))
    assert not same_weights(model.describe_weights(), offloaded(tmp_path))


@pytest.mark.parametrize(("architecture", "saving"), [("llama", ["lm_head"]), ("gpt2", None), ("gpt_neox", None)])
def test_with_its_adapter_off_a_model_is_its_base(model_of, architecture, saving):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, modules_to_save=saving)
    adapted, tokenizer = peft.get_peft_model(tiny.hf_model(architecture), config), tiny.tokenizer()
    base, on = model_of(architecture).describe_weights(), as_model((adapted, tokenizer)).describe_weights()
    with adapted.disable_adapter():
        off = as_model((adapted, tokenizer)).describe_weights()
    assert same_weights(base, off) and same_weights(as_first_stored(base), off)
    assert not same_weights(base, on) and not same_weights(as_first_stored(base), on)
    nudge(next(weight for name, weight in adapted.named_parameters() if "lora_B" in name).view(-1))
    assert not same_weights(on, as_model((adapted, tokenizer)).describe_weights())


def test_unchanged_weights_are_hashed_once(model, monkeypatch):
    before = model.describe_weights()
    monkeypatch.setattr(weights, "hash_all", None)
    assert as_model(model.lens).describe_weights() == before


def test_a_gpus_checksum_sees_signs_order_and_the_last_bytes():
    values = torch.randn(1001, generator=torch.Generator().manual_seed(0))
    changed = [values.clone() for _ in range(5)]
    changed[1][1:1000:2] *= -1
    changed[2][:4] = values[:4].roll(2)
    changed[3][-1] = 0
    nudge(changed[4])
    assert len({tuple(weights.mixed_sum(one.view(torch.uint8)).tolist()) for one in [values, *changed]}) == 5


def test_comparing_does_not_import_torch():
    code = "import sys, mechuq.model.fingerprint; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
