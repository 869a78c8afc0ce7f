import inspect
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest

import mechuq
from mechuq import MechuqError, study
from mechuq.cli import running
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:5 folds need")
STUDY = """
model = "llama"
methods = ["length", "loud=dud_answer"]
settings.loud.noise = 0.3
limit = 4
max_new_tokens = 2

[runs.own]
data = "demo"
labels = ["exact_match"]

[runs.quiz]
data = "quiz.csv"
columns.question = "Frage"

[runs.proxy]
model = "gpt2"
answers_of = "own"
"""


@pytest.fixture
def write(command, folder_of, tmp_path):
    """Writes a study file, beside two models and the command's quiz.csv."""
    for name in ("llama", "gpt2"):
        shutil.copytree(folder_of(name), tmp_path / name)

    def write(text=STUDY):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        return tmp_path / "mine.toml"

    return write


@pytest.fixture
def loads(monkeypatch):
    names = []

    def load(name, **options):
        names.append(Path(name).name)
        return mechuq.load(name, **options)

    monkeypatch.setattr(study, "load", load)
    return names


def test_a_study_gives_the_runs_that_mechuq_run_does_and_a_report(command, write, loads, model, tmp_path):
    write('names.quiz = "Our quiz"' + STUDY)
    status, output = command("study mine.toml --formats none --figures shared")
    assert status == 0 and output.endswith("index.html\n") and loads == ["llama", "gpt2"]
    own, proxy = mechuq.open_run("runs/mine/own"), mechuq.open_run("runs/mine/proxy")
    options = {"settings": {"loud": {"noise": 0.3}}, "limit": 4, "decoding": mechuq.Decoding(2)}
    alone = mechuq.run(model, "demo", "alone", ["length", "loud=dud_answer"], **options)
    assert own.table.equals(alone.table) and (own.features("loud") == alone.features("loud")).all()
    assert own.stored_labels() == ["exact_match"] and own.label is None
    assert proxy.given_answers and proxy.table["answer"].equals(own.table["answer"])
    assert len(pd.read_csv("runs/mine/report/metrics.csv")) == len(pd.read_csv("shared/tables/metrics.csv")) == 6

    shutil.rmtree("runs/mine/quiz")
    assert command("study mine.toml --only own --figures shared --formats none")[1].endswith("README.md\n")
    assert pd.read_csv("shared/tables/metrics.csv")["run"].tolist() == ["own", "own", "quiz", "quiz", "proxy", "proxy"]
    assert re.search(r"\| Our quiz \|.*\| match \| 4 \|", Path("shared/README.md").read_text(encoding="utf-8"))


def test_a_finished_study_needs_no_model_and_a_larger_one_goes_on(write, loads, tmp_path):
    whole = mechuq.read_study(write())
    assert [len(run) for run in whole.overridden(limit=2).run()] == [2, 2, 2]
    runs = whole.run()
    assert [len(run) for run in runs] == [4, 4, 4] and runs[0].relabel("exact_match").table["correct"].notna().all()
    loads.clear()
    for name in ("llama", "gpt2"):
        shutil.rmtree(tmp_path / name)
    assert [len(run) for run in whole.run()] == [4, 4, 4] and not loads


@pytest.mark.parametrize("change", ['model = "gpt2"', 'model = "llama"\ndtype = "bfloat16"'])
def test_a_finished_run_does_not_pass_for_another_models(write, change):
    mechuq.read_study(write()).run(["own"])
    with pytest.raises(MechuqError, match=r"Run own: .* another model"):
        mechuq.read_study(write(STUDY.replace('model = "llama"', change))).run(["own"])


def test_a_finished_run_does_not_pass_for_retrained_weights(write, tmp_path):
    mechuq.read_study(write()).run(["own"])
    tiny.save(tmp_path / "llama", seed=1)
    with pytest.raises(MechuqError, match="fingerprint differs"):
        mechuq.read_study(write()).run(["own"])


ONE = 'model = "llama"\ndata = "demo"\nmax_new_tokens = 2\n{}\n[runs.own]'
METHODS = 'methods = ["length", "loud=dud_answer"]'


def test_what_is_deleted_from_the_file_is_refused_and_its_results_stay(write, loads):
    lines = {
        "seed = 3": "answers with seed=3, where the study now means 0",
        "shots = 1": "answers with shots=1",
        'instruction = "Be brief."': "answers with instruction='Be brief.'",
        'labels = ["f1"]': "labels by f1",
        "multiline = true": "answers with multiline=True",
        "settings.loud.noise = 0.3": "results of loud with noise=0.3",
        'settings.loud.probe = "linear"': "results of loud with probe='linear'",
    }
    text = ONE.format("\n".join([METHODS, "limit = 3", "settings.length.limit = 2", *lines]))
    [run] = mechuq.read_study(write(text)).run()
    mechuq.add_scores(run, "theirs", run.table.set_index("id")["confidence"])
    mechuq.add_label(run, "exact_match")
    changes = [(line, "", message) for line, message in lines.items()]
    changes += [("limit = 3", "limit = 2", "3 answers, of which 1"), ("limit = 2", "limit = 1", "2 results of length")]
    for old, new, message in changes:
        with pytest.raises(MechuqError, match=f"Run own: .* holds {message}"):
            mechuq.read_study(write(text.replace(old, new))).run()
    with pytest.raises(MechuqError, match="holds results of length, which is not among"):
        mechuq.read_study(write(text.replace('"length", ', "").replace("settings.length.limit = 2", ""))).run()
    [again] = mechuq.read_study(write(text)).overridden(limit=1).run()
    assert again.table.drop(columns="theirs").equals(run.table)


def test_a_deleted_label_rule_or_default_changes_what_it_should(write):
    text = ONE.format('methods = ["length"]\nlimit = 2\n{}')
    assert mechuq.read_study(write(text.format('label = "f1"\nseed = 0'))).run()[0].label == "f1"
    assert mechuq.read_study(write(text.format(""))).run()[0].label is None


@pytest.mark.parametrize(("option", "is_same"), [('dtype = "bfloat16"', False), ('dtype = "float32"', True)])
def test_a_deleted_option_of_loading_is_seen_though_a_finished_run_needs_no_model(
    write, loads, tmp_path, option, is_same
):
    text = ONE.format('methods = ["length"]\nlimit = 2\n{}')
    mechuq.read_study(write(text.format(option))).run()
    without = mechuq.read_study(write(text.format("")))
    (tmp_path / "llama").rename(tmp_path / "hub")  # so that it is no folder, as a hub name is not
    with pytest.raises(MechuqError, match="Cannot load"):
        without.run()
    (tmp_path / "hub").rename(tmp_path / "llama")
    with nullcontext() if is_same else pytest.raises(MechuqError, match="dtype is bfloat16, not float32"):
        without.run()


def test_a_trial_does_not_replace_what_the_whole_study_published(command, write):
    write(ONE.format('methods = ["length"]\nlimit = 4'))
    publishing = "study mine.toml --formats none --figures shared"
    assert command(f"{publishing} --limit 2")[0] == command(publishing)[0] == 0
    assert "own (4 answers), which would be lost" in command(f"{publishing} --limit 2 --out trial")[0]
    assert pd.read_parquet("shared/numbers/runs.parquet")["answers"].tolist() == [4]
    assert command(f"{publishing} --limit 2 --out trial --replace own")[0] == 0
    assert pd.read_parquet("shared/numbers/runs.parquet")["answers"].tolist() == [2]


def test_shards_leave_the_rest_to_a_last_call(command, write):
    write()
    assert [command(f"study mine.toml --shard {index}/2")[0] for index in (1, 2)] == [0, 0]
    assert sorted(path.name for path in Path("runs/mine").iterdir()) == ["own", "quiz"]
    assert len(mechuq.open_run("runs/mine/own")) == 4
    assert command("study mine.toml --formats none")[0] == 0
    assert len(mechuq.open_run("runs/mine/proxy")) == 4


def test_a_dry_run_stores_nothing(command, write):
    write()
    status, output = command("study mine.toml --dry-run")
    assert status == 0 and output.count("4 to do") == 2 and "once the answers" in output and not Path("runs").exists()


def test_lists_of_models_give_a_run_each_with_every_model_in_one_stretch(write):
    text = 'model = ["lab/A-1.5", "lab/B"]\n[runs.x]\ndata = "squad"\n[runs.y]\ndata = "y.csv"\n'
    found = mechuq.read_study(
        write(text + '[runs.p]\nmodel = "lab/A-1.5"\nanswers_of = "x"'), data_folder="data"
    ).entries
    assert [(one.name, one.data or one.answers_of) for one in found] == [
        *[
            ("x-a-1_5", "squad"),
            ("y-a-1_5", str(Path("data/y.csv"))),
            ("x-b", "squad"),
            ("y-b", str(Path("data/y.csv"))),
        ],
        *[("p-a-1_5", "x-a-1_5"), ("p-b", "x-b")],
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("limit = 4", "limit = ", "TOML"),
        ("limit = 4", 'limit = "4"', "limit takes a whole number"),
        ("limit = 4", "limit = true", "limit takes a whole number"),
        ("limit = 4", 'width = "wide"', "A width is a length"),
        ("limit = 4", "names.own = 1", "Display names"),
        ("limit = 4", "limt = 4", "Unknown option 'limt'"),
        ("limit = 4", "trust_remote_code = true", "Unknown option"),
        ("settings.loud.noise", "settings.noise", "settings.noise takes a table"),
        ("[runs.", "[run.", "a table for each run"),
        ("runs.quiz", "runs.OWN", "Two runs are named"),
        ("runs.quiz", "runs.Report", "uses that name"),
        ("runs.quiz", 'runs."../quiz"', "cannot name a run"),
        ('model = "llama"', "", "Run own: It names no model"),
        ('data = "demo"', "", "either data or answers_of"),
        ('"exact_match"', '"exact"', "Run own: Unknown"),
        ('answers_of = "own"', 'answers_of = "mine"', "must name a run"),
        ("quiz.csv", "lost.csv", "Run quiz: .* neither a file"),
        ('model = "gpt2"', 'model = "gpt2"\nmethods = "loud=dudd"', "Run proxy: Unknown method"),
        ('model = "gpt2"', 'model = "./lost"', "Run proxy: Cannot load"),
    ],
)
def test_a_fault_anywhere_is_refused_before_any_model_loads(write, loads, old, new, message):
    with pytest.raises(MechuqError, match=message):
        mechuq.read_study(write(STUDY.replace(old, new))).run()
    assert not loads and not Path("runs").exists()


def test_a_study_takes_every_option_of_the_run_command():
    of_the_process = {"out", "trust_remote_code", "dry_run", "shard", "slurm", "shards", "sbatch"}
    assert {*study.OPTIONS, "model", "data"} == inspect.signature(running.run).parameters.keys() - of_the_process
