import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

from mechuq import MechuqError, hooks
from tests import tiny
from tests.hooks.batches import NEW, PROMPTS, WAYS, generate, padded

NOISE = 0.5 * torch.randn(7, tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
IDS, OTHER = tiny.random_ids(9, seed=1)[None], tiny.random_ids(9, seed=5)[None]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("side", ["left", "right"])
def test_in_one_pass_each_padded_row_is_as_if_alone(model, side):
    def run(ids, mask, positions):
        mix = hooks.mix_layers(model.readout, [2, 3], positions=positions, attention_mask=mask)
        model.lens.run_with_hooks(ids, attention_mask=mask, fwd_hooks=hooks.noise(NOISE, mask) + mix)
        return mix.measures(torch.full(mix.states.shape[:2], 7))["surprisal"]

    for positions in (slice(-1, None), slice(2, -1)):
        for row, prompt in zip(run(*padded(side), positions), PROMPTS, strict=True):
            [alone] = run(prompt[None], None, positions)
            assert_close(row[: len(alone)], alone, atol=1e-4, rtol=0)
            assert row[len(alone) :].isnan().all()


@pytest.mark.parametrize("side", ["left", "right"])
def test_no_pad_gets_noise(side):
    _, mask = padded(side)
    [(_, add)] = hooks.noise(NOISE, attention_mask=mask)
    noised = add(torch.zeros(2, 9, tiny.D_MODEL), hook=None)
    assert torch.equal(noised[1, mask[1] == 1], NOISE[:5]) and not noised[mask == 0].any()


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("noised", [1, 7])
def test_under_generate_each_padded_row_is_as_if_alone(model, how, noised):
    ids, mask = padded("left")
    mix = hooks.mix_layers(model.readout, [2, 3], attention_mask=mask)
    answers = generate(model.lens, how, hooks.noise(NOISE[:noised], mask) + mix, ids, mask)
    for prompt, answer, found in zip(PROMPTS, answers, mix.measures(answers)["surprisal"], strict=True):
        forced = hooks.mix_layers(model.readout, [2, 3], positions=slice(-NEW - 1, -1))
        noise = hooks.noise(NOISE[: min(noised, len(prompt))])
        logits = model.lens.run_with_hooks(torch.cat([prompt, answer])[None], fwd_hooks=noise + forced)
        assert torch.equal(logits[0, -NEW - 1 : -1].argmax(-1), answer)
        assert_close(found, forced.measures(answer)["surprisal"][0], atol=1e-3, rtol=0)


def test_the_mask_of_another_batch_is_refused(model):
    ids, mask = padded("right")
    for other, cause in ((ids[:, :6], "9 positions"), (ids[:1], "2 rows")):
        with pytest.raises(MechuqError, match=cause):
            model.lens.run_with_hooks(other, fwd_hooks=hooks.noise(NOISE, mask))


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize(("site", "positions"), [("resid_pre", slice(None)), ("mlp_out", [3, -1]), ("pattern", [8])])
def test_under_generate_a_restore_patches_the_prompt_alone(model, how, site, positions):
    lens, name = model.lens, hooks.hook_name(site, 2)
    _, cache = lens.run_with_cache(OTHER)

    def by_hand(activation, hook):
        activation = activation.clone()
        if site == "pattern":
            activation[:, :, :9, :9][:, :, positions] = cache[name][:, :, positions]
        else:
            activation[:, :9][:, positions] = cache[name][:, positions]
        return activation

    patch, mix = hooks.restore(cache, 2, site, positions), hooks.mix_layers(model.readout, [3])
    for _ in range(2):  # one list serves several calls
        mix.reset()
        answer = generate(lens, how, patch + mix, IDS)
        expected = lens.run_with_hooks(torch.cat([IDS, answer], dim=1), fwd_hooks=[(name, by_hand)])[:, 8:-1]
        assert_close(model.readout(mix.states[:, :, 0]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_a_restore_serves_passes_after_a_cached_prefix(model, count):
    lens = model.lens
    expected, cache = lens.run_with_cache(OTHER)
    patch = hooks.restore(cache, 3, "resid_post")
    for _ in range(2):
        past = lens.original_model(IDS[:, :-count], past_key_values=DynamicCache(), use_cache=True).past_key_values
        with lens.hooks(fwd_hooks=patch):
            found = lens.original_model(IDS[:, -count:], past_key_values=past).logits
        assert_close(found, expected[:, -count:])


def test_a_clean_pass_that_is_too_short_is_refused(model):
    _, cache = model.lens.run_with_cache(IDS[:, :5])
    with pytest.raises(MechuqError, match=r"\(1, 5, 32\) in the clean pass"):
        model.lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(cache, 1, "mlp_out"))
