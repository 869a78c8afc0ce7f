"""Direct effects against Hugging Face's own modules, with every norm's scale held, and against TransformerLens."""

import pytest
import torch

import mechuq
from mechuq import Edit, MechuqError, metrics
from tests import tiny

PROMPTS = [tiny.random_ids(count, seed=count) for count in (5, 15, 8)]
RIGHT, WRONG = [5, 9, 11], [6, 7, 20]
DIFFERENCE = metrics.logit_difference(RIGHT, WRONG)
# One of each way from a head to the logits.
KINDS = ["llama", "gpt2", "gpt_neox", "gemma2", "mixtral", "olmo2", "granite", "deepseek_v3", "gemma4_text", "lfm2"]


def close(found, expected, atol=3e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", [*KINDS, *(["gpt2-hooked", "gemma2-hooked", "mixtral-hooked"] if tiny.LENS_3 else [])])
def test_the_parts_add_up_to_hugging_faces_logits(model_of, name):
    model, inner = model_of(name), tiny.hf_model(name)
    each = (found := mechuq.direct_effects(model, PROMPTS, DIFFERENCE)).each
    logits = torch.stack([inner(ids[None]).logits[0, -1] for ids in PROMPTS]).detach()
    close(each.total, logits[range(3), RIGHT] - logits[range(3), WRONG])
    close(each.left_over, torch.zeros(3))
    close((found.probability, found.predicted), tuple(logits.softmax(-1).max(-1)))
    for site, units, whole in (("z", each.heads, each.attention), ("post", each.neurons, each.mlps)):
        layers = model.layers_with(site)
        assert units.isfinite().any(2).any(0).nonzero().flatten().tolist() == layers
        if not name.startswith("gpt"):  # whose projections have biases
            close(units[:, layers].nansum(2), whole[:, layers])


@pytest.mark.parametrize(
    ("name", "path", "first", "width"),
    [("gpt2", "transformer.h.1.attn.c_proj", 16, 8), ("gpt2", "transformer.h.1.mlp.c_proj", 2, 1)]
    + [
        (name, f"model.layers.1.{path}", first, width)
        for name in ("gemma2", "granite", "gemma4_text")
        for path, first, width in (("self_attn.o_proj", 16, 8), ("mlp.down_proj", 2, 1))
        if (name, width) != ("gemma4_text", 8)  # whose heads in that layer are wider
    ],
)
@torch.no_grad()
def test_a_part_taken_away_with_all_else_held_moves_the_logits_by_its_effect(model_of, name, path, first, width):
    inner, ids, kept = tiny.hf_model(name), PROMPTS[0][None], {}

    def hold_scale(module, inputs, output):
        centre = (lambda x: x - x.mean(-1, keepdim=True)) if name == "gpt2" else (lambda x: x)
        scale, bias = centre(inputs[0]).square().mean(-1, keepdim=True).sqrt(), getattr(module, "bias", 0)
        return (output - bias) * scale / kept.setdefault(module, scale) + bias

    for place, module in inner.named_modules():
        if place.endswith(("c_proj", "o_proj", "down_proj")):
            module.register_forward_pre_hook(lambda module, inputs: kept.setdefault(module, inputs[0]))
        elif place.endswith(("ln_f", "layernorm", "model.norm")):
            module.register_forward_hook(hold_scale)
    inner.lm_head.register_forward_hook(lambda module, inputs, output: kept.update(raw=output[0, -1]))
    logits, raw = inner(ids).logits[0, -1], kept["raw"]
    kept[inner.get_submodule(path)][..., first : first + width] = 0
    inner(ids)
    lost = logits - kept["raw"] * (logits / raw).nan_to_num()  # a pad's logit may be 0
    found = mechuq.direct_effects(model_of(name), ids, 5)
    close((found.heads if width > 1 else found.neurons)[1, 2], lost[5] - lost.mean(), atol=2e-5)
    assert abs(lost[5] - lost.mean()) > 1e-4


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_they_equal_transformer_lens_logit_attribution(folder_of, model_of, name):
    lens = mechuq.load(folder_of(name), "cpu").lens
    lens.enable_compatibility_mode(disable_warnings=True)
    _, cache = lens.run_with_cache(PROMPTS[0][None])
    heads, neurons = (
        cache.logit_attrs(stack(pos_slice=-1), torch.tensor([5]), torch.tensor([6]), pos_slice=-1).view(4, -1).detach()
        for stack in (cache.stack_head_results, lambda pos_slice: cache.stack_neuron_results(-1, pos_slice=pos_slice))
    )
    for model in (model_of(name), lens):
        found = mechuq.direct_effects(model, PROMPTS[0], metrics.logit_difference(5, 6))
        close(found.neurons, neurons)
        if model is lens or name == "llama":  # folding moves the biases of GPT-2's values out of its heads
            close(found.heads, heads)


def test_a_batch_equals_its_prompts_alone_on_the_slow_path(model, monkeypatch):
    monkeypatch.setattr(type(model), "readout_chunk", 2)
    found = mechuq.direct_effects(model, PROMPTS, RIGHT)
    monkeypatch.setattr(model, "fast", False)
    with torch.inference_mode():
        alone = [mechuq.direct_effects(model, ids, token) for ids, token in zip(PROMPTS, RIGHT, strict=True)]
    close(found.each.neurons, torch.stack([one.neurons for one in alone]))
    close(found.heads, torch.stack([one.heads for one in alone]).mean(0))
    row = found.to_frame().query("layer == 2 and head == 1").iloc[0]
    close(found.heads[2, 1], torch.tensor(row["effect"]))
    close(found.each.heads[:, 2, 1].std(), torch.tensor(row["spread"]))
    assert found.top(1, "neuron")["effect"].abs().item() == pytest.approx(found.neurons.abs().max().item())
    assert [ids.tolist() for ids in found.ids] == [ids.tolist() for ids in PROMPTS]
    assert all(found.plot(by).data for by in ("head", "layer", "neuron"))


def test_weights_that_cannot_be_read_are_measured(model):
    expected = mechuq.direct_effects(model, PROMPTS, DIFFERENCE).each
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("mechuq.model.linear.bare", lambda module: None)  # as for an adapter or a quantised layer
        close(vars(mechuq.direct_effects(model, PROMPTS, DIFFERENCE).each), vars(expected))


def test_16_bits_are_read_in_float32(folder_of):
    narrow = mechuq.load(folder_of("gemma2"), "cpu", dtype="bfloat16")
    wide = mechuq.load(folder_of("gemma2"), "cpu", dtype="bfloat16").lens.float()
    expected = mechuq.direct_effects(wide, PROMPTS, DIFFERENCE)
    close(mechuq.direct_effects(narrow, PROMPTS, DIFFERENCE).heads, expected.heads)
    close(mechuq.direct_effects(narrow, PROMPTS, DIFFERENCE, float32=False).heads, expected.heads, atol=0.05)


def test_what_no_part_wrote_is_left_over(model):
    with model.edited([Edit.steer("resid_post", 1, torch.ones(32)), Edit.ablate("attn_out", 2)]):
        found = mechuq.direct_effects(model, PROMPTS[0], 5, neurons=False)
    assert abs(found.left_over) > 0.01 and f"left over {found.left_over:+.2f}" in repr(found)
    assert found.attention[2] == 0 and found.heads.isnan().any(1).tolist() == [False, False, True, False]
    with pytest.raises(MechuqError, match="no neurons"):
        found.to_frame("neuron")


def test_another_metric_is_taken_to_first_order(model):
    log_probs = tiny.hf_model()(PROMPTS[0][None]).logits[0, -1].log_softmax(-1).detach()
    for metric in (metrics.log_probability(5), lambda logits: logits[0, -1].log_softmax(-1)[5]):
        found = mechuq.direct_effects(model, PROMPTS[0], metric)
        close(found.total, log_probs[5]), close(found.left_over, log_probs.exp() @ log_probs)


def test_a_longer_answer_is_summed_over_its_tokens_and_a_difference_taken_where_it_begins(model):
    ids, (first, second) = PROMPTS[0], model.text.encode_after("It is", "xy")[1]
    longer = torch.cat([ids, torch.tensor([first])])
    whole = mechuq.direct_effects(model, [ids, ids], ["xy", "x"])
    apart = mechuq.direct_effects(model, [ids, longer], [first, second])
    close(whole.each.heads, torch.stack([apart.each.heads.sum(0), apart.each.heads[0]]))
    close(whole.each.left_over, torch.zeros(2))
    assert whole.predicted.tolist() == [apart.predicted[0]] * 2
    close(whole.cache(model)["resid_post", -1], model.states(longer).detach())
    for metric in (metrics.logit_difference("xy", "xz"), metrics.probability("xy"), metrics.log_probability({5, 6})):
        close(mechuq.direct_effects(model, ids, metric).total, mechuq.measure(model, ids, metric)[0])


@pytest.mark.parametrize(
    ("metric", "message"),
    [(metrics.kl(), "KL"), ([5, 6], "for 3 prompts"), (lambda logits: logits.argmax().float(), "no slope")],
)
def test_bad_metrics_are_named(model, metric, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.direct_effects(model, PROMPTS, metric)
