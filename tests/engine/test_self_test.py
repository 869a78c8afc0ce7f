"""Which models take the fast path, and that it is right where the test at loading cannot see."""

import pytest
import torch
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import mechuq
from mechuq.engine import Row, attention, forward, prefill, self_test
from mechuq.model.prompts import Prompt
from tests import tiny

SPAN = 20
IDS = tiny.random_ids(3 * SPAN)
GROUPED = {"num_key_value_heads": 2, "pad_token_id": 1}
WINDOWED = {"sliding_window": SPAN}
BEYOND_THE_TEST = {
    "olmo3": WINDOWED,
    "gpt_oss": WINDOWED,
    "llama4_text": {"attention_chunk_size": SPAN, "floor_scale": SPAN + 3, "attn_scale": 1.0},
    "deepseek_v3": {},
    "gemma4_text": WINDOWED,
    "starcoder2": GROUPED | WINDOWED,  # which no line of mechuq or of `tiny` names
}


def wrapped(source):
    return mechuq.Model(source, tiny.tokenizer())


@pytest.mark.skipif(tiny.LENS_3, reason="3.9 lacks most of these families")
@pytest.mark.parametrize("name", BEYOND_THE_TEST)
@torch.no_grad()
def test_packed_rows_have_hugging_faces_logits_and_patterns_past_a_window_or_a_chunk(name):
    source = tiny.hf_model(name, **BEYOND_THE_TEST[name])
    model, expected = wrapped(source), source(IDS[None], output_attentions=True)
    assert model.is_fast and self_test._TOKENS < SPAN
    [start] = prefill(model, [Prompt(IDS[: SPAN + 5])])
    rest = IDS[SPAN + 5 :]
    rows = [Row(IDS[:7], last=7), Row(rest, start.past, last=len(rest), summary=list), Row(IDS, last=len(IDS))]
    outputs = forward(model, rows)
    for row, output in zip(rows, outputs, strict=True):
        own = slice(row.past.length, row.length)
        assert_close(model.readout(output.final[None]), expected.logits[:, own], atol=2e-4, rtol=0)
    for [found], pattern in zip(outputs[1].summaries, expected.attentions, strict=True):
        assert_close(found, pattern[0, :, -len(rest) :], atol=1e-4, rtol=0)


def test_a_mask_that_is_unusual_only_far_away_keeps_a_model_off_the_fast_path(monkeypatch):
    def near(batch, head, query, key):
        return query - key < 500

    make = modeling_llama.create_causal_mask
    monkeypatch.setattr(modeling_llama, "create_causal_mask", lambda **given: make(**given, and_mask_function=near))
    assert not wrapped(tiny.hf_model()).is_fast


def test_a_fault_that_is_smaller_than_the_rounding_of_16_bits_is_found(monkeypatch):
    right = attention.Attention.__call__
    monkeypatch.setattr(attention.Attention, "__call__", lambda *given: 1.01 * right(*given))
    with pytest.warns(UserWarning, match="failed the test of the fast path"):
        assert not wrapped(tiny.hf_model().bfloat16()).is_fast


@pytest.mark.skipif(tiny.LENS_3, reason="3.9 lacks Gemma 4")
def test_a_model_that_magnifies_rounding_keeps_its_shortcuts():
    """Gemma 4 does not scale its scores, so with random weights its attention is very sharp."""
    deep = {"num_hidden_layers": 16, "layer_types": ["sliding_attention", "full_attention"] * 8}
    wide = {"hidden_size": 128, "head_dim": 64, "global_head_dim": 128, "initializer_range": 0.02}
    assert wrapped(tiny.hf_model("gemma4_text", **deep, **wide)).is_fast


@pytest.mark.skipif(tiny.LENS_3, reason="3.9 lacks gpt-oss")
@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen2", torch.float16), ("qwen2", torch.bfloat16), ("gpt_oss", torch.bfloat16)]
)
@torch.no_grad()
def test_large_key_biases_in_16_bits_take_the_fast_path_and_keep_their_patterns(name, dtype):
    source = tiny.hf_model(name, rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for block in source.model.layers:  # in a dimension that hardly turns, so that all scores rise alike
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj):
            projection.bias[3::8], projection.weight[3::8] = 512, 0
    model = wrapped(source.to(dtype))
    [output] = forward(model, [Row(IDS, last=len(IDS), summary=list)])
    assert model.is_fast
    found = model.readout(output.final[None])
    expected = source.float()(IDS[None], output_attentions=True)
    assert (found - expected.logits).norm(dim=-1).median() < 0.1 * expected.logits.norm(dim=-1).median()
    assert_close(output.summaries[0][0], expected.attentions[0][0], atol=0.03, rtol=0)


def test_the_test_at_loading_is_made_without_tf32(monkeypatch):
    seen, right = set(), attention.Attention.__call__

    def spy(*given):
        seen.add(torch.get_float32_matmul_precision())
        return right(*given)

    monkeypatch.setattr(attention.Attention, "__call__", spy)
    torch.set_float32_matmul_precision("medium")
    try:
        assert wrapped(tiny.hf_model()).is_fast
        assert seen == {"highest"} and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
