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
from mechuq.detector import checking, readers
from mechuq.storing import write_whole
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
    mechuq.Detector.fit(run, "token_probe", compare=False).save(folder := tmp_path_factory.mktemp("detector"))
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


def test_without_a_source_there_is_no_risk_and_no_model_is_loaded(model, monkeypatch):
    rules = {"role": "system", "content": "You are a helpful assistant. Always be brief, and never be rude. " * 5}
    chat = [rules, {"role": "user", "content": "What is the capital of Australia?"}]
    monkeypatch.setattr(checking, "kept_entailer", None)
    for question in (chat, chat[1]["content"]):
        with pytest.warns(UserWarning, match="no passage or tool result"):
            verdict = mechuq.check(question, "Canberra.")
        assert verdict.risk is None and not verdict.spans and verdict.to_dict()["risk"] is None
        assert "no risk" in repr(verdict) and "no passage or tool result" in verdict._repr_html_()
    [record] = mechuq.Checker(model).check_file([{"messages": chat, "response": "Canberra."}])
    assert record["risk"] is None and "no passage or tool result" in record["error"]


@pytest.mark.parametrize("context", ["N/A", "nan", "None", "null", "-", "{}"])
def test_a_mark_for_a_missing_value_is_no_source(context):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is Australia's capital?"}]
    assert mechuq.Checker().check(chat, "Canberra.", context).risk is None


def test_a_row_gets_what_it_gets_alone(model, detector, monkeypatch):
    monkeypatch.setattr(model, "window", 250)
    checker, answers = mechuq.Checker(model, detector), ["It sells jam.", "It opens at nine. " * 7]
    examples = [mechuq.Example(text, "What?", CONTEXT * 3, response=text) for text in answers]
    short, long = checker.check_file(examples)
    [alone] = checker.check_file(examples[:1])
    assert "read in parts" in long["warnings"][0] and not short["warnings"]
    assert short["risk"] == pytest.approx(alone["risk"], rel=1e-3)
    assert short["sentences"][0]["evidence"] == alone["sentences"][0]["evidence"]


def test_a_reader_that_is_edited_between_two_calls_is_refused(folder_of, detector):
    checker = mechuq.Checker(folder_of("llama"), detector)
    assert checker.check("Who?", "Ada.", CONTEXT).method == "token_probe"
    next(weight for weight in checker.model.lens.parameters() if weight.ndim == 1).data.neg_()
    with pytest.raises(MechuqError, match="fitted for another model"):
        checker.check("Who?", "Ada.", CONTEXT)


def test_a_loop_loads_the_reader_once_and_sees_a_detector_that_was_saved_anew(detector, eager, tmp_path, monkeypatch):
    loads, load = [], mechuq.load
    monkeypatch.setattr(readers, "load", lambda *name, **options: loads.append(name) or load(*name, **options))
    readers.kept_reader.cache_clear()
    marked = []
    for folder in (detector, eager):
        (fitted := mechuq.Detector.load(folder)).save(tmp_path)
        marked += [mechuq.check("What is it?", WRONG, CONTEXT, detector=one).spans for one in (fitted, tmp_path)]
    assert len(loads) == 1 and marked[0] == marked[1] != marked[2] == marked[3]


def test_what_cannot_be_checked_in_the_usual_way_is_said(model, model_of, detector, monkeypatch):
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
def log(command, folder_of, model_of, eager, monkeypatch):
    """A log, and the command that checks it. Its reader is loaded once for all the commands."""
    reader = model_of("llama")
    monkeypatch.setattr(readers, "load", lambda *name, **options: reader)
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
        patches.setattr(readers, "contrast", None)
        assert reader.check_file(rows, tmp_path / "work")[0]["error"]
    assert reader.check_file(rows, tmp_path / "work")[0]["risk"] is not None


def test_the_same_command_tries_only_the_failed_row_again(command, log, monkeypatch):
    read, contrast, most = [], readers.contrast, [50]

    def limited(model, source, answers, layers):
        read.extend(map(len, answers))
        if most[0] < max(map(len, answers)) < 200:
            raise MemoryError
        return contrast(model, source, answers, layers)

    monkeypatch.setattr(readers, "contrast", limited)
    assert "Checked 1 of 5" in command(f"{log} --out scores.jsonl")[1]
    fine, most[0] = read[0], 200
    read.clear()
    assert "Checked 2 of 5" in command(f"{log} --out scores.jsonl")[1] and fine not in read
    assert not list(Path().glob("*.unfinished"))


EDITS = [
    ("scores.jsonl", lambda text: text.replace('{"id": "empty",', '{"id": "empty", "reviewer": "ok",')),
    ("scores.jsonl", lambda text: text.replace('"evidence": {', '"evidence": {"reviewer": "ok", ', 1)),
    ("scores.jsonl", lambda text: text + "Looked at by Ada\n"),
    ("scores.csv", lambda text: text.removesuffix("\n") + ",ok\n"),
    ("scores.csv", lambda text: text + "Looked at by Ada\n"),
    ("scores.csv", lambda text: text.replace("token_probe", "looked at", 1)),
    ("scores.jsonl", lambda text: text.replace('"risk": 0', '"risk": 1', 1)),
    ("scores.jsonl", lambda text: text.partition("\n")[2]),
]


@pytest.mark.parametrize("name", ["scores.jsonl", "scores.csv"])
def test_scores_that_were_changed_are_kept(command, log, name):
    assert command(f"{log} --out {name}")[0] == command(f"{log} --out {name}")[0] == 0
    written = Path(name).read_bytes().decode()
    for edited in (edit(written).encode() for kind, edit in EDITS if kind == name):
        Path(name).write_bytes(edited)
        assert "was changed since" in command(f"{log} --out {name}")[0] and Path(name).read_bytes() == edited


@pytest.mark.parametrize(("longest", "message"), [(0, "No answer got a risk"), (50, "has none now")])
def test_a_command_that_fails_leaves_the_earlier_scores_and_page(command, log, monkeypatch, longest, message):
    command(f"{log} --out scores.jsonl")
    before, contrast = {path: path.read_bytes() for path in Path().glob("scores.*")}, readers.contrast
    monkeypatch.setattr(readers, "contrast", lambda *given: max(map(len, given[2])) <= longest and contrast(*given))
    assert message in command(f"{log} --out scores.jsonl")[0]
    assert len(before) == 2 and {path: path.read_bytes() for path in before} == before


def test_a_command_that_is_killed_while_it_writes_can_be_run_again(command, log, monkeypatch):
    def killed(path, content):
        if path.name == "scores.jsonl":
            raise KeyboardInterrupt
        write_whole(path, content)

    command(f"{log} --out scores.jsonl")
    Path("log.jsonl").write_text(Path("log.jsonl").read_text().replace("bread", "jam"))
    with monkeypatch.context() as patches:
        patches.setattr("mechuq.detector.score_files.write_whole", killed)
        assert command(f"{log} --out scores.jsonl")[0] != 0
    assert command(f"{log} --out scores.jsonl")[0] == 0 and "jam." in Path("scores.jsonl").read_text()


def test_a_users_own_unfinished_file_is_kept(command, log):
    (mine := Path("scores.jsonl.unfinished")).write_text("my draft")
    assert "move that file" in command(f"{log} --out scores.jsonl")[0] and mine.read_text() == "my draft"


def test_scores_may_lie_in_the_folder_of_the_logs(command, log):
    Path("logs").mkdir()
    Path("log.jsonl").rename("logs/log.jsonl")
    for name in ("scores.jsonl", "scores.jsonl", "scores.csv", "scores.csv"):
        assert "Checked 2 of 5" in command(f"{log} --data logs --out logs/{name}")[1]


def test_a_log_gives_a_line_for_each_row_and_resumes(command, log, monkeypatch):
    read, contrast = [], readers.contrast

    def stopping(model, source, answers, layers):
        if read == [1]:
            read.append(0)
            raise KeyboardInterrupt
        found = contrast(model, source, answers, layers)
        read.append(len(answers))
        return found

    with monkeypatch.context() as patches:
        patches.setattr(readers, "contrast", stopping)
        patches.setattr(checking, "_CHARACTERS_AT_ONCE", 1)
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
    assert "'Answer' against 'documents'.\nChecked 1 of 1" in command(f"{log} --data rag.csv --out rag.jsonl")[1]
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
                cited = [sentence["evidence"]["text"]] if sentence["evidence"] else []
                assert first.locator(".source .on").all_text_contents() == cited
                assert f"{sentence['risk']:.2f}" in first.locator(".chosen").text_content()
        assert not problems
