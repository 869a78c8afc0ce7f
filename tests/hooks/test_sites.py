import pytest
import torch
from torch.testing import assert_close

from mechuq import Edit, MechuqError, hooks
from tests import tiny

IDS, OTHER = tiny.random_ids(11, seed=1)[None], tiny.random_ids(11, seed=5)[None]
SEVERAL = [name for name in tiny.MODELS if name.startswith(("llama", "gpt2", "gemma2", "qwen3", "mixtral"))]

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.mark.parametrize("name", SEVERAL)
def test_every_hook_point_is_reached_by_its_full_name_and_by_its_site(model_of, name):
    points = model_of(name).lens.hook_dict
    for full in points:
        layer = int(full.split(".")[1]) if full.startswith("blocks.") else 0
        site = full.removeprefix(f"blocks.{layer}.")
        [(edited, _)] = Edit(full).hooks()
        for found in (hooks.hook_name(full, layer), hooks.hook_name(site, layer), edited):
            assert points[found] is points[full]


@pytest.mark.parametrize("name", SEVERAL)
def test_positions_are_positions_at_every_site(model_of, name):
    lens, refused = model_of(name).lens, model_of(name).sites.refusals
    _, cache = lens.run_with_cache(IDS)
    for full in [key for key in cache if key.startswith("blocks.1.") and 11 in cache[key].shape[1:]]:
        if full in refused:
            continue
        kept, axis = {}, cache[full].shape.index(11)
        lens.run_with_hooks(IDS, fwd_hooks=hooks.record(kept, [1], [full], positions=slice(7, 10)))
        assert_close(kept[full], cache[full].narrow(axis, 7, 3), msg=full)


@pytest.mark.parametrize("name", [name for name in SEVERAL if name.startswith(("llama", "gpt2"))])
@pytest.mark.parametrize(
    "site",
    ["post", "pre", "mlp_post", "resid_mid", "q", "k", "v", "z", "pattern", "attn_scores", "ln1.hook_normalized"],
)
def test_a_restore_at_one_position_changes_none_before_it(model_of, name, site):
    lens, clean = model_of(name).lens, {}
    lens.run_with_hooks(OTHER, fwd_hooks=hooks.record(clean, [1], [site]))
    patched = lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(clean, 1, site, positions=[9]))
    assert ((patched - lens(IDS)).abs() > 1e-4).any(-1)[0].tolist() == [False] * 9 + [True] * 2
    forked = lens.run_with_hooks(IDS, fwd_hooks=hooks.fork(clean, [1], [site], positions=[9]))
    assert_close(forked[1:], patched, atol=1e-4, rtol=0)


@pytest.mark.parametrize("site", ["pattern", "z", "result"])
def test_heads_picks_heads(model_of, site, monkeypatch):
    lens, name, kept = model_of("gpt2").lens, hooks.hook_name(site, 1), {}
    monkeypatch.setattr(lens.cfg, "use_attn_result", site == "result")
    _, cache = lens.run_with_cache(OTHER)
    index = (0, 2, 9) if site == "pattern" else (0, 9, 2)

    def by_hand(activation, hook):
        activation = activation.clone()
        activation[index] = cache[name][index]
        return activation

    expected = lens.run_with_hooks(IDS, fwd_hooks=[(name, by_hand)])
    assert not torch.allclose(expected, lens(IDS), atol=1e-3)
    assert_close(lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(cache, 1, site, [9], heads=[2])), expected)
    forked = lens.run_with_hooks(IDS, fwd_hooks=hooks.fork(cache, [1], [site], [9], heads=[2]))
    assert_close(forked[1:], expected, atol=1e-4, rtol=0)
    lens.run_with_hooks(OTHER, fwd_hooks=hooks.record(kept, [1], [site], [9], heads=[2]))
    assert_close(kept[name][0, 0, 0], cache[name][index])


def test_what_a_site_lacks_is_named(model):
    _, cache = model.lens.run_with_cache(OTHER)
    for cause, make in {
        "has no heads": lambda: hooks.restore(cache, 1, "mlp_out", heads=[0]),
        "has 2 heads": lambda: hooks.restore(cache, 1, "k", heads=[3]),
        "has 11 positions": lambda: hooks.restore(cache, 1, "pattern", positions=[11]),
        "not in layer 1": lambda: hooks.restore(cache, 1, "blocks.2.attn.hook_z"),
        "takes no positions": lambda: hooks.record({}, [1], ["expert_weights"], positions=[2]),
    }.items():
        with pytest.raises(MechuqError, match=cause):
            model.lens.run_with_hooks(IDS, fwd_hooks=make())


@pytest.mark.parametrize("site", ["z", "pattern"])
@pytest.mark.parametrize(
    "where", [{"positions": [9]}, {"heads": [2]}, {"positions": [-1, 4], "heads": [3, 0]}, {"positions": slice(3, 6)}]
)
def test_a_recorded_part_goes_back_where_it_came_from(model, site, where):
    lens, part = model.lens, {}
    _, whole = lens.run_with_cache(OTHER)
    lens.run_with_hooks(OTHER, fwd_hooks=hooks.record(part, [1], [site], **where))
    expected = lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(whole, 1, site, **where))
    assert not torch.allclose(expected, lens(IDS), atol=1e-3)
    for again in ({}, where):
        assert torch.equal(lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(part, 1, site, **again)), expected)
    assert_close(lens.run_with_hooks(IDS, fwd_hooks=hooks.fork(part, [1], [site]))[1:], expected, atol=1e-4, rtol=0)


def test_a_last_position_goes_to_the_last_of_a_prompt_of_any_length(model):
    lens, part = model.lens, {}
    expected = lens.run_with_hooks(OTHER[:, :6], fwd_hooks=hooks.record(part, [3], ["resid_post"], [-1]))
    for ids in (IDS, IDS[:, :4]):
        found = lens.run_with_hooks(ids, fwd_hooks=hooks.restore(part, 3, "resid_post"))
        assert_close(found, torch.cat([lens(ids)[:, :-1], expected[:, -1:]], dim=1))


def test_a_part_is_not_restored_where_it_was_not_recorded_or_if_its_place_is_unknown(model):
    lens, part, name = model.lens, {}, hooks.hook_name("z", 1)
    lens.run_with_hooks(OTHER, fwd_hooks=hooks.record(part, [1], ["z"], [9], [2]))
    whole = lens.run_with_cache(OTHER)[1]
    for cause, clean, where in (
        (r"recorded at the positions \[9\]", part, {"positions": [8]}),
        (r"recorded at the heads \[2\]", part, {"heads": [1, 2]}),
        ("none of the positions", whole, {"positions": slice(20, None)}),
        ("sliced cache", lens.run_with_cache(OTHER, names_filter=name, pos_slice=9)[1], {}),
        ("sliced cache", lens.run_with_cache(OTHER, names_filter=name, pos_slice=9)[1], {"positions": [9]}),
        ("sliced cache", lens.run_with_cache(OTHER, remove_batch_dim=True)[1], {}),
        ("sliced cache", {name: whole[name][:, :, 2:3]}, {}),
    ):
        with pytest.raises(MechuqError, match=cause):
            lens.run_with_hooks(IDS, fwd_hooks=hooks.restore(clean, 1, "z", **where))
