"""The engine on rows of unequal length, against Hugging Face and against plain hooks."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechuq
from mechuq import hooks
from mechuq.engine import NO_PAST, Entry, Record, Row, forward, memory, passes, prefill, tiles
from mechuq.hooks import Edit
from mechuq.model.prompts import Prompt
from tests import tiny
from tests.tiny import D_MODEL, N_LAYERS, random_ids

EVERY = [*tiny.MODELS, *tiny.FURTHER]
SHOTS, PASSAGE = random_ids(11, 1), random_ids(9, 2)
SEQUENCES = [
    torch.cat([SHOTS, PASSAGE, random_ids(3, 3)]),
    random_ids(2, 4),
    torch.cat([SHOTS, random_ids(30, 5)]),
    torch.cat([SHOTS, PASSAGE, random_ids(7, 6)]),
    torch.cat([SHOTS, PASSAGE]),
    torch.cat([SHOTS, PASSAGE]),
]


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


@pytest.fixture(params=["fast", "slow"])
def either(request, model, monkeypatch):
    monkeypatch.setattr(model, "fast", request.param == "fast")
    return model


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("name", EVERY)
@torch.no_grad()
def test_rows_with_shared_prefixes_give_hugging_faces_logits(model_of, name):
    model, oracle = model_of(name), tiny.hf_model(name)
    assert model.is_fast == (not name.endswith("-hooked"))
    starts = prefill(model, [Prompt(ids) for ids in SEQUENCES])
    more = [random_ids(count, count) for count in (1, 8, 2, 5, 1, 3)]
    outputs = forward(model, [Row(ids, start.past, last=len(ids)) for start, ids in zip(starts, more, strict=True)])
    for ids, start, tail, output in zip(SEQUENCES, starts, more, outputs, strict=True):
        found = model.readout(torch.cat([start.state[0], output.final])[None])[0]
        close(found, oracle(torch.cat([ids, tail])[None]).logits[0, len(ids) - 1 :])


@torch.no_grad()
def test_a_shared_prefix_is_read_once_and_still_recorded_for_each_row(either):
    prompts = [Prompt(ids, question=range(min(len(SHOTS), len(ids) - 1), len(ids))) for ids in SEQUENCES]
    starts = prefill(either, prompts, sites=["mlp_out", "z"])
    distinct = {tuple(ids[:count].tolist()) for ids in SEQUENCES for count in range(1, len(ids) + 1)}
    assert starts[0].past.cache.used == len(distinct) + 1  # the repeated prompt reads its last token again
    for prompt, start in zip(prompts, starts, strict=True):
        seen = {}
        either.plain_states(prompt.ids, hooks.record(seen, range(N_LAYERS), ["mlp_out", "z"]))
        close(start.activations, {name: value[:, prompt.query_start :] for name, value in seen.items()})


EDITS = [
    [Edit.noise(random(6, D_MODEL), start=9)],
    [
        Edit.ablate("z", [1, 2], heads=[0, 3]),
        Edit.steer("resid_pre", 2, random(D_MODEL), 3.0, positions=slice(1, None)),
    ],
    [Edit.restore("mlp_out", 1, random(5, D_MODEL), start=20), Edit("mlp_out", 1, "scale", 2.0, positions=[22, 3])],
    [Edit("mlp_out", 1, "scale", 2.0, positions=[22, 3]), Edit.restore("mlp_out", 1, random(5, D_MODEL), start=20)],
    [Edit("z", [0, 3], "set", random(2, 2, 1, 3), positions=[15, 19], heads=[2], neurons=[0, 1, 5], strength=0.5)],
    Edit.dropout(0.3, range(N_LAYERS), range(12, 20), D_MODEL)[0],
]


@pytest.mark.parametrize("name", EVERY)
@torch.no_grad()
def test_each_rows_edits_equal_its_plain_hooks(model_of, name):
    model = model_of(name)
    rows = [Row(ids, edits=edits, last=len(ids)) for ids, edits in zip(SEQUENCES, EDITS, strict=True)]
    for row, output in zip(rows, forward(model, rows), strict=True):
        edited = model.plain_states(row.ids, [hook for edit in row.edits for hook in edit.hooks()])[0]
        close(output.final, edited)
        assert not torch.allclose(edited, model.plain_states(row.ids)[0], atol=1e-2)


@pytest.mark.parametrize(
    "edit", [Edit.ablate("post", [1, 3], neurons=[3, 40]), Edit.ablate("pattern", 1, heads=[1], positions=[19])]
)
@torch.no_grad()
def test_neurons_and_sites_that_only_the_bridge_has_are_edited_after_a_cached_prefix(model, edit):
    ids = SEQUENCES[4]
    past = model.advance(ids[:15])[1]
    edit = Edit(**vars(edit) | {"positions": edit.positions or slice(15, None)})
    [output] = forward(model, [Row(ids[15:], past, edits=[edit], last=5)])
    close(output.final, model.plain_states(ids, edit.hooks())[0, 15:])
    assert not torch.allclose(output.final, model.plain_states(ids)[0, 15:], atol=1e-2)


@torch.no_grad()
def test_rows_join_at_their_own_layers(either):
    rows, expected = [], []
    for ids, layer in zip([SEQUENCES[4], *SEQUENCES], (3, 0, 1, N_LAYERS, 2, 1, 2), strict=True):
        other = random(len(ids), D_MODEL)
        rows.append(Row(ids, entry=Entry(layer, other) if layer else None, last=2))
        swap = Edit.restore("resid_post", layer - 1, other).hooks() if layer else []
        expected.append(either.plain_states(ids, swap)[0, -2:])
    close([output.final for output in forward(either, rows)], expected)


@torch.no_grad()
def test_standing_edits_reach_every_kind_of_pass_and_then_end(either):
    edit, ids = Edit.steer("resid_post", 1, random(D_MODEL), positions=slice(4, None)), SEQUENCES[0]
    clean, expected = either.plain_states(ids), either.plain_states(ids, edit.hooks())
    with either.edited([edit]):
        close(either.plain_states(ids), expected)
        close(either.states(ids, past=either.advance(ids[:8])[1]), expected[:, 8:])
        close(either.states(ids, hooks.record({}, [0])), expected)
    close(either.states(ids), clean)


@torch.no_grad()
def test_long_rows_in_many_buckets_and_passes(model_of, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_LIMITS", tiles.Limits(queries=4, slack=0, size=1024))
    model = model_of("gemma2")
    outputs = forward(model, [Row(ids, last=len(ids)) for ids in SEQUENCES], memory=50 * memory.working_bytes(model))
    close([output.final for output in outputs], [model.plain_states(ids)[0] for ids in SEQUENCES])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 5), st.integers(1, 12)), min_size=1, max_size=8))
def test_every_query_sees_its_own_sequence_once_and_nothing_else(shapes):
    slots = [np.r_[:shared, 100 * row : 100 * row + own + new] for row, (shared, own, new) in enumerate(shapes, 1)]
    counts = [new for _, _, new in shapes]
    expected = [list(own[: len(own) - new + i + 1]) for own, new in zip(slots, counts, strict=True) for i in range(new)]
    rows, found = list(map(tiles.Span, np.cumsum([0, *counts]), counts, slots)), {}
    for queries, keys in tiles.arrange(rows, tiles.Limits(5, 100, 2**12), 4, 4):
        for (tile, item), token in np.ndenumerate(queries.source):
            is_own = np.isin(keys.owner[tile], [tiles.SHARED, queries.owner[tile, item]])
            found[token] = list(keys.source[tile, is_own & (keys.position[tile] <= queries.position[tile, item])])
    assert found == dict(enumerate(expected))


@torch.no_grad()
def test_running_out_of_memory_halves_the_pass(model, monkeypatch):
    sizes, one_pass = [], passes.one_pass

    def cramped(model, rows, **options):
        sizes.append(len(rows))
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return one_pass(model, rows, **options)

    monkeypatch.setattr(passes, "one_pass", cramped)
    starts = prefill(model, [Prompt(ids) for ids in SEQUENCES])
    assert sizes == [6, 3, 2, 2, 2]
    close([start.state for start in starts], [model.plain_states(ids)[:, -1:] for ids in SEQUENCES])


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "phi3", "llama"])
@torch.no_grad()
def test_weights_changed_through_the_bridge_reach_the_fast_path(folder_of, name):
    model, ids = mechuq.load(folder_of(name), "cpu"), SEQUENCES[0]
    before = model.states(ids)
    model.lens.blocks[1].attn.v.weight.mul_(-1)
    assert model.is_fast and not torch.allclose(model.states(ids), before, atol=1e-2)
    close(model.states(ids), model.plain_states(ids))


@torch.no_grad()
def test_a_batch_of_sequences_continues_from_its_own_past(either):
    ids = torch.stack([random_ids(9, seed) for seed in range(3)])
    past = either.advance(ids[:, :5])[1]
    close(either.states(ids[[2, 0]], past=past.rows([2, 0])), either.plain_states(ids)[[2, 0], 5:])
    assert past.first(0) is NO_PAST


def test_recomputing_gives_the_same_gradient(model_of):
    model, slopes = model_of("gemma2"), []
    for recompute in (False, True):
        strength = torch.zeros(N_LAYERS, 1, 1, requires_grad=True)
        edit = Edit("attn_out", range(N_LAYERS), "set", random(D_MODEL), strength=strength)
        outputs = forward(model, [Row(ids, edits=[edit]) for ids in SEQUENCES], Record(), recompute=recompute)
        slopes += torch.autograd.grad(sum(output.final.square().sum() for output in outputs), [strength])
    assert slopes[0].all()
    close(*slopes)


@torch.no_grad()
def test_attention_never_goes_to_cudnn(model, monkeypatch):
    allowed, fused = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return fused(*arguments, **options)

    monkeypatch.setattr("mechuq.engine.attention.scaled_dot_product_attention", spy)
    model.states(SEQUENCES[0])
    assert allowed == [False] * N_LAYERS and torch.backends.cuda.cudnn_sdp_enabled()


def test_gradients_flow_back_through_a_past(model):
    ids, shift = random_ids(8), torch.zeros(5, D_MODEL, requires_grad=True)
    _, past = model.advance(ids[:5], hooks.noise(shift))
    _, past = model.advance(ids[:7], past=past)
    [found] = torch.autograd.grad(model.states(ids, past=past).sum(), shift)
    [expected] = torch.autograd.grad(model.plain_states(ids, hooks.noise(shift))[:, -1].sum(), shift)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_weights_get_hugging_faces_gradients(model_of, name):
    model, source, ids = model_of(name), tiny.hf_model(name), SEQUENCES[0]
    ours = model.log_probs(model.states(ids[:-1]), ids[1:]).sum()
    theirs = source(ids[None, :-1]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].sum()
    down = {"llama": "model.layers.1.mlp.down_proj", "gpt2": "transformer.h.1.mlp.c_proj"}[name]
    found, expected = (
        torch.autograd.grad(loss, [inner.get_submodule(part).weight for part in (down, "lm_head")])
        for loss, inner in ((ours, model.lens.original_model), (theirs, source))
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
