"""The tokens that a metric's texts stand for, under a tokenizer of SentencePiece's kind."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mechuq
from mechuq import MechuqError, Noise
from mechuq.metrics import log_probability, logit_difference, probability, probability_difference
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
    assert probability(text).target(model, 0, 1).ids == [token]
    assert logit_difference([" Fin", text], torch.tensor([[3], [4]])).target(model, 1, 2).ids == [token, 4]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (probability(""), "not in the model's"),
        (probability("aé"), "not in the model's"),
        (probability({"a", "ab"}), "single tokens, unlike 'ab'"),
        (probability(set()), "not none"),
        (probability([[3, 4]]), "or a set of tokens"),
        (probability(["a", "b"]), "are a set"),
        (logit_difference("a", "ab"), "the start of another"),
    ],
)
def test_an_answer_that_cannot_be_measured_is_refused(model, metric, message):
    with pytest.raises(MechuqError, match=message):
        metric.target(model, 0, 1)


@torch.no_grad()
def test_longer_answers_and_sets_equal_hugging_face(model):
    prompt, (a, b, n) = torch.tensor([0, 14, 15, 16]), map(PIECES.index, "abn")
    log_probs = tiny.hf_model()(torch.cat([prompt, torch.tensor([a, b])])[None]).logits[0, -3:].log_softmax(-1)
    whole, (first, second, _) = log_probs[range(3), [a, b, n]].sum(), log_probs.exp()
    expected = [
        (log_probability("abn"), whole),
        (probability("abn"), whole.exp()),
        (logit_difference("abn", "anb"), log_probs[1, b] - log_probs[1, n]),
        (logit_difference("ab", "n"), log_probs[0, a] - log_probs[0, n]),
        (probability_difference("ab", "an"), first[a] * (second[b] - second[n])),
        (probability({"a", b}), first[a] + first[b]),
        (logit_difference({"a", "b"}, "n"), ((first[a] + first[b]) / first[n]).log()),
        (probability_difference([{a, b}], [{n}]), first[a] + first[b] - first[n]),
    ]
    for metric, value in expected:
        assert mechuq.measure(model, prompt, metric).item() == pytest.approx(value.item(), rel=1e-3), metric
