"""Edits of heads in several layers, of attention to some keys, and along directions, against plain hooks."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from mechuq import Edit, MechuqError, hooks
from mechuq.engine import Row, forward
from mechuq.engine.passes import takes_fast_path
from tests import tiny
from tests.hooks.batches import NEW, PROMPTS, WAYS, generate, padded

PAIRS = [(2, 3), (0, 1), (2, 0)]
IDS = tiny.random_ids(15)
DIRECTIONS = torch.randn(2, tiny.D_MODEL, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.usefixtures("no_gradients")


def close(found, expected):
    assert_close(found, expected, atol=1e-3, rtol=1e-4)


def check_every_way(model, edit, by_hand, monkeypatch):
    """As hooks, and on both paths: as a row's edit beside a plain row, and as the model's after a cached prefix."""
    expected, plain = model.plain_states(IDS, by_hand), model.plain_states(IDS)
    assert (expected - plain).abs().max() > 0.01
    close(model.plain_states(IDS, edit.hooks()), expected)
    for fast in (True, False):
        monkeypatch.setattr(model, "fast", fast)
        rows = [Row(IDS[:4], last=4), Row(IDS, edits=[edit], last=len(IDS))]
        assert takes_fast_path(model, rows) == (fast and model.shortcuts.fast)
        close(torch.cat([output.final for output in forward(model, rows)]), torch.cat([plain[0, :4], expected[0]]))
        with model.edited([edit]):
            _, past = model.advance(IDS[:6], prompt_length=len(IDS))
            close(model.states(IDS, past=past), expected[:, 6:])


@pytest.mark.parametrize("heads", [PAIRS, np.array(PAIRS), pd.DataFrame(PAIRS, columns=["layer", "head"])])
def test_each_pair_gets_its_own_value(model, heads, monkeypatch):
    values = torch.arange(24.0).view(3, 8) / 10

    def put(z, hook):
        for (layer, head), value in zip(PAIRS, values, strict=True):
            if layer == hook.layer():
                z[:, :, head] = value
        return z

    by_hand = [(f"blocks.{layer}.attn.hook_z", put) for layer in (0, 2)]
    check_every_way(model, Edit.ablate("z", heads=heads, value=values), by_hand, monkeypatch)


def test_the_hook_factories_take_pairs(model):
    seen, lens = {}, model.lens
    lens.run_with_hooks(IDS.flip(0)[None], fwd_hooks=hooks.record(seen, sites="z", heads=PAIRS))
    assert {name: one.shape[2] for name, one in seen.items()} == {"blocks.0.attn.hook_z": 1, "blocks.2.attn.hook_z": 2}
    cache = lens.run_with_cache(IDS.flip(0)[None])[1]
    each = [hooks.restore(cache, 0, "z", heads=[1]), hooks.restore(cache, 2, "z", heads=[0, 3])]
    for source in (seen, cache):
        found = model.plain_states(IDS, hooks.restore(source, None, "z", heads=PAIRS))
        close(found, model.plain_states(IDS, each[0] + each[1]))
    forked = model.plain_states(IDS, hooks.fork(cache, sites="z", heads=PAIRS))
    close(forked[1:], torch.cat([model.plain_states(IDS, own) for own in each]))
    with pytest.raises(MechuqError, match="None of the heads"):
        hooks.restore(cache, 1, "z", heads=PAIRS)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "gpt_neox", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("site", ["attn_scores", "pattern"])
def test_attention_to_some_keys_is_scaled(model_of, name, site, monkeypatch):
    def scale(attention, hook):
        attention = attention.clone()
        for head in (head for layer, head in PAIRS if layer == hook.layer()):
            attention[:, head, -1, [10, 13]] *= 5
        return attention

    edit = Edit(site, operation="scale", value=5, heads=PAIRS, positions=[-1], keys=[10, -2])
    by_hand = [(f"blocks.{layer}.attn.hook_{site}", scale) for layer in (0, 2)]
    check_every_way(model_of(name), edit, by_hand, monkeypatch)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_no_edit_of_scores_lifts_the_mask(model_of, name, monkeypatch):
    seen = torch.ones(len(IDS), len(IDS)).tril().triu(-5 if name == "mistral" else -len(IDS))
    uniform = [("blocks.1.attn.hook_pattern", lambda pattern, hook: pattern * 0 + seen / seen.sum(1, keepdim=True))]
    check_every_way(model_of(name), Edit("attn_scores", 1, "scale", 0), uniform, monkeypatch)


def test_a_pattern_is_set_for_earlier_keys_only(model, monkeypatch):
    values = torch.rand(len(IDS), 4, len(IDS), generator=torch.Generator().manual_seed(0))
    by_hand = [("blocks.1.attn.hook_pattern", lambda pattern, hook: values.transpose(0, 1).tril()[None])]
    check_every_way(model, Edit.restore("pattern", 1, values), by_hand, monkeypatch)


@pytest.mark.parametrize("how", WAYS)
def test_keys_skip_the_pads_under_generate(model, how):
    edit, seen = Edit("attn_scores", [0, 2], "add", -torch.inf, keys=[1, 2]), hooks.mix_layers(model.readout, [3])
    ids, mask = padded("left")
    answers = generate(model.lens, how, edit.hooks(mask) + seen, ids, mask)
    for prompt, answer, states in zip(PROMPTS, answers, seen.states[:, :, 0], strict=True):
        with model.edited([edit]):
            close(states, model.states(torch.cat([prompt, answer]))[0, -NEW - 1 : -1])


def test_a_summary_sees_the_edited_pattern(model):
    row = Row(IDS, edits=[Edit.ablate("pattern", 1, keys=[0])], last=2, summary=list)
    [patterns] = forward(model, [row])[0].stacked_summaries()
    assert (patterns[..., 0].amax((1, 2)) == 0).tolist() == [False, True, False, False]


@pytest.mark.parametrize("value", [0.0, torch.linspace(-1, 1, tiny.D_MODEL)])
def test_a_projection_is_the_least_squares_fit(model, value, monkeypatch):
    def by_hand(resid, hook):
        fit = np.linalg.lstsq(DIRECTIONS.T.numpy(), (resid[0] - value).T.numpy())[0]
        return resid - torch.tensor(fit).T @ DIRECTIONS

    dependent = torch.cat([DIRECTIONS * torch.tensor([[1e-4], [1e3]]), DIRECTIONS.sum(0, keepdim=True)])
    edit = Edit.project("resid_post", [0, 2], dependent, value)
    check_every_way(model, edit, [(f"blocks.{layer}.hook_resid_post", by_hand) for layer in (0, 2)], monkeypatch)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Edit.ablate("z", heads=(2, 1)), "needs its layers"),
        (lambda: Edit.ablate("z", 1, heads=PAIRS), "name their layers"),
        (lambda: Edit.ablate("blocks.1.attn.hook_z", heads=[(0, 1)]), "names its layer"),
        (lambda: Edit.ablate("z", heads=[(0, 1), 2]), "pairs of them"),
        (lambda: Edit.ablate("z", heads=[(0, 1), (0, 1)]), "must differ"),
        (lambda: Edit.ablate("z", heads=[(0, 4)]), "4 heads"),
        (lambda: Edit.ablate("z", heads=PAIRS, value=torch.ones(2, 8)), "of 3 heads"),
        (lambda: Edit.ablate("z", 1, keys=[0]), "no keys"),
        (lambda: Edit.ablate("pattern", 1, keys=[15]), "past the end"),
        (lambda: Edit.ablate("pattern", 1, torch.ones(3), keys=[0, 1]), "of 2 keys"),
        (lambda: Edit.project("resid_pre", 1, DIRECTIONS.T), "a direction has 2"),
        (lambda: Edit.project("resid_pre", 1, torch.zeros(32)), "not all 0"),
    ],
)
def test_bad_input_is_named(model, make, cause):
    with pytest.raises(MechuqError, match=cause):
        model.plain_states(IDS, make().hooks())
