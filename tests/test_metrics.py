"""The tokens that a metric's texts stand for, under a tokenizer of SentencePiece's kind."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mechuq
from mechuq import MechuqError, Noise
from mechuq.metrics import log_probability, logit_difference, probability
from tests import tiny

WORDS = ["▁It", "▁is", "▁island", "▁isn", "▁We", "▁saw", "▁Fin", "▁Finland", "▁land", "land", "▁n"]
PIECES = ["<s>", "</s>", "<unk>", "▁", "\n", *"0?abn", *WORDS]


@pytest.fixture(scope="module")
def model():
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=2))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return mechuq.Model(tiny.hf_model(), transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special))


@pytest.mark.parametrize("text", ["land", " land", "n", "\n", "0", "</s>"])
@torch.no_grad()
def test_a_text_is_the_token_that_spells_it_after_the_prompt(model, text):
    found = mechuq.patch(model, "We saw Fin", Noise(), log_probability(text), layers=0)
    logits, token = tiny.hf_model()(found.ids[None]).logits[0, -1], PIECES.index(text.replace(" ", "▁"))
    assert found.clean.item() == pytest.approx(logits.log_softmax(-1)[token].item(), abs=1e-4)
    assert probability(text).ids(model, 0, 1) == [token]
    assert logit_difference([" Fin", text], torch.tensor([[3], [4]])).ids(model, 1, 2) == [token, 4]


@pytest.mark.parametrize(
    ("token", "message"), [("ab", "is 2 tokens"), ("", "is 0 tokens"), ("é", "not in the model's")]
)
def test_a_text_that_is_not_one_token_is_refused(model, token, message):
    with pytest.raises(MechuqError, match=message):
        probability(token).ids(model, 0, 1)
