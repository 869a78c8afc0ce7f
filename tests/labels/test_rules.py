import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from mechuq import labels
from mechuq.errors import MechuqError

ENGLISH = st.lists(
    st.sampled_from(["The", "the", "cat", "cats", "U.S.", "it's", "1,000", "a_b", "x-ray", "—", "“hi”", "$5", "\n"]),
    max_size=6,
).map(" ".join)
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(ENGLISH, ENGLISH)
def test_english_rouge_equals_rouge_score(prediction, reference):
    expected = RougeScorer(["rougeL"]).score(reference, prediction)["rougeL"].fmeasure
    assert labels.rouge_l(prediction, reference) == expected


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        *[(text, text, 1) for text in ["北京", "Москва", "กรุงเทพ", "café", "서울", "नई दिल्ली", "القاهرة"]],
        ("МОСКВА", "город Москва", 2 / 3),
        ("北京市", "北京", 0.8),
        ("iPhone手机", "iphone", 0.5),
        ("cafe\u0301", "café", 1),
        ("cafè", "café", 0),
    ],
)
def test_rouge_in_any_script(prediction, reference, expected):
    assert labels.rouge_l(prediction, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "reference", "expected_f1"),
    [
        ("The U.S.", "us", 1),
        ("an  X-ray!", "xray", 1),
        ("14\u00a0May", "14 May", 1),
        ("cat cat dog", "the cat", 0.5),
        ("cat cat dog", "cat cat", 0.8),
        ("theatre", "atre", 0),
    ],
)
def test_squad_normalisation(prediction, reference, expected_f1):
    assert labels.f1(prediction, reference) == pytest.approx(expected_f1)
    assert labels.exact_match(prediction, reference) == (expected_f1 == 1)


@pytest.mark.parametrize("compare", [labels.exact_match, labels.f1])
def test_a_reference_that_normalises_to_nothing_matches_only_itself(compare):
    assert [compare(answer, "A+") for answer in ["a+", "A+.", "", "the", "A-", "."]] == [1, 1, 0, 0, 0, 0]
    assert not compare("", "")


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("76 - 25 = 51.", "51.0", True),
        ("$1,200.50", "1200.5", True),
        ("It is -$3", "-3", True),
        ("10-5", "5", True),
        ("1,2,3", "3", True),
        (".5", "0.5", True),
        ("Yes.", "yes", True),
        ("510", "51.0", False),
        ("-3", "3", False),
        ("51, not 52", "51", False),
        ("many", "0", False),
    ],
)
def test_numeric(prediction, reference, expected):
    assert labels.numeric(prediction, reference) is expected


def test_refusals():
    declined = ["I don’t know.", "Unanswerable", "Not mentioned.", "The passage does not say.", "It can't be answered"]
    answered = ["Paris", "", "No", "The Unknown Soldier", "He was not given a trial"]
    assert [text for text in declined + answered if labels.is_refusal(text)] == declined


def test_judge_takes_the_best_reference():
    answers = ["It is Paris", "It is in Paris", "Rome", " ", "", "*"]
    references = [["Lyon", "Paris"], ["Paris"], [], ["Paris"], [], ["*"]]
    assert labels.judge("rouge_l", answers, references, answers) == [True, False, None, False, None, True]
    assert labels.judge("rouge_l:0.4", answers, references, answers) == [True, True, None, False, None, True]
    assert labels.judge("exact_match", answers, references, answers) == [False, False, None, False, None, True]
    assert labels.judge("numeric", ["7.0", "So 51"], [["51.0"]] * 2, ["", ""]) == [False, True]


@pytest.mark.parametrize("rule", ["rouge", "rouge_l:", "rouge_l:50", "f1:nan", "f1:0", "exact_match:0.5"])
def test_bad_rules_are_refused(rule):
    with pytest.raises(MechuqError):
        labels.check_rule(rule)


@pytest.mark.parametrize(("references", "message"), [([], "must be equal"), (["Paris"], "list of texts")])
def test_misshapen_references_are_refused(references, message):
    with pytest.raises(MechuqError, match=message):
        labels.judge("f1", ["Paris"], references, ["Where?"])


def save_tiny_bert(folder, label_names):
    import torch
    import transformers

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(vocabulary)}, model_max_length=16)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=8, max_position_embeddings=16, initializer_range=1.0, id2label=dict(enumerate(label_names)), **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tokenizer.truncation_side = "left"  # an answer comes after its question, and must not be cut off
    return lambda pair: model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits[0].detach()


PAIRS = [("a b c " * 20, "b"), ("a", "b c"), ("c", "a"), ("a", "b c")]


def test_batched_relations_equal_one_pair_at_a_time(tmp_path):
    names = ["NEUTRAL", "CONTRADICTION", "ENTAILMENT"]
    alone = save_tiny_bert(tmp_path, names)
    encoder = labels.CrossEncoder(str(tmp_path), "cpu")
    np.testing.assert_allclose(encoder.logits(PAIRS), [alone(pair).tolist() for pair in PAIRS], atol=1e-4)
    assert encoder.relations(PAIRS) == [names[alone(pair).argmax()].lower() for pair in PAIRS]
    assert encoder.entailment(PAIRS) == pytest.approx([alone(pair).softmax(0)[2].item() for pair in PAIRS], abs=1e-4)
    assert encoder.relations([]) == []
    with pytest.raises(MechuqError, match="not a similarity model"):
        encoder.similarity(PAIRS)


def test_similarity_is_the_sigmoid_of_one_logit(tmp_path):
    alone = save_tiny_bert(tmp_path, ["LABEL_0"])
    encoder = labels.CrossEncoder(str(tmp_path), "cpu")
    assert encoder.similarity(PAIRS) == pytest.approx([alone(pair).sigmoid().item() for pair in PAIRS], abs=1e-4)
    with pytest.raises(MechuqError, match="not an NLI model"):
        encoder.relations(PAIRS)


def test_bertscore_with_any_encoder(tmp_path):
    save_tiny_bert(tmp_path, ["LABEL_0"])
    assert labels.bertscore([("a b", "a b"), ("", "a")], f"{tmp_path}:1") == pytest.approx([1, 0])
    for model, message in [(f"{tmp_path}:2", "no layer 2"), (str(tmp_path), "no usual layer")]:
        with pytest.raises(MechuqError, match=message):
            labels.bertscore([("a", "b")], model)


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(MechuqError, match="could not be loaded"):
        labels.CrossEncoder(str(tmp_path))


@pytest.mark.hub
def test_bertscore_equals_the_bert_score_package():
    scores = labels.bertscore([("The capital is Paris", "Paris"), ("London", "Paris")])
    assert scores == pytest.approx([0.7674, 0.9959], abs=1e-3)


@pytest.mark.hub
def test_nli_accepts_a_wordy_answer():
    answers = ["The play was written by William Shakespeare.", "Charles Dickens"]
    assert labels.judge("nli", answers, [["Shakespeare"]] * 2, ["Who wrote Hamlet?"] * 2) == [True, False]
