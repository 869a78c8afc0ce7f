"""The hooks in plain TransformerLens, with nothing else of mechuq."""

import pytest
import torch
from torch.testing import assert_close

from mechuq import MechuqError, hooks
from tests import oracle, tiny

IDS, LAYERS = tiny.random_ids(10)[None], range(tiny.N_LAYERS)
NOISE = 0.3 * torch.randn(7, tiny.D_MODEL, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.usefixtures("no_gradients")


def recorded(lens):
    clean = {}
    lens.run_with_hooks(IDS, fwd_hooks=hooks.record(clean, LAYERS))
    return clean


@pytest.mark.parametrize("name", tiny.MODELS)
def test_noise_restore_and_fork_equal_hugging_face_hooks(model_of, name):
    lens = model_of(name).lens
    _, corrupt, restored = oracle.trace(tiny.hf_model(name), IDS[0, :7], IDS[0, 7:], NOISE)
    clean = recorded(lens)

    def answer(extra):
        logits = lens.run_with_hooks(IDS, fwd_hooks=hooks.noise(NOISE) + extra)
        return logits.log_softmax(-1)[:, range(6, 9), IDS[0, 7:]]

    assert_close(answer(hooks.restore(clean, layer=2, site="mlp_out"))[0], restored[1, 2], atol=1e-3, rtol=0)
    rows = torch.cat([corrupt[None], restored.transpose(0, 1).flatten(0, 1)])
    assert_close(answer(hooks.fork(clean, LAYERS)), rows, atol=1e-3, rtol=0)


def test_record_equals_the_lens_cache_and_restore_takes_either(model):
    _, cache = model.lens.run_with_cache(IDS)
    mine = {}
    model.lens.run_with_hooks(IDS, fwd_hooks=hooks.record(mine, [1, 3], sites=["embed", "resid_post"]))
    assert list(mine) == ["hook_embed", "blocks.1.hook_resid_post", "blocks.3.hook_resid_post"]
    for name, value in mine.items():
        assert torch.equal(value, cache[name])
    with model.lens.hooks(fwd_hooks=hooks.noise(NOISE) + hooks.restore(cache, 1, "resid_post")):
        restored = model.lens(IDS)
    assert_close(restored, model.lens(IDS))


def test_noise_leaves_later_positions_and_generated_tokens_alone():
    [(_, add)] = hooks.noise(NOISE)
    embeddings = torch.zeros(2, 10, tiny.D_MODEL)
    noised = add(embeddings, hook=None)
    assert torch.equal(noised[1, :7], NOISE) and not noised[:, 7:].any() and not embeddings.any()
    assert not add(embeddings[:, :1], hook=None).any()


def test_a_restore_changes_its_own_rows_and_positions_alone(model):
    clean, batch = recorded(model.lens), IDS.repeat(3, 1)
    noisy = model.lens.run_with_hooks(batch, fwd_hooks=hooks.noise(NOISE))
    patch = hooks.restore(clean, 1, "attn_out", positions=[4, 6], rows=[1])
    changed = (model.lens.run_with_hooks(batch, fwd_hooks=hooks.noise(NOISE) + patch) != noisy).any(-1)
    assert changed.tolist() == [[False] * 10, [False] * 4 + [True] * 6, [False] * 10]


def test_a_fork_refuses_a_batch(model):
    with pytest.raises(MechuqError, match="one sequence at a time"):
        model.lens.run_with_hooks(IDS.repeat(2, 1), fwd_hooks=hooks.fork(recorded(model.lens), LAYERS))
