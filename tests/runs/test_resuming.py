"""What a folder remembers: its options, its label rule, its model, and what it still lacks."""

import errno
import inspect
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

import mechuq
from mechuq import Decoding, Example, MechuqError, PromptStyle
from mechuq.detector.recipe import Recipe
from mechuq.options import DECODING, LOADING, READING, RUN_OPTIONS, STYLE
from mechuq.runs.start import plan_run

VERSION_1 = Path(__file__).parents[1] / "stored" / "version-1"


def test_what_is_left_out_takes_its_stored_value(run_in, model, examples):
    given = {"seed": 3, "shots": 1, "preset": "paper", "style": PromptStyle("Guess."), "unanswerable": True}
    first = run_in(methods="dud", settings={"dud": {"noise": 0.4, "probe": "linear"}}, limit=1, **given)
    run = mechuq.run(model, examples, first.path, "dud,dud_answer", limit=2, progress=False)
    assert len(run) == 2 and run.manifest["settings"] == first.manifest["settings"]
    assert run.methods["dud"] == first.methods["dud"] and run.methods["dud_answer"].settings["span"] == "prompt"
    for change in ({"preset": "default"}, {"seed": 0}, {"style": {"instruction": "Say."}}, {"unanswerable": False}):
        with pytest.raises(MechuqError, match="was made with"):
            plan_run(model, examples, first.path, "dud", **change)


@pytest.mark.parametrize(("preset", "rule"), [(None, "match"), ("paper", "rouge_l")])
def test_a_run_keeps_its_rule_for_the_rows_added_to_it(run_in, examples, preset, rule):
    run_in(examples=examples[:12], preset=preset, limit=1)
    assert set(run_in(limit=3).answers["label_rule"]) == {rule}


def test_an_older_run_keeps_rouge_l_and_goes_on_without_later_fields(tmp_path):
    stored = shutil.copytree(VERSION_1, tmp_path / "stored")
    examples = [*mechuq.read_examples(stored / "questions.csv"), Example("new", "Who?", None, ["Ada"], response="Ada")]
    examples[0] = replace(examples[0], samples=["one", "two"])
    with pytest.warns(UserWarning, match="goes on without them"):
        run = mechuq.run(mechuq.load(stored / "model"), examples, stored / "run", "perplexity", progress=False)
    assert len(run) == 36 and set(run.answers["label_rule"]) == {"rouge_l"} and run.answers["samples"].isna().all()


def test_the_task_gives_the_default_of_each_field_that_is_left_out(tmp_path):
    sums = [Example(f"s{i}", f"{i} + 1?", None, [str(i + 1)], task="reasoning", solution="Add.") for i in range(9)]
    usual = plan_run(None, sums, tmp_path).config.decoding
    assert usual.multiline and usual.max_new_tokens > 100
    assert plan_run(None, sums, tmp_path, decoding={"max_new_tokens": 5}).config.decoding == replace(
        usual, max_new_tokens=5
    )
    assert plan_run(None, sums, tmp_path, decoding=Decoding(5)).config.decoding == Decoding(5)
    with pytest.raises(MechuqError, match="Unknown field of Decoding 'max_tokens'"):
        plan_run(None, sums, tmp_path, decoding={"max_tokens": 5})


def test_options_are_stored_and_judged_with_their_probabilities(run_in):
    rows = [{"question": f"Q{i}?", "choices": ["up", "down"], "answer": "B", "response": "AB"[i % 2]} for i in range(4)]
    run = run_in(examples=[row | {"colour": "red"} for row in rows])
    assert run.answers["correct"].tolist() == run.table["correct"].tolist() == [False, True] * 2
    assert run.answers["choice_probs"].map(len).tolist() == [2] * 4 and run.examples()[0].choices == ["up", "down"]
    assert "Columns used: question" in run.summary() and "Columns ignored: colour." in run.summary()


def test_a_row_that_could_not_be_read_is_stored_once_with_its_error(run_in, examples):
    data = [*examples[:3], Example("bad", "", error="Record 4 has no question.")]
    for _ in range(2):
        run = run_in(examples=data, methods="flue_mean")
    assert run.table["error"].dropna().to_dict() == {3: "Record 4 has no question."} and not run.unfinished()
    assert run.table["flue_mean"].count() == 3 and sum(len(table) for _, table in run.folder.tables("answers")) == 4


def test_one_oversized_example_gets_its_error_and_most_are_refused(run_in, examples):
    huge = Example("huge", "Who?", None, ["word " * 5000])
    with pytest.warns(UserWarning, match="1 of the 3 rows"):
        assert run_in(examples=[*examples[:2], huge]).table["error"].notna().tolist() == [False, False, True]
    with pytest.raises(MechuqError, match="'huge' has a reference answer of 25,000"):
        run_in("other", examples=[huge])


def test_a_detector_from_before_a_setting_refuses_a_run_with_another_value(run_in):
    recipe = Recipe.of(run := run_in(methods="ln_entropy", limit=1), "ln_entropy")
    older = replace(recipe, method=recipe.method | {"settings": {}})
    assert older.find_in(run)[1] == "ln_entropy"
    with pytest.raises(MechuqError, match="samples=2, not 10"):
        older.find_in(run_in("few", methods="ln_entropy", limit=1, settings={"ln_entropy": {"samples": 2}}))


def test_an_unfinished_run_says_how_much_it_holds(run_in):
    assert "holds 4 of 8 examples" in run_in(limit=8, shard="1/2").summary()
    assert run_in(limit=8, shard="2/2").unfinished() is None
    assert "length has done 4 of 8 examples" in run_in(methods="length", limit=8, shard="1/2").summary()
    assert run_in(methods="length", limit=8, settings={"length": {"limit": 2}}).unfinished() is None


def test_an_older_run_is_taken_to_have_had_no_hooks(run_in, model):
    with run_in(limit=1).folder.editing() as manifest:
        del manifest["model"]["interventions"], manifest["model"]["hooks"]
    assert len(run_in(limit=2)) == 2
    with pytest.raises(MechuqError, match="with nothing acting on it, not an edit"):
        run_in(edits=[mechuq.Edit.ablate("z", 0)])


def test_a_finished_run_in_a_read_only_folder_opens_and_more_is_refused_plainly(run_in, model_of, monkeypatch):
    def refuse(lock, *arguments, **options):  # permissions do not stop root
        raise PermissionError(errno.EACCES, "Permission denied", lock.lock_file)

    first = run_in()
    monkeypatch.setattr(FileLock, "acquire", refuse)
    assert run_in().table.equals(first.table)
    with pytest.raises(MechuqError, match="another model"):
        run_in(model=model_of("gpt2"))
    for change in (lambda: run_in(limit=5), lambda: mechuq.add_label(first, "f1")):
        with pytest.raises(MechuqError, match="is read-only"):
            change()


def test_the_declared_options_are_those_of_the_functions_that_take_them():
    def arguments(function):
        return set(inspect.signature(function).parameters)

    assert arguments(mechuq.run) == {"model", "examples", "out", "methods", *RUN_OPTIONS}
    assert all(f"\n    {name}: " in mechuq.run.__doc__ for name in arguments(mechuq.run))
    assert arguments(mechuq.read_examples) == {"source", "to_check", *READING}
    assert arguments(mechuq.load) == {"name", "trust_remote_code", *LOADING}
    assert (arguments(PromptStyle), arguments(Decoding)) == ({*STYLE}, {*DECODING})
    with pytest.raises(TypeError, match="'limt'"):
        mechuq.run(None, "demo", "run", limt=1)
