import pytest
import torch
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

import mechuq
from mechuq import MechuqError
from mechuq.dud import trace_ids
from mechuq.engine.model import as_model
from mechuq.model.lens import all_modules
from tests import tiny

PROMPT, ANSWER = tiny.random_ids(12), tiny.random_ids(3, seed=1)


@pytest.mark.parametrize("name", tiny.MODELS)
@torch.no_grad()
def test_logits_equal_hugging_faces_with_and_without_a_past(model_of, name):
    model, expected = model_of(name), tiny.hf_model(name)(PROMPT[None]).logits
    assert model.fast == (name in tiny.SUPPORTED)
    assert_close(model.readout(model.states(PROMPT)), expected, atol=1e-3, rtol=0)
    past = model.advance(PROMPT[:10])[1].first(8)
    for _ in range(2):  # using a past must not change it
        assert_close(model.readout(model.states(PROMPT, past=past)), expected[:, 8:], atol=1e-3, rtol=0)


def test_a_model_without_shortcuts_gives_the_same_results(model, monkeypatch):
    expected = mechuq.trace(model, "Who?", decoding=mechuq.Decoding(3))
    monkeypatch.setattr(model, "shortcuts", type(model.shortcuts)(cache=False, fork=False, fast=False))
    monkeypatch.setattr(model, "fast", False)
    found = mechuq.trace(model, "Who?", decoding=mechuq.Decoding(3))
    assert found.tokens == expected.tokens
    assert_close(found.p_restored, expected.p_restored, atol=1e-5, rtol=1e-3)


def test_a_changed_block_is_not_fast(folder_of):
    lens = TransformerBridge.boot_transformers(folder_of("llama"), device="cpu")
    mlp = lens.blocks[1].mlp
    forward = mlp.hook_out.forward
    mlp.hook_out.forward = lambda x: forward(2 * x)
    with pytest.warns(UserWarning, match="test of the fast path"):
        assert not as_model(lens).fast


@pytest.fixture(params=["bridge", *["hooked"] * tiny.LENS_3])
def own_lens(request, folder_of):
    if request.param == "hooked":
        return tiny.hooked_transformer("llama", folder_of("llama"))
    return TransformerBridge.boot_transformers(folder_of("llama"), device="cpu")


def test_a_users_lens_gives_the_same_results(own_lens, model):
    found, expected = (mechuq.trace(one, "Who?", "Ann.", decoding=mechuq.Decoding(4)) for one in (own_lens, model))
    assert found.answer == expected.answer != ""
    assert_close(found.p_restored, expected.p_restored, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("site", ["resid_pre", "resid_post"])
def test_a_users_hooks_act_and_survive(own_lens, site):
    unhooked = trace_ids(as_model(own_lens), PROMPT, ANSWER)

    def steer(resid, hook):
        return resid + torch.eye(resid.shape[1])[:, 2:3]

    own_lens.add_hook(f"blocks.1.hook_{site}", steer)
    before, noise = own_lens(PROMPT[None]), torch.zeros(12, tiny.D_MODEL)
    noise[8:] = 0.3
    exact, plain = (
        trace_ids(own_lens, PROMPT, ANSWER, noise, method=method, memory=1) for method in ("exact", "reference")
    )
    assert_close(exact.p_restored, plain.p_restored, atol=1e-5, rtol=1e-3)
    assert not torch.allclose(exact.p_clean, unhooked.p_clean, rtol=1e-3)
    assert torch.equal(own_lens(PROMPT[None]), before)


@pytest.mark.parametrize("seen_before", [False, True])
def test_processed_weights_give_the_same_trace_and_a_warning_in_flue(own_lens, model, seen_before):
    if seen_before:
        assert not as_model(own_lens).has_centred_logits
    if hasattr(own_lens, "enable_compatibility_mode"):
        own_lens.enable_compatibility_mode(disable_warnings=True)
    else:
        own_lens.process_weights_()
    found, expected = (trace_ids(one, PROMPT, ANSWER) for one in (own_lens, model))
    assert_close(found.p_restored, expected.p_restored, atol=1e-5, rtol=1e-3)
    with pytest.warns(UserWarning, match="unembedding is centred"):
        mechuq.sample_layers(own_lens, "Who?", answer="Ann", layers=[2, 3])


def test_the_templates_end_of_turn_stops_an_answer_even_if_the_checkpoint_does_not_list_it(tmp_path):
    folder = tiny.save(tmp_path, template=tiny.CHAT.replace("<|end|>", "<|start|>"))
    assert mechuq.load(folder).stop_ids == {1, 2}
    plain = mechuq.load(folder, chat=False)
    assert plain.stop_ids == {1} and not plain.text.has_chat


def test_a_lens_that_is_first_seen_with_a_steering_hook_is_accepted(own_lens):
    own_lens.add_hook("blocks.1.hook_resid_post", lambda resid, hook: resid + 1)
    before = own_lens(PROMPT[None])
    assert as_model(own_lens).has_user_hooks
    assert torch.equal(own_lens(PROMPT[None]), before)


@pytest.mark.parametrize("kind", ["backward", "global"])
def test_the_fast_path_bypasses_no_kind_of_hook(model, kind):
    seen, mlp = [], model.lens.original_model.model.layers[2].mlp.original_component
    add = (
        mlp.register_full_backward_hook if kind == "backward" else torch.nn.modules.module.register_module_forward_hook
    )
    with add(lambda module, *others: seen.append(module)):
        assert not model.is_fast
        trace_ids(model, PROMPT, ANSWER, method="gradient")
    assert seen and model.is_fast


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_pass_leaves_no_hook(own_lens, interruption):
    def interrupt(activation, hook):
        raise interruption

    before = own_lens(PROMPT[None])
    with pytest.raises(interruption):
        mechuq.patch(own_lens, PROMPT, [("blocks.2.attn.hook_k", interrupt)], torch.mean)
    assert not as_model(own_lens).has_user_hooks
    assert torch.equal(own_lens(PROMPT[None]), before)


def test_dropout_is_off_during_a_call_and_back_on_after(folder_of, model_of):
    inner = AutoModelForCausalLM.from_pretrained(folder_of("gpt2"), attn_implementation="eager")
    lens = TransformerBridge.boot_transformers(folder_of("gpt2"), hf_model=inner, device="cpu")
    inner.train()
    modes = [module.training for module in all_modules(lens)]
    assert_close(trace_ids(lens, PROMPT, ANSWER).p_restored, trace_ids(model_of("gpt2"), PROMPT, ANSWER).p_restored)
    assert [module.training for module in all_modules(lens)] == modes


def test_the_fingerprint_follows_the_weights_alone(model, folder_of, tmp_path):
    assert mechuq.load(folder_of("llama"), dtype="bfloat16").fingerprint == model.fingerprint
    assert mechuq.load(tiny.save(tmp_path, seed=1)).fingerprint != model.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "abacus"}, "device 'abacus'"), ({"dtype": "int3"}, "Unknown dtype"), ({}, "Cannot load the model")],
)
def test_bad_loads_are_named(tmp_path, options, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.load(tmp_path, **options)


def test_what_is_no_language_model_is_refused():
    with pytest.raises(MechuqError, match="not a LlamaModel"):
        mechuq.trace(tiny.hf_model().model, "Who?")


@torch.no_grad()
def test_the_fast_path_follows_a_split_projection_that_is_replaced(folder_of):
    model = mechuq.load(folder_of("gpt2"))
    before, values = model.states(PROMPT), model.lens.blocks[1].attn.v.original_component
    values.weight.data = -values.weight.data
    assert model.is_fast and not torch.allclose(model.states(PROMPT), before, atol=0.1)
    assert_close(model.states(PROMPT), model.plain_states(PROMPT), atol=1e-3, rtol=0)


def test_transformer_lens_names_point_to_the_lens(model):
    for name in ("run_with_cache", "to_tokens", "cfg", "W_U"):
        with pytest.raises(AttributeError, match=rf"use model\.lens\.{name}"):
            getattr(model, name)
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = model.nothing


def test_completion_offers_only_names_that_exist_and_no_internals(model):
    assert all(hasattr(model, name) for name in dir(model))
    assert {"lens", "readout", "edited"} <= {*dir(model)} and not {"modules", "sites", "saved_as"} & {*dir(model)}
