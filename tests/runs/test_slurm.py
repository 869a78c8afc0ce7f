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


def test_a_time_limit_is_read_as_sbatch_reads_it():
    limits = {"90": 90, "5:30": 6, "2:00:00": 120, "1-12": 2160, "1-0:30": 1470, "0-1:02:00": 62}
    assert {limit: minutes_of(limit) for limit in limits} == limits and minutes_of("0") == minutes_of("UNLIMITED")
    with pytest.raises(MechuqError, match="as in 90"):
        minutes_of("2h")
