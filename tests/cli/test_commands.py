import os
import subprocess
import sys

import pandas as pd
import pytest
from submitit.core.utils import DelayedSubmission

import mechuq


@pytest.mark.filterwarnings("ignore:2 of the 14 ids")
def test_from_a_file_to_a_report(command, folder_of, tmp_path):
    start = f"run --model {folder_of('llama')} --columns question=Frage"
    status, output = command(
        f"{start} --data quiz.csv --out run --limit 12 --methods length,loud=dud --set loud.noise=0.3"
    )
    assert status == 0 and "holds 12 examples" in output
    assert mechuq.open_run("run").methods["loud"].settings["noise"] == 0.3
    assert command(f"{start} --data run --out proxy --methods perplexity")[0] == 0

    pd.DataFrame({"id": range(14), "theirs": range(14), "early": [True] * 7 + [False] * 7}).to_csv("more.csv")
    assert command("join run tool --file more.csv --column theirs") == (0, "tool has scores for 12 of 12 examples.\n")
    assert command("label run early --file more.csv")[0] == 0
    status, output = command("report run --out report --label early --formats none")
    assert status == 0 and output.strip() == str(tmp_path / "report" / "index.html")
    assert pd.read_csv("report/metrics.csv").set_index("method").loc["tool", "auroc"] == 1


@pytest.mark.filterwarnings("ignore:.* is not clearly better")
def test_from_a_log_to_the_scores_of_new_questions_in_another_process(command, folder_of, tmp_path):
    chats = [[{"role": "system", "content": "Hi."}, {"role": "user", "content": f"Q{i}?"}] for i in range(30)]
    log = pd.DataFrame({"id": [f"-{i}" for i in range(30)], "messages": chats, "response": ["yes", "no way"] * 15})
    log.to_json("log.jsonl", orient="records", lines=True)
    assert command(f"run --model {folder_of('llama')} --data log.jsonl --out run --methods linear_probe")[0] == 0
    assert "no labelled answer" in command("fit run --method linear_probe --out detector")[0]
    then = command("sample run --count 20 --out mine.csv")[1].splitlines()[-1]
    assert set(pd.read_csv("mine.csv")["context"]) == {"system: Hi."}
    pd.read_csv("mine.csv").eval("correct = response == 'yes'").to_csv("mine.csv", index=False)
    assert "may hold your labels" in command("sample run --out mine.csv")[0]
    assert command(then.removeprefix("mechuq "))[0] == 0
    assert "on 20 answers" in command("fit run --label mine --method linear_probe --out detector")[1]

    assert command("score detector --data run --out scores.csv")[0] == 0
    stored = pd.read_csv("scores.csv")
    assert (stored["risk"] > 0.5).tolist() == [False, True] * 15
    assert "would be replaced" in command("score detector --data run --out mine.csv")[0]

    (tmp_path / "risks.csv").write_text("id,question,answer,risk\n")
    for line in ("--data run --out risks.csv", "--data scores.csv --out scores.csv"):
        assert "would be replaced" in command(f"score detector {line}")[0]

    line = "score detector --data quiz.csv --columns question=Frage --out scores.csv"
    subprocess.run([sys.executable, "-m", "mechuq", *line.split()], check=True)
    expected = mechuq.Detector.load("detector").score(mechuq.load(folder_of("llama")), "Q1?", answer="no way")
    assert pd.read_csv("scores.csv")["risk"][1] == pytest.approx(expected.risk, abs=1e-4)
    assert [path.name for path in tmp_path.glob("scores*")] == ["scores.csv"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --model . --data missing.csv --out run", "neither a file nor"),
        ("run --model . --data quiz.csv --out run", "no question column"),
        ("run --model . --data demo --out run --methods dudd", "Unknown method 'dudd'"),
        ("run --model . --data demo --out run --set noise", "--set takes a name"),
        ("run --model . --data demo --out run", "Cannot load the model"),
        ("run --model . --data demo --out run --shards 2", "Give either --shard"),
        ("run --model . --data demo --out run --slurm", "Cannot load the model"),
        ("run --model . --data demo --out run --thinking", "what ends the reasoning"),
        ("score . --data quiz.csv --out scores.csv", "is not a detector"),
        ("report . --out report", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(command, line, message, tmp_path):
    error, _ = command(line)
    assert error.startswith("Error: ") and message in error and "\n" not in error
    assert [path.name for path in tmp_path.iterdir()] == ["quiz.csv"]


def test_a_run_folder_with_the_name_of_a_dataset(command, folder_of):
    line = f"run --model {folder_of('llama')} --data demo --methods length --max-new-tokens 2"
    assert [command(f"{line} --out demo --limit {limit}")[0] for limit in (1, 2)] == [0, 0]
    with pytest.warns(UserWarning, match="Taking the answers in the run folder"):
        assert "holds 2 examples" in command(f"{line} --out other")[1]


def test_flags_that_are_left_out_take_their_stored_values(command, folder_of):
    line = f"run --model {folder_of('llama')} --data demo --out run --methods length"
    assert command(f"{line} --limit 1 --seed 2 --multiline --max-new-tokens 2 --no-chat --dtype bfloat16")[0] == 0
    assert "holds 2 examples" in command(f"{line} --limit 2 --max-new-tokens 2")[1]
    assert "multiline=True, not False" in command(f"{line} --limit 3 --no-multiline")[0]


@pytest.mark.filterwarnings("ignore:.* is not clearly better")
def test_score_names_an_unfinished_run_and_has_the_option_that_it_advises(command, folder_of):
    line = f"run --model {folder_of('llama')} --columns question=Frage --data quiz.csv --methods length"
    assert command(f"{line} --out run")[0] == command("fit run --method length --out detector")[0] == 0
    assert "7 of 14" in command(f"{line} --out half --shard 1/2")[1]
    assert "7 of 14" in command("score detector --data half --out half.csv")[1]

    pd.DataFrame({"question": ["Who?"], "context": ["word " * 900], "response": ["Ada"]}).to_csv("long.csv")
    refusal = command("score detector --data long.csv --out long-scores.csv")[0]
    assert "max_prompt_tokens" in refusal and "fewer shots" not in refusal
    assert "Scored 1 of 1" in command("score detector --data long.csv --out long-scores.csv --max-prompt-tokens 300")[1]


def test_a_dry_run_prints_its_estimate_and_stores_nothing(command, folder_of, tmp_path):
    line = f"run --model {folder_of('llama')} --columns question=Frage --data quiz.csv --out run --dry-run"
    status, output = command(line)
    assert status == 0 and all(word in output for word in ("14 to do", "Time:", "Memory:", "Disk:"))
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(os.name != "posix", reason="Slurm's commands are stood in for by shell scripts")
def test_slurm_gets_one_array_whose_tasks_fill_the_run(command, folder_of, tmp_path, monkeypatch, capsys):
    line = f"run --model {folder_of('llama')} --columns question=Frage --data quiz.csv --out run --methods length"
    line += " --device cpu --instruction $(attack) --slurm --shards 3 --sbatch partition=a;b --sbatch time=2:00:00"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Slurm's commands are not on this machine" in command(line)[0]
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho Submitted batch job 7\n")
        (tmp_path / name).chmod(0o755)
    assert command(line)[1].startswith("Submitted job 7, in 3 shards.")

    script = (tmp_path / "run-slurm" / "7_submission.sh").read_text()
    assert all(f"#SBATCH --{flag}" in script for flag in ("array=0-2", "requeue", "partition='a;b'", "time=2:00:00"))
    assert "attack" not in script and script.count("--time") == 1
    for task in (tmp_path / "run-slurm").glob("*_submitted.pkl"):
        submission = DelayedSubmission.load(task)
        assert submission._timeout_min == 120
        submission.result()
        assert "on cpu, in float32." in capsys.readouterr().err
    run = mechuq.open_run("run")
    assert len(run) == 14 and run.manifest["settings"]["instruction"] == "$(attack)"


def test_importing_the_package_and_opening_runs_needs_no_torch():
    program = "import sys, mechuq; assert 'pandas' not in sys.modules; mechuq.open_run, mechuq.plots; "
    program += "print({'torch', 'transformers', 'transformer_lens'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


def test_every_public_name_loads():
    assert all(getattr(mechuq, name) for name in mechuq.__all__)
    assert set(mechuq.__all__) == {*mechuq._HOMES, *mechuq._PARTS}


def test_the_demo_replaces_no_page_of_yours(command, tmp_path):
    (tmp_path / "index.html").write_text("Mine")
    assert "would be replaced" in command("demo --out .")[0]
