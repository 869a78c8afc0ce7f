"""The shipped detector's parts, on a tiny NLI model: its pass, its evidence, its features and its verdicts."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import mechuq
from mechuq import MechuqError
from mechuq.detector import checking, entailment
from mechuq.detector.features import blocks
from mechuq.detector.nli_probe import SHIPPED, NliProbe
from mechuq.detector.premises import as_premise, evidence_for
from mechuq.detector.support import Answer, entailments, reading
from mechuq.methods.source import WORDS, Source
from tests import shipped
from training import folds
from training.sets import changed

SHOP = "Daily, shop 3 sells bread. Bread costs 3."
FILLER = " ".join(f"Gull number {n} flew over the quay at dawn." for n in range(100, 130))


@pytest.fixture
def tiny(tiny_shipped, tmp_path, monkeypatch):
    shipped.stand_in(monkeypatch, tmp_path / "shipped", *tiny_shipped[:2])
    return tiny_shipped


@pytest.mark.parametrize("at_once", [200, 10_000])
def test_pairs_end_to_end_equal_hugging_faces_pass_on_each(tiny, monkeypatch, at_once):
    monkeypatch.setattr(entailment, "_TOKENS_AT_ONCE", at_once)
    detector, entailer, _ = tiny
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(detector.nli_model)
    pairs = [("a b", "c"), (FILLER[:130], "Gulls flew."), ("a b", "c"), ("No.", "A longer claim than its premise")]
    for (premise, claim), found in zip(pairs, entailer.read(pairs), strict=True):
        inputs = entailer.tokenizer(premise, claim, return_tensors="pt")
        with torch.no_grad():
            output = plain(inputs["input_ids"], output_hidden_states=True, output_attentions=True)
        first, second = (np.flatnonzero(np.equal(inputs.sequence_ids(), part)).tolist() for part in (0, 1))
        on_premise = torch.cat(output.attentions, 1)[0][:, [0, *second]][..., first]
        assert found.relations[0] == pytest.approx(output.logits[0].log_softmax(0)[[1, 2, 0]].numpy(), abs=1e-4)
        assert found.states == pytest.approx(output.hidden_states[-1][0, [0, *second]].numpy(), abs=1e-4)
        assert found.lookback == pytest.approx(on_premise.sum(-1).T.numpy(), abs=1e-4)
        assert found.peak == pytest.approx(on_premise.amax(-1).T.numpy(), abs=1e-4)
        assert "".join(claim[start:end] for start, end in found.offsets) == claim.replace(" ", "")


def premise(text, claim):
    return " ".join(as_premise(source := Source(text), evidence_for(source, claim), claim))


@pytest.mark.parametrize(
    ("facts", "claim"),
    [
        (["The ferry carries bicycles.", "Its captain is Ingrid."], "Captain Ingrid's ferry takes bicycles."),
        (["Berths: 25."], "Twenty-five fit."),
        (["Take Out: yes.", "WiFi: no."], "They do takeout and Wi-Fi."),
    ],
)
def test_evidence_is_found_anywhere_in_a_long_source_and_stays_short(facts, claim):
    found = premise(f"{FILLER} {f' {FILLER} '.join(facts)} {FILLER}", claim)
    assert all(fact in found for fact in facts) and len(found) < 450


def test_a_premise_is_all_of_a_short_source_and_has_the_claims_clock():
    assert premise("Opens: 9:30\nCloses: 17:0", "It closes at 5 pm.") == "Opens: 9:30 AM. Closes: 5:00 PM."
    assert premise("At 07:23:00", "At 7 am.") == "At 7:23 AM."
    assert premise(told := "It runs from 3:30 to 5:00 PM, or at 4:15.", "At 3:30 am.") == told
    assert premise(told := "Alba: Pets may stay. Cora is new. Pets may stay. Dune is. Pets may stay.", "Cora.") == told
    assert premise("Opens: 9:30\nScore: 3:1", "They won.") == "Opens: 9:30. Score: 3:1."
    assert 0 < len(premise("x" * 5000, "Nothing in common.")) < 700 > len(premise("and so on " * 900, "So on."))


def test_a_row_comes_with_the_head_of_its_table():
    rows = "".join(f"| item {n} | {n} |\n" for n in range(60))
    found = premise(f"Stock.\n| thing | euros |\n|---|---|\n{rows}| kettle | 75 |", "The kettle is 75.")
    assert found.startswith("| thing | euros |") and found.endswith("| kettle | 75 |")


def claims(text, question="Does it stop at Skye?"):
    return [claim.text for claim in Answer.of(Source(SHOP, question), text).claims]


def test_only_a_fragment_is_read_after_its_question_and_a_long_sentence_in_parts():
    assert claims(" Yes. It does.") == ["Does it stop at Skye? Yes.", "It does."]
    assert claims("Yes, it stops at Skye daily.\n- On Fridays\n|---|\nBread costs 3.") == [
        "Yes, it stops at Skye daily.",
        "On Fridays",
    ]
    for text in ("Great question! Yes.", "Answer: Yes.", "Answer:\nYes."):
        assert claims(text, "I hear it has a pool. Does it stop? Be brief.") == ["Does it stop? Yes."]
    assert claims("The winners are:\n- Bob\n- Ada came third of all") == [
        "The winners are: Bob",
        "Ada came third of all",
    ]
    assert [len(text.split()) for text in claims("and on " * 100)] == [67, 67, 66]


@pytest.mark.parametrize(
    ("source", "text", "new"),
    [
        ("It sailed from Austria with 20 guests.", "It sailed from Australia with twenty guests.", [" Australia"]),
        ("Twenty-five guests sailed from Austria.", "25 Austrian guests sailed from Skye.", [" Skye"]),
    ],
)
def test_a_word_is_new_by_its_value_or_its_whole_name_and_whatever_was_asked(tiny, source, text, new):
    answer = Answer.of(source := Source(source, "Is it from Skye, or Australia?"), text)
    words = blocks(source, answer, reading(answer, *entailments(tiny[1], [answer])))["words"]
    assert np.array(answer.tokens)[words[:, WORDS.index("new_content")] > 0].tolist() == new


def test_check_gives_what_training_measured_alone_and_among_others(tiny):
    detector, _, cases = tiny
    examples = [mechuq.Example(str(n), "", SHOP, response=case.response.text) for n, case in enumerate(cases[12:16])]
    for case, record in zip(cases[12:16], mechuq.Checker().check_file(examples), strict=True):
        verdict, expected = mechuq.check("", case.response.text, SHOP), folds.marks(detector, case)
        assert verdict.method == "token_probe" and not verdict.warnings
        assert verdict.token_risk == pytest.approx(expected.tokens, abs=1e-3)
        assert [verdict.risk, record["risk"]] == pytest.approx([expected.answer] * 2, abs=1e-3)


def test_a_span_has_a_kind_and_only_a_contradicted_one_has_evidence(tiny):
    verdict = mechuq.check("", "Shop 3 sells bread daily. Wizards mix **foggy** jams.\nBread costs 99.", SHOP)
    kinds = {span.text.strip("."): span.kind for span in verdict.spans}
    assert kinds == dict.fromkeys(["Wizards mix", "foggy", "jams"], "not_in_source") | {
        "Bread costs 99": "contradicted"
    }
    assert [bool(one.text) for one in verdict.evidence] == [True, False, True]
    assert [span["kind"] for span in verdict.to_dict()["spans"]] == [*kinds.values()]
    assert verdict._repr_html_().count('title="contradicted"') == 1
    start, end, _, text = last = verdict.spans[-1]
    assert verdict.answer[start:end] == text and "contradicted" in repr(last)
    assert pickle.loads(pickle.dumps(last)).kind == copy.deepcopy(last).kind == "contradicted"
    assert last._replace(risk=0.5).kind == "contradicted" and last._replace(kind=None) == last


@pytest.mark.parametrize(
    "answer", ["A\u200b", "?", "[SEP] <b>", "1.", "- 😀", "a-" * 600, "a1" * 9000, "Yes.\n\n\n| a |\n|---|"]
)
def test_any_answer_gets_a_risk(tiny, answer):
    for source in (SHOP, "1", "..." + "!" * 500):
        assert 0 < mechuq.check("Why?", answer, source).risk < 1


def test_the_command_resumes_without_reading_again(tiny, command, monkeypatch):
    rows = [{"question": "What?", "context": SHOP, "response": text} for text in ("Bread costs 99.", "Wizards mix.")]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first = mechuq.Checker().check_file("log.jsonl", "scores.jsonl.unfinished")
    monkeypatch.setattr(entailment.Entailer, "read", None)
    assert "Checked 2 of 2" in command("check --data log.jsonl --out scores.jsonl")[1]
    assert [*map(json.loads, Path("scores.jsonl").read_text().splitlines())] == first
    assert "trained on 40 English responses" in Path("scores.html").read_text(encoding="utf-8")


def test_a_copy_of_the_model_serves_and_another_is_refused(tiny_shipped, tmp_path, monkeypatch):
    (detector := tiny_shipped[0]).save(tmp_path / "shipped")
    monkeypatch.setattr(checking, "SHIPPED", tmp_path / "shipped")
    same, other = (shipped.save_nli(tmp_path / str(seed), seed) for seed in (0, 1))
    asked = ("", "Bread costs 99.", SHOP)
    assert mechuq.check(*asked, same).risk == mechuq.Checker(detector.nli_model).check(*asked).risk
    assert mechuq.Checker(same, dtype="bfloat16").model.dtype == torch.bfloat16
    with pytest.raises(MechuqError, match="was trained on"):
        mechuq.check(*asked, other)
    with pytest.raises(MechuqError, match="dtype"):
        mechuq.Checker(dtype="half").check(*asked)


def test_an_edit_is_wrong_in_its_new_words_or_else_beside_its_cut():
    for text, right, wrong in [
        ("Sales fell 3.5% in May.", "Sales rose 3.5% in June.", ["fell", "May"]),
        ("It is open late.", "It is not open late.", ["is open"]),
    ]:
        assert [text[start:end] for start, end in changed(text, right)] == wrong


def test_the_shipped_detector_is_small_and_holds_numbers_alone():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 100_000
    assert NliProbe.load(SHIPPED).nli_model in (SHIPPED / "README.md").read_text(encoding="utf-8")
