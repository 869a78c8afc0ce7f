import pytest

from mechuq import MechuqError
from mechuq.runs.slurm import ShardTask, submit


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
