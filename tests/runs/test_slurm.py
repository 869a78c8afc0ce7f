import os

import pytest

from mechuq import MechuqError
from mechuq.runs.slurm import ShardTask, minutes_of, submit


def test_a_preempted_task_is_queued_again_for_the_same_shard():
    done = []
    ShardTask(lambda shard: done.append(shard)).checkpoint("1/4").result()
    assert done == ["1/4"]


@pytest.mark.parametrize(
    ("logs", "options"), [("logs", {"comment": "a\nrm x"}), ("logs", {"a b": "1"}), ("a\nrm x", {}), ("%j", {})]
)
def test_text_that_would_leave_its_line_of_the_script_is_refused(tmp_path, logs, options):
    with pytest.raises(MechuqError, match=r"one line|line ends"):
        submit(print, 2, tmp_path / logs, options)


@pytest.mark.skipif(os.name != "posix", reason="Slurm's commands are stood in for by shell scripts")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["cpus-per-task=4", "mem=32768M"]),
        ({"p": "small"}, ["cpus-per-task=2", "mem=6000M"]),
        ({"partition": "unmetered"}, ["cpus-per-task=4"]),
        ({"c": "8", "mem-per-gpu": "9G"}, ["cpus-per-task=8", "mem-per-gpu=9G"]),
        ({"exclusive": "", "mem": "0"}, ["mem=0"]),
    ],
)
def test_a_job_asks_for_cores_and_memory_that_a_node_has(tmp_path, monkeypatch, options, expected):
    nodes = "main* 2 4000\nmain* 64 512000\nsmall 2 8000\nunmetered 16 1"
    for name, output in {"sinfo": nodes, "sbatch": "Submitted batch job 7", "srun": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    submit(print, 2, tmp_path / "logs", options)
    lines = (tmp_path / "logs" / "7_submission.sh").read_text().replace("#SBATCH --", "").splitlines()
    assert [line for line in lines if line.startswith(("cpus", "mem"))] == expected


def test_a_time_limit_is_read_as_sbatch_reads_it():
    limits = {"90": 90, "5:30": 6, "2:00:00": 120, "1-12": 2160, "1-0:30": 1470, "0-1:02:00": 62}
    assert {limit: minutes_of(limit) for limit in limits} == limits and minutes_of("0") == minutes_of("UNLIMITED")
    with pytest.raises(MechuqError, match="as in 90"):
        minutes_of("2h")
