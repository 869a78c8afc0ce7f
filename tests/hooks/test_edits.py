"""`Edit.hooks` against forward hooks on a Hugging Face model that TransformerLens has never touched."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Edit, MechuqError, hooks
from tests import tiny
from tests.hooks.batches import NEW, PROMPTS, WAYS, generate, padded

VECTOR = 3 * torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
IDS = PROMPTS[0][None]
EDITS = [
    Edit.ablate("z", 1, heads=[0, 3]),
    Edit("post", 2, "scale", -2.0, positions=[1, 6], neurons=[3, 40]),
    Edit.steer("mlp_out", [0, 2], VECTOR, 0.5, positions=slice(4, None)),
    Edit.ablate("blocks.3.attn.hook_v", 3, 1.5, heads=[1], positions=[2]),
]

pytestmark = pytest.mark.usefixtures("no_gradients")


def edited_by_hand(ids):
    def without_heads(module, inputs):
        inputs[0][..., :8] = inputs[0][..., 24:] = 0

    def scale(module, inputs):
        inputs[0][0, [[1], [6]], [3, 40]] *= -2

    def steer(module, inputs, output):
        output[:, 4:] += 0.5 * VECTOR

    def set_values(module, inputs, output):
        output[:, 2, 8:] = 1.5

    model = tiny.hf_model()
    layers = model.model.layers
    layers[1].self_attn.o_proj.register_forward_pre_hook(without_heads)
    layers[2].mlp.down_proj.register_forward_pre_hook(scale)
    layers[0].mlp.register_forward_hook(steer)
    layers[2].mlp.register_forward_hook(steer)
    layers[3].self_attn.v_proj.register_forward_hook(set_values)
    return model(torch.cat([ids, ids.new_zeros(2)])[None]).logits[0, :-2]  # long enough for position 6


def all_hooks(mask=None):
    return [hook for edit in EDITS for hook in edit.hooks(mask)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_one_pass_over_a_padded_batch(model, side):
    ids, mask = padded(side)
    logits = model.lens.run_with_hooks(ids, attention_mask=mask, fwd_hooks=all_hooks(mask))
    for row, real, prompt in zip(logits, mask.bool(), PROMPTS, strict=True):
        assert_close(row[real], edited_by_hand(prompt), atol=1e-3, rtol=0)


@pytest.mark.parametrize("how", WAYS)
def test_generate_from_a_padded_batch(model, how):
    ids, mask = padded("left")
    edits, seen = all_hooks(mask), hooks.mix_layers(model.readout, [3])
    for _ in range(2):  # one list serves several calls
        seen.reset()
        answers = generate(model.lens, how, edits + seen, ids, mask)
        for prompt, answer, logits in zip(PROMPTS, answers, model.readout(seen.states[:, :, 0]), strict=True):
            assert_close(logits, edited_by_hand(torch.cat([prompt, answer]))[-NEW - 1 : -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in [*tiny.MODELS, *tiny.FURTHER] if "neox" not in name])
def test_a_write_at_resid_mid_reaches_the_skip_connection(model_of, name):
    lens = model_of(name).lens
    expected, cache = lens.run_with_cache(PROMPTS[0].flip(0)[None])
    assert_close(lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(cache, 1, "resid_mid")), expected)
    middle, attention = (Edit.steer(site, 1, VECTOR).hooks() for site in ("resid_mid", "attn_out"))
    found, expected = (lens.run_with_hooks(IDS, fwd_hooks=edit) for edit in (middle, attention))
    assert_close(found, expected, atol=1e-3, rtol=0)


def test_so_does_the_engines(model):
    with model.edited([Edit.steer("resid_mid", 1, VECTOR)]):
        found = model.states(IDS)
    assert_close(found, model.plain_states(IDS, Edit.steer("attn_out", 1, VECTOR).hooks()), atol=1e-3, rtol=0)


def steered(positions):
    return Edit.steer("resid_pre", 1, VECTOR, positions=positions)


@pytest.mark.parametrize(
    ("from_end", "from_start"),
    [([-1], [8]), ([2, -3], [2, 6]), (range(-2, 0), [7, 8]), (slice(-2, None), [7, 8]), (slice(6, -1), [6, 7])],
)
def test_negative_positions_count_from_the_end(model, from_end, from_start):
    found, expected = (model.lens.run_with_hooks(IDS, fwd_hooks=steered(at).hooks()) for at in (from_end, from_start))
    assert torch.equal(found, expected) and not torch.allclose(found, model.lens(IDS), atol=1e-2)


@pytest.mark.parametrize("how", WAYS)
def test_under_generate_minus_one_is_each_prompts_last_token(model, how):
    ids, mask = padded("left")
    seen = hooks.mix_layers(model.readout, [3])
    answers = generate(model.lens, how, steered([-1]).hooks(mask) + seen, ids, mask)
    for prompt, answer, logits in zip(PROMPTS, answers, model.readout(seen.states[:, :, 0]), strict=True):
        whole = torch.cat([prompt, answer])[None]
        expected = model.lens.run_with_hooks(whole, fwd_hooks=steered([len(prompt) - 1]).hooks())
        assert_close(logits, expected[0, -NEW - 1 : -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("positions", [[9], [2, 50], range(7, 11), slice(9, None), [-10]])
def test_an_edit_past_the_end_of_a_pass_is_refused(model, positions):
    with pytest.raises(MechuqError, match="9 tokens"):
        model.lens.run_with_hooks(IDS, fwd_hooks=steered(positions).hooks())


@pytest.mark.parametrize("how", WAYS)
def test_positions_go_on_through_the_generated_tokens(model, how):
    edit, seen = steered([10]), hooks.mix_layers(model.readout, [3])
    whole = torch.cat([IDS, generate(model.lens, how, edit.hooks() + seen, IDS)], dim=1)
    expected = model.lens.run_with_hooks(whole, fwd_hooks=edit.hooks())[:, -NEW - 1 : -1]
    assert_close(model.readout(seen.states[:, :, 0]), expected, atol=1e-3, rtol=0)
    assert torch.equal(model.lens.run_with_hooks(IDS, fwd_hooks=edit.hooks(generating=True)), model.lens(IDS))


@pytest.mark.parametrize("answer", [None, "It was Ann"])
def test_in_mechuqs_own_passes_minus_one_is_the_prompts_last_token(model, answer):
    def traced(*edits):
        with model.edited(edits):
            return mechuq.trace(model, "Who?", answer=answer, decoding=mechuq.Decoding(3))

    plain = traced()
    found, expected = (traced(steered([at])) for at in (-1, len(plain.prompt_tokens) - 1))
    assert torch.equal(found.ids, expected.ids) and found.p_clean[0] != plain.p_clean[0]
    assert_close(found.p_restored.log(), expected.p_restored.log(), atol=1e-3, rtol=0)


def test_in_a_sweep_minus_one_is_each_prompts_last_token(model):
    def swept(prompts, at):
        with model.edited([steered([at])]):
            return mechuq.patch(model, prompts, None, mechuq.metrics.entropy(), ablate="zero").each[:, 0]

    expected = torch.cat([swept(prompt, len(prompt) - 1) for prompt in PROMPTS])
    assert_close(swept(PROMPTS, -1), expected, atol=1e-3, rtol=0)


def test_an_edit_that_no_pass_of_mechuqs_reaches_is_refused(model):
    with pytest.raises(MechuqError, match="past the end"):
        mechuq.generate(model, "Who?", edits=[steered([500])], decoding=mechuq.Decoding(2))
    with pytest.raises(MechuqError, match="past the end of 9"), model.edited([steered([9])]):
        model.states(IDS)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (Edit.steer("resid_pre", 1, torch.ones(31)), r"changes \(32,\) at each token"),
        (Edit.steer("z", 1, np.ones((4, 8)), heads=[0, 1]), r"changes \(2, 8\) at each token"),
        (Edit.ablate("post", 1, neurons=[64]), "64 neurons"),
        (Edit.ablate("z", 1, heads=[4]), "4 heads"),
        (Edit.ablate("k", 1, heads=[2]), "2 key heads"),
        (Edit.ablate("v", 1, heads=[3]), "2 key heads"),
    ],
)
def test_an_edit_that_does_not_fit_the_model_is_named(model, edit, cause):
    with pytest.raises(MechuqError, match=cause):
        model.lens.run_with_hooks(IDS, fwd_hooks=edit.hooks())
    with pytest.raises(MechuqError, match=cause), model.edited([edit]):
        model.states(IDS)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"site": "mlp_out", "heads": [0]}, "no heads"),
        ({"site": "pattern", "neurons": [0]}, "no neurons"),
        ({"site": "ln_final.hook_scale", "layers": 2}, "no layers"),
        ({"site": "blocks.1.attn.hook_z", "layers": 2}, "names its layer"),
        ({"site": "z", "heads": [True, False]}, "whole numbers"),
        ({"site": "z", "heads": [-1]}, "whole numbers"),
        ({"site": "z", "positions": range(-1, 2)}, "whole numbers"),
        ({"site": "z", "layers": []}, "no layers"),
        ({"site": "z", "layers": range(2, 2)}, "no layers"),
        ({"site": "z", "heads": []}, "no heads"),
        ({"site": "post", "neurons": torch.zeros(0, dtype=torch.long)}, "no neurons"),
        ({"site": "z", "positions": []}, "no positions"),
        ({"site": "z", "positions": slice(4, 4)}, "no positions"),
        ({"site": "z", "positions": slice(-2, 0)}, "no positions"),
        ({"site": "z", "value": "mean"}, "a number or a tensor"),
        ({"site": "mlp_out", "value": torch.ones(3, 32), "positions": [0, 1]}, "leading axes"),
    ],
)
def test_an_edit_that_fits_no_model_is_named(fields, cause):
    with pytest.raises(MechuqError, match=cause):
        Edit(**fields)
