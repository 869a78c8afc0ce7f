"""Every form of prompt gives what its tokens give alone."""

from functools import cache

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mechuq
from mechuq import Marked, MechuqError, Noise, Patch
from mechuq.metrics import logit_difference
from tests import tiny

CLEAN, CORRUPT = ["What is Z", "The capital of Z is Q"], ["What is Q", "The capital of Q is Z"]
DIFFERENCE = logit_difference(5, 6)
CHATS = [[{"role": "user", "content": text}] for text in CLEAN]
# GPT-2 has one token for all three.
SPECIAL = {"one token": {"bos_token": "<|end|>"}, "pad is EOS": {}, "own pad": {"pad_token": "<|start|>"}}


@pytest.fixture(scope="module")
def base_model_of(tmp_path_factory):
    @cache
    def build(kind):
        folder, tokenizer = tmp_path_factory.mktemp("base"), tiny.tokenizer(None)
        tokenizer.add_special_tokens(SPECIAL[kind])
        tiny.hf_model("gpt2").save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return mechuq.load(str(folder), "cpu")

    return build


@pytest.fixture
def gpt2(base_model_of):
    return base_model_of("one token")


def patched(model, clean, corrupt, metric=DIFFERENCE, **options):
    return mechuq.patch(model, clean=clean, corrupt=corrupt, metric=metric, layers=1, **options)


@pytest.mark.parametrize("prepend_bos", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", SPECIAL)
@torch.no_grad()
def test_a_padded_batch_gives_each_prompt_as_if_alone(base_model_of, kind, side, prepend_bos):
    lens = (model := base_model_of(kind)).lens
    batches = [lens.to_tokens(texts, prepend_bos, side) for texts in (CLEAN, CORRUPT)]
    alone = [[lens.to_tokens(text, prepend_bos)[0] for text in texts] for texts in (CLEAN, CORRUPT)]
    found = patched(model, *batches)
    assert [ids.tolist() for ids in found.ids] == [ids.tolist() for ids in alone[0]]
    logits = torch.stack([tiny.hf_model("gpt2")(ids[None]).logits[0, -1] for ids in alone[0]])
    assert_close(found.clean, (logits[:, 5] - logits[:, 6]).mean(), atol=1e-4, rtol=0)
    assert_close(found.each[0], patched(model, alone[0][0], alone[1][0]).each[0], atol=1e-4, rtol=0)
    ragged = patched(model, [batches[0][0], alone[0][0]], Noise(), prepend_bos=prepend_bos)
    assert_close(ragged.ids, [alone[0][0]] * 2)
    one_row = patched(model, batches[0][0], batches[1][:1], prepend_bos=prepend_bos)
    assert torch.equal(one_row.ids, alone[0][0])


def test_trace_ids_drops_a_prompts_pads(gpt2):
    padded, alone = gpt2.lens.to_tokens(CLEAN)[0], gpt2.lens.to_tokens(CLEAN[0])[0]
    for prompt in (padded, {"input_ids": padded, "attention_mask": torch.arange(len(padded)) < len(alone)}):
        assert mechuq.dud.trace_ids(gpt2, prompt, [5]).ids.tolist() == [*alone.tolist(), 5]


@pytest.mark.parametrize(("clean", "corrupt", "message"), [(CLEAN, [], "no prompt at all"), ({*CLEAN}, CORRUPT, "set")])
def test_prompts_that_cannot_be_paired_are_refused(gpt2, clean, corrupt, message):
    with pytest.raises(MechuqError, match=message):
        patched(gpt2, clean, corrupt)


def test_a_mask_and_a_span_from_the_end_choose_the_same_token(gpt2):
    clean, corrupt = (gpt2.lens.to_tokens(texts[0]) for texts in (CLEAN, CORRUPT))
    for prompt, positions in ((clean, clean != corrupt), (Marked(clean, name=-1), "name")):
        assert patched(gpt2, prompt, corrupt, positions=positions, by="position").axes["position"] == [
            len(clean[0]) - 1
        ]


def test_a_last_token_that_may_be_a_pad_needs_a_mask(gpt2):
    ids = torch.tensor([7, 8, gpt2.tokenizer.eos_token_id])
    for given in (ids, torch.stack([ids, ids.flip(0)])):
        with pytest.raises(MechuqError, match="a pad or an EOS"):
            patched(gpt2, given, Noise())
    assert torch.equal(patched(gpt2, {"input_ids": ids, "attention_mask": [1, 1, 1]}, Noise()).ids, ids)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True},
        {"padding": "max_length", "max_length": 30, "padding_side": "left", "return_tensors": "pt"},
    ],
)
def test_a_tokenizers_output_gives_its_own_tokens(gpt2, options):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<|start|>"  # which is not the lens's
    expected, encoded = [tokenizer.encode(text) for text in CLEAN], tokenizer(CLEAN, **options)
    for given in (encoded, datasets.Dataset.from_dict(dict(encoded))):
        assert [ids.tolist() for ids in patched(gpt2, given, Noise()).ids] == expected
    assert patched(gpt2, tokenizer(CLEAN[0], **options), Noise()).ids.tolist() == expected[0]


@pytest.mark.parametrize(
    "column",
    [
        lambda values: pd.Series(values, index=[7, 3]),
        lambda values: datasets.Dataset.from_dict({"text": values})["text"],
        np.array,
    ],
)
def test_a_column_is_a_list(gpt2, column):
    found = patched(gpt2, column(CLEAN), column(CORRUPT), logit_difference(column(["Z", "Q"]), column([5, 6])))
    assert torch.equal(found.each, patched(gpt2, CLEAN, CORRUPT, logit_difference(["Z", "Q"], [5, 6])).each)


def test_a_chat_has_the_tokens_of_its_template(model):
    def templated(chat, **options):
        return model.tokenizer.apply_chat_template(chat, return_dict=False, **options)

    found = patched(model, pd.Series(CHATS), Noise())
    assert [ids.tolist() for ids in found.ids] == [templated(chat, add_generation_prompt=True) for chat in CHATS]
    begun = [*CHATS[0], {"role": "assistant", "content": "It is"}]
    found = patched(model, Marked(begun, subject="Z"), Noise(), by="position")
    assert found.ids.tolist() == templated(begun, continue_final_message=True)
    first_noised = found.effects.any(0)[0].nonzero()[0, 0]
    assert "".join(found.tokens[first_noised:]).startswith(CLEAN[0])


@pytest.mark.parametrize("default", [True, False])
def test_a_text_has_the_positions_that_the_lens_gives_it(gpt2, monkeypatch, default):
    monkeypatch.setattr(gpt2.lens.cfg, "default_prepend_bos", default)
    for given in (None, True, False):
        at = gpt2.lens.get_token_position("Z", "What is Z of the", prepend_bos=given)
        options = {"sites": ["resid_pre"], "layers": 0, "positions": at, "prepend_bos": given}
        found = mechuq.patch(gpt2, "What is Z of the", "What is Q of the", DIFFERENCE, **options)
        assert found.normalised.item() == pytest.approx(1, abs=1e-3)
        assert torch.equal(found.ids, gpt2.lens.to_tokens("What is Z of the", given)[0])


def test_noise_spares_the_bos_token_unless_it_is_on_the_whole_prompt(gpt2):
    def at_bos(prompt, noise):
        return patched(gpt2, prompt, noise, by="position").effects[..., 0].any()

    assert not at_bos(CLEAN[0], Noise()) and not at_bos(gpt2.lens.to_tokens(CLEAN[0]), Noise())
    assert at_bos(CLEAN[0], Noise(span="prompt"))


@pytest.mark.parametrize("prepend_bos", [None, False])
def test_a_base_model_reads_a_text_alike_in_trace_and_patch(gpt2, prepend_bos):
    trace = mechuq.trace(gpt2, CLEAN[1], answer=" is", prepend_bos=prepend_bos)
    found = mechuq.patch(gpt2, CLEAN[1], Noise(), mechuq.metrics.probability(" is"), prepend_bos=prepend_bos)
    assert torch.equal(trace.ids, gpt2.lens.to_tokens(CLEAN[1] + " is", prepend_bos)[0])
    assert torch.equal(trace.ids[:-1], found.ids) and trace.prompt == found.prompt
    assert_close(trace.p_clean[0], found.clean, atol=0, rtol=1e-3)
    assert_close(trace.p_restored[..., 0], found.restored, atol=0, rtol=1e-3)
    for result in (trace, found):
        assert CLEAN[1] in repr(result) and CLEAN[1] in result.plot().layout.title.text


def test_a_saved_result_keeps_its_prompts(gpt2, tmp_path):
    for count in (1, 2):
        (found := patched(gpt2, CLEAN[:count], CORRUPT[:count])).save(tmp_path / "found")
        loaded = Patch.load(tmp_path / "found")
        assert loaded.prompt == found.prompt and repr(loaded) == repr(found)
        assert_close(loaded.ids, found.ids)


@pytest.mark.parametrize(
    ("clean", "message"),
    [
        (pd.DataFrame({"text": CLEAN}), "give the column"),
        ([], "no prompt"),
        (["a", None], "a text, a chat or token ids"),
    ],
)
def test_what_is_no_prompt_is_named(gpt2, clean, message):
    with pytest.raises(MechuqError, match=message):
        patched(gpt2, clean, Noise())
