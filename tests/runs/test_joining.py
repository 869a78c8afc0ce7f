from pathlib import Path

import pandas as pd
import pytest

import mechuq
from mechuq import MechuqError
from tests.synthetic import make_run


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", ["length"], wrong=[False, False, True, True])


def test_a_run_is_relabelled_by_a_rule_without_changing(run):
    assert run.relabel("exact_match").table["correct"].tolist() == [False, True, False, False]
    assert run.table["correct"].tolist() == [True, True, False, False]
    with pytest.raises(MechuqError, match="Unknown label rule"):
        run.relabel("mine")


def test_a_stored_rule_and_a_users_labels_are_there_when_the_run_is_next_opened(run):
    assert mechuq.add_label(run, "rouge_l:0.9").label == "rouge_l_0_9"
    with pytest.warns(UserWarning, match="1 of the 3 ids .* 'elsewhere'"):
        mechuq.add_label(run, "mine", {"q3": "yes", "q0": 0, "elsewhere": 1})
    assert mechuq.open_run(run.path, "rouge_l_0_9").table["correct"].tolist() == [False, True, False, False]
    assert mechuq.open_run(run.path, "mine").table["correct"].dropna().to_dict() == {0: False, 3: True}


def test_scores_join_by_id_from_a_file_as_people_save_it(run, tmp_path):
    (tmp_path / "scores.csv").write_text("My scores\n\nID;Theirs\nq2;0.5\nq0;-1e3\nq1;\n")
    joined = mechuq.add_scores(run, "theirs", tmp_path / "scores.csv")
    assert joined.table["theirs"].dropna().to_dict() == {0: -1000, 2: 0.5}
    with pytest.raises(MechuqError, match="exactly one column named 'other'"):
        mechuq.add_scores(run, "other", tmp_path / "scores.csv")


@pytest.mark.parametrize(
    ("name", "scores", "message"),
    [
        ("length", {"q0": 1}, "already holds"),
        ("theirs", {"x": 1}, "None of the ids"),
        ("theirs", {"q0": "0,5"}, "must be a finite number"),
        ("theirs", {"q0": 1, " q0": 2}, "more than once"),
        ("../up", {"q0": 1}, "cannot name"),
    ],
)
def test_bad_scores_are_refused(run, name, scores, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.add_scores(run, name, scores)
    assert list(mechuq.open_run(run.path).methods) == ["length"]


def test_labels_replace_no_file_but_their_own(run):
    mechuq.add_label(run, "mine", {"q0": 1})
    (run.path / "labels" / "theirs.parquet").write_text("theirs")
    for name, message in {"Mine": "only in case", "theirs": "would be replaced"}.items():
        with pytest.raises(MechuqError, match=message):
            mechuq.add_label(run, name, {"q0": 0})


def test_the_answers_have_the_labels_of_the_table(run):
    for each in (run, run.relabel("exact_match"), mechuq.add_label(run, "mine", {"q2": True})):
        assert each.answers["correct"].equals(each.table["correct"]) and each.answers["given_correct"].isna().all()


def test_grades_become_labels_at_a_threshold(command, run):
    Path("grades.csv").write_text("id,stars\nq0,2.5\nq1,3\nq2,5\nq3,\n")
    assert "For grades, give a threshold" in command("label run stars --file grades.csv")[0]
    assert command("label run stars --file grades.csv --threshold 3")[0] == 0
    answers = mechuq.open_run(run.path, "stars").answers
    assert answers["correct"].tolist() == [False, True, True, pd.NA] and answers["grade"][0] == 2.5
    assert mechuq.add_label(run, "half", {"q0": 0.5}, threshold=0.5).table["correct"][0]
    with pytest.raises(MechuqError, match="A threshold is"):
        mechuq.add_label(run, "f1", threshold=0.5)


@pytest.mark.parametrize("header", ["response", "Model Answer", "answer"])
@pytest.mark.parametrize("verb", ["label", "join"])
def test_a_file_that_was_made_for_other_responses_is_refused(command, run, header, verb):
    table = pd.DataFrame({"id": run.table["id"], header: run.table["answer"].str.replace(" ", "  "), "mine": 1})
    table.replace("right  answer", "Lima").to_csv("theirs.csv", index=False)
    assert "in 1 of 4 rows, as 'Lima' does" in command(f"{verb} run mine --file theirs.csv")[0]
    assert mechuq.open_run(run.path).manifest == run.manifest
    table.to_csv("ours.csv", index=False)
    assert command(f"{verb} run mine --file ours.csv")[0] == 0


def test_a_column_of_references_is_not_taken_for_responses(run):
    table = pd.DataFrame({"answer": "Right answer", "ok": True}, index=run.table["id"])
    assert mechuq.add_label(run, "mine", table, column="ok").table["correct"].all()


def test_own_labels_may_have_the_name_of_a_later_rule(run):
    assert mechuq.add_label(run, "match", {"q3": True}).table["correct"].dropna().to_dict() == {3: True}
    with pytest.raises(MechuqError, match="labels of your own"):
        mechuq.add_label(run, "match")
