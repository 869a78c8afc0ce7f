"""Entropy neurons: one that is planted is found and confirmed, and the ablations equal Hugging Face's hooks."""

import pytest
import torch
from torch.nn.functional import normalize

import mechuq
from mechuq import MechuqError
from tests import tiny

IDS = tiny.random_ids(12)


@torch.no_grad()
def test_a_neuron_that_writes_where_the_unembedding_does_not_read_is_found_and_confirmed():
    inner = tiny.hf_model()
    inner.lm_head.weight[:, 3] = 0
    inner.model.layers[-1].mlp.down_proj.weight[:, 17] = 9 * torch.eye(32)[3]
    table = mechuq.entropy_neurons((inner, tiny.tokenizer()), IDS, count=2, controls=5)
    assert table.iloc[0][["layer", "neuron", "confirmed"]].tolist() == [3, 17, True]
    assert table["loss_held"].iloc[0] < 1e-4 < 0.05 < table["loss_free"].iloc[0]
    assert table["control"].tolist() == [False] * 2 + [True] * 5 and not table["confirmed"].iloc[2:].any()


@torch.no_grad()
def test_the_variance_is_that_over_transformer_lens_folded_weights(folder_of, model_of):
    lens = mechuq.load(folder_of("gpt2"), "cpu").lens
    lens.enable_compatibility_mode(disable_warnings=True)
    expected = (normalize(lens.W_out[-1]) @ normalize(lens.W_U, dim=0)).var(1, correction=0).sort()
    table = mechuq.entropy_neurons(model_of("gpt2"))
    assert table["neuron"].tolist() == expected.indices[:10].tolist()
    assert table["logit_variance"].tolist() == pytest.approx(expected.values[:10].tolist(), rel=1e-3)


@pytest.mark.parametrize("name", ["llama", "gemma4_text-inputs", "olmo"])
@torch.no_grad()
def test_the_ablations_equal_hugging_faces_hooks(name):
    model = mechuq.Model(tiny.hf_model(name), tiny.tokenizer())
    row, inner, scales = (
        mechuq.entropy_neurons(model, IDS, count=1, controls=1).iloc[0],
        tiny.hf_model(name),
        [],
    )

    def measured():
        log_probs = inner(IDS[None, :-1]).logits[0, 1:].log_softmax(-1)
        return torch.stack([log_probs[range(10), IDS[2:]], (log_probs.exp() * log_probs).sum(-1)])

    def scale(x):
        return (x - x.mean(-1, keepdim=True) * (name == "olmo")).norm(dim=-1, keepdim=True)

    def ablate(module, inputs):
        inputs[0][..., row["neuron"]] = inputs[0][0, 1:, row["neuron"]].mean()

    inner.model.norm.register_forward_pre_hook(lambda _, inputs: scales.append(scale(inputs[0])))
    clean = measured()
    inner.model.layers[-1].mlp.down_proj.register_forward_pre_hook(ablate)
    free = measured()
    inner.model.norm.register_forward_hook(lambda _, inputs, output: output * scales[-1] / scales[0])
    expected = torch.cat([(one - clean).abs().mean(1) for one in (free, measured())]).tolist()
    assert row[["loss_free", "entropy_free", "loss_held", "entropy_held"]].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("mixtral", {}, "mixture of experts"), ("llama", {"count": 0}, "from 1"), ("llama", {"prompts": [5, 6]}, "three")],
)
def test_what_cannot_be_done_is_named(model_of, name, options, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.entropy_neurons(model_of(name), **options)
