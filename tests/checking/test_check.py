"""`check` with a detector fitted on a tiny model, its fallbacks, its files and its page."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy.special import logit

import mechuq
from mechuq import MechuqError
from mechuq.checking import checker, trained
from tests.browser import CHROMIUM, needs_browser

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CONTEXT = "The shop sells bread. It opens at nine. <i>Ada</i> runs it."
WRONG = " \nThe shop sells bread. Wizards 57 mix foggy jams. It opens at nine 😀<|end|><b>"


def rows(count):
    for number in range(count):
        said, invented = f"The shop {number} sells bread.", f"Wizards {number + 50} mix foggy jams."
        response = f"{said} {invented}" if number % 2 else f"{said} It opens at nine."
        context = f"{said} It opens at nine."
        yield {"question": "What is it?", "context": context, "response": response, "spans": [invented] * (number % 2)}


@pytest.fixture(scope="module")
def run(model_of, tmp_path_factory):
    methods = ["token_probe", "perplexity", "length"]
    return mechuq.run(model_of("llama"), list(rows(24)), tmp_path_factory.mktemp("spans"), methods, shots=0)


@pytest.fixture(scope="module")
def detector(run, tmp_path_factory):
    mechuq.Detector.fit(run, "token_probe").save(folder := tmp_path_factory.mktemp("detector"))
    return folder


def test_a_run_with_spans_compares_the_methods_that_have_token_values(run):
    table = mechuq.evaluation.spans(run, resamples=20).set_index("method")
    assert table.index.tolist() == ["token_probe", "perplexity"] and table.loc["token_probe", "character_f1"] > 0.8
    assert run.methods["token_probe"].prepared == [2] and run.arrays("token_probe", "features")[0].dtype == np.float16


def test_check_score_and_the_run_agree_on_a_users_detector(model, run, detector):
    row, fitted = list(rows(2))[1], mechuq.Detector.load(detector)
    checked = mechuq.check(row["question"], row["response"], row["context"], model, detector=detector)
    scored = fitted.score(model, row["question"], row["context"], row["response"])
    assert (
        checked.risk
        == pytest.approx(scored.risk, abs=1e-3)
        == pytest.approx(fitted.score_run(run)["risk"][1], abs=1e-3)
    )
    assert [span.text for span in checked.spans] == [span.text for span in scored.spans]
    assert "mix foggy" in checked.spans[0].text and checked.sentence_risk[1] > checked.sentence_risk[0]


def test_offsets_count_the_answer_as_it_was_given(model):
    with pytest.warns(UserWarning, match="needs no training, and is not calibrated"):
        verdict = mechuq.check("What is it?", WRONG, CONTEXT.split(". "), model)
    assert (
        verdict.method == "ungrounded" and verdict.answer == WRONG and verdict.sentences[0] == "The shop sells bread."
    )
    assert all(WRONG[start:end] == text for start, end, _, text in verdict.spans)
    assert [WRONG[start:end] for start, end in verdict.sentence_offsets] == verdict.sentences
    assert [verdict.source[start:end] for start, end, _ in verdict.evidence] == [one.text for one in verdict.evidence]
    assert len(verdict.evidence) == len(verdict.sentences) == len(verdict.sentence_risk)


def test_what_cannot_be_checked_in_the_usual_way_is_said(model, model_of, detector, monkeypatch):
    with pytest.warns(UserWarning, match="no passage or tool result"):
        verdict = mechuq.check("Who?", "Ada.", model=model)
    assert verdict.method == "likelihood" and not verdict.spans and 0 < verdict.risk < 1
    for context, source in (
        ({"text": "A mug", "sold": True}, "text: A mug\nsold: yes"),
        ([SimpleNamespace(page_content="One."), {"text": "Two.", "score": 0.5}], "One.\nTwo."),
        (pd.DataFrame({"price": [5]}), "item 1, price: 5"),
    ):
        assert mechuq.check("", "Yes.", context, model).source == source
    with pytest.raises(MechuqError, match="A context is a text"):
        mechuq.check("Who?", "Ada.", Path("notes.txt"), model)
    with pytest.raises(MechuqError, match="fitted for another model"):
        mechuq.check("Who?", "Ada.", CONTEXT, model_of("gpt2"), detector=detector)
    for answer, message in ((None, "no answer to check"), (" ", "is empty"), ("x" * 3_000_000, "the limit is")):
        with pytest.raises(MechuqError, match=message):
            mechuq.check("Who?", answer, CONTEXT, model)
    monkeypatch.setattr(model, "window", 200)
    with pytest.warns(UserWarning, match="read in parts"):
        mechuq.check("Who?", "Ada.", CONTEXT * 8, model, detector=detector)


@pytest.fixture(scope="module")
def eager(model_of, detector, tmp_path_factory):
    """The detector, with a threshold at which it marks some of `WRONG`, which is unlike its training answers."""
    fitted = mechuq.Detector.load(detector)
    risks = np.sort(mechuq.check("What is it?", WRONG, CONTEXT, model_of("llama"), detector=fitted).token_risk)
    fitted.scorer.probe.threshold_ = logit(risks[-11:-9].mean())
    fitted.save(folder := tmp_path_factory.mktemp("eager"))
    return folder


@pytest.fixture
def log(command, folder_of, eager):
    asked = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "tool_calls": [{"name": "look"}]}]
    chat = [*asked, {"role": "tool", "content": CONTEXT}]
    answers = {"fine": "The shop sells bread. It opens at nine.", "=wrong": WRONG, "empty": "", "long": "word " * 400}
    lines = [
        json.dumps({"id": key, "messages": [*chat, {"role": "assistant", "content": text}]})
        for key, text in answers.items()
    ]
    Path("log.jsonl").write_text("\n".join([*lines, "{broken"]))
    return f"check --data log.jsonl --model {folder_of('llama')} --detector {eager}"


def test_a_row_that_failed_is_tried_again(model, tmp_path, monkeypatch):
    reader, rows = mechuq.Checker(model), [mechuq.Example("a", "Who?", "Ada did.", response="Ada")]
    with monkeypatch.context() as patches:
        patches.setattr(checker, "contrast", None)
        assert reader.check_file(rows, tmp_path / "work")[0]["error"]
    assert reader.check_file(rows, tmp_path / "work")[0]["risk"] is not None


def test_a_log_gives_a_line_for_each_row_and_resumes(command, log, monkeypatch):
    read, contrast = [], checker.contrast

    def stopping(model, source, answers, layers):
        if read == [1]:
            read.append(0)
            raise KeyboardInterrupt
        found = contrast(model, source, answers, layers)
        read.append(len(answers))
        return found

    with monkeypatch.context() as patches:
        patches.setattr(checker, "contrast", stopping)
        patches.setattr(checker, "_CHARACTERS_AT_ONCE", 1)
        assert command(f"{log} --out scores.jsonl")[0] != 0 and not Path("scores.jsonl").exists()
        with Path("scores.jsonl.unfinished").open("a") as work:
            work.write('\n["cut sh')
        status, output = command(f"{log} --out scores.jsonl")
    assert status == 0 and "Checked 2 of 5" in output and read == [1, 0, 1]
    fine, wrong, empty, long, broken = map(json.loads, Path("scores.jsonl").read_text().splitlines())
    assert wrong["id"] == "=wrong" and wrong["risk"] > fine["risk"] and wrong["spans"]
    assert all(WRONG[span["start"] : span["end"]] == span["text"] for span in wrong["spans"])
    assert "empty" in empty["error"] and "no room" in long["error"] and broken["risk"] is None
    assert command(f"{log} --out scores.csv --page none")[0] == 0 and not list(Path().glob("*.unfinished"))
    table = pd.read_csv("scores.csv")
    assert table["id"][1] == "'=wrong" and table["risk"][1] == pytest.approx(wrong["risk"], abs=1e-3)
    assert [span["text"] for span in json.loads(table["spans"][1])] == [span["text"] for span in wrong["spans"]]


def test_no_file_of_the_users_is_replaced_and_an_answer_column_is_checked(command, log):
    Path("mine.html").write_text("mine")
    for flags, message in (
        ("--out log.jsonl", "three different"),
        ("--out quiz.csv", "not written by"),
        ("--out mine.jsonl", "not written by"),
        ("--out scores.txt", "Unknown type of file"),
    ):
        assert message in command(f"{log} {flags}")[0]
    pd.DataFrame([{"question": "What?", "documents": CONTEXT, "Answer": "Bread."}]).to_csv("rag.csv", index=False)
    assert "'documents' as the source.\nChecked 1 of 1" in command(f"{log} --data rag.csv --out rag.jsonl")[1]
    pd.DataFrame([{"article": CONTEXT, "response": "Bread."}]).to_csv("summaries.csv", index=False)
    assert command(f"{log} --data summaries.csv --out summaries.jsonl")[0] == 0
    assert json.loads(Path("summaries.jsonl").read_text())["sentences"][0]["evidence"]["text"] in CONTEXT
    Path("bare.csv").write_text("question\nWho?")
    assert "no responses to check" in command(f"{log} --data bare.csv --out bare.jsonl")[0]


@needs_browser
def test_a_click_on_a_sentence_shows_its_evidence_on_the_page_and_in_a_notebook(command, log, model, eager):
    command(f"{log} --out scores.jsonl")
    wrong = json.loads(Path("scores.jsonl").read_text().splitlines()[1])
    verdict = mechuq.check("What is it?", WRONG, CONTEXT, model, detector=eager)
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        page.on("pageerror", problems.append)
        page.goto(Path("scores.html").resolve().as_uri())
        assert page.locator("article small").all_text_contents()[:3] == ["=wrong", "fine", "empty"]
        for in_notebook in (False, True):
            if in_notebook:
                page.set_content(verdict._repr_html_())
            first = page.locator("article").first
            assert first.locator(".answer").text_content() == WRONG and not first.locator(".sides b, .sides i").count()
            assert "".join(first.locator("mark").all_text_contents()) == "".join(
                span["text"] for span in wrong["spans"]
            )
            for index, sentence in enumerate(wrong["sentences"]):
                first.locator(".sentence").nth(index).click()
                assert first.locator(".source .on").text_content() == sentence["evidence"]["text"]
                assert f"{sentence['risk']:.2f}" in first.locator(".chosen").text_content()
        assert not problems


def test_the_shipped_detector_is_small_and_holds_numbers_alone():
    shipped = trained.Trained.of(None)
    assert sum(path.stat().st_size for path in trained.SHIPPED.iterdir()) < 100_000
    assert shipped.reader["name"] in (trained.SHIPPED / "README.md").read_text() and shipped.scorer.marks_tokens


@pytest.mark.hub
def test_the_shipped_detector_marks_an_invented_claim_and_cites_a_true_one():
    context = "The Harbour Library opened in 1998. It is closed on Mondays. Members can borrow up to eight books."
    supported = "The library is closed on Mondays, and members can borrow up to eight books at a time."
    invented = " It also has a rooftop observatory, where famous astronomers give free lectures every winter."
    right, wrong = (
        mechuq.check("Tell me about the library.", text, context) for text in (supported, supported + invented)
    )
    assert wrong.method == "token_probe" and not wrong.warnings and right.risk < 0.3 < wrong.risk
    assert any("observatory" in span.text for span in wrong.spans) and not right.spans
    assert wrong.evidence[0].text.startswith(("It is closed", "Members can"))
