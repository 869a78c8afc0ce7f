"""A plain Hugging Face model works wherever a model is taken, and stays as it was."""

import gc
import weakref

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import mechuq
from mechuq import MechuqError
from mechuq.engine.model import as_model
from tests import tiny

IDS = tiny.random_ids(12)


def assert_same_logits(plain, tokenizer):
    model = as_model((plain, tokenizer))
    with torch.no_grad():
        assert_close(model.readout(model.states(IDS)), plain(IDS[None]).logits, atol=1e-3, rtol=0)
    return model


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_it_is_the_loaded_model_and_is_not_changed(folder_of, model_of, architecture):
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(folder_of(architecture)).train(), tiny.tokenizer()
    before, random_state = tiny.snapshot(plain), torch.get_rng_state()
    found = mechuq.trace((plain, tokenizer), "Who?", answer="Ada")
    assert tiny.snapshot(plain) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert tokenizer.pad_token is None
    assert_close(found.p_restored, mechuq.trace(model_of(architecture), "Who?", answer="Ada").p_restored)
    model = as_model((plain, tokenizer))
    assert model.is_fast
    assert model.fingerprint == model_of(architecture).fingerprint
    assert next(model.lens.embed.parameters()).data_ptr() == plain.get_input_embeddings().weight.data_ptr()


def test_its_saved_tokenizer_is_found_or_asked_for(folder_of, tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    run = mechuq.run(plain, [mechuq.Example("e", "Who?")], tmp_path, ["length"], decoding=mechuq.Decoding(2))
    assert run.model == folder_of("llama")
    with pytest.raises(MechuqError, match=r"\(model, tokenizer\)"):
        mechuq.trace(tiny.hf_model(), "Who?")


def test_the_twin_is_kept_until_the_model_changes():
    plain, tokenizer = tiny.hf_model("gpt2"), tiny.tokenizer()
    assert assert_same_logits(plain, tokenizer) is as_model((plain, tokenizer))
    with torch.no_grad():
        plain.transformer.h[0].attn.c_attn.weight *= 2  # which the bridge copies
    twin = weakref.ref(assert_same_logits(plain, tokenizer))
    del plain
    gc.collect()
    assert twin() is None


def test_its_hooks_act_on_the_twin_or_are_refused():
    def double(module, inputs, output):
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    plain = tiny.hf_model()
    for module in (plain.model.layers[1], plain.model.layers[2].mlp):
        module.register_forward_hook(double)
    assert_same_logits(plain, tiny.tokenizer())
    plain.model.layers[1].self_attn.register_forward_hook(double)
    with pytest.raises(MechuqError, match=r"hook on model\.layers\.1\.self_attn"):
        as_model((plain, tiny.tokenizer()))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_counts_while_it_is_on():
    config, tokenizer = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False), tiny.tokenizer()
    adapted = peft.get_peft_model(tiny.hf_model("gpt2"), config).eval()
    before = tiny.snapshot(adapted)
    assert_same_logits(adapted, tokenizer)
    assert tiny.snapshot(adapted) == before
    with adapted.disable_adapter():
        assert_same_logits(adapted, tokenizer)
    tuned = peft.get_peft_model(tiny.hf_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(MechuqError, match="adds to the prompt"):
        as_model((tuned, tokenizer))


def test_a_model_that_you_made_follows_its_weights_or_is_refused():
    plain = tiny.hf_model("gpt_neox", num_hidden_layers=1)
    model = mechuq.Model(plain, tiny.tokenizer())
    spread = model.embedding_spread
    plain.get_input_embeddings().weight.data *= 2
    assert as_model(model).embedding_spread == pytest.approx(2 * spread)
    plain.gpt_neox.layers[0].attention.query_key_value.bias.data *= 2  # which the bridge has copied
    with pytest.raises(MechuqError, match="make a new one"):
        mechuq.trace(model, "Who?")
