import pytest

from mechuq import Example
from mechuq.runs.start import plan_run


def on_passages(*sizes):
    return [Example(f"{p}-{i}", f"Q{i}?", f"Passage {p}.", ["A"]) for p, size in enumerate(sizes) for i in range(size)]


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize(
    ("sizes", "left", "shared"), [([2] * 100, 194, 0), ([97, 97, 2, 2, 2], 194, 0), ([50] * 4, 197, 3)]
)
def test_shots_cost_a_small_share_and_keep_their_groups_out_where_they_can(tmp_path, preset, sizes, left, shared):
    plan = plan_run(None, on_passages(*sizes), tmp_path, preset=preset)
    assert len(plan.config.shots) == 3 and len(plan.pool) == left
    assert len({shot.group for shot in plan.config.shots} & {example.group for example in plan.pool}) == shared


def test_a_few_questions_that_are_asked_many_times_get_no_shots(tmp_path):
    plan = plan_run(None, [Example(str(i), f"Q{i % 4}?", None, ["A"]) for i in range(200)], tmp_path)
    assert not plan.config.shots and len(plan.pool) == 200


def test_the_summary_counts_every_row_that_is_left_out(run_in, examples):
    run = run_in(examples=[*examples, Example("none", "Why?", answerable=False)])
    reasons = "3 as shots, 3 for sharing a group with a shot, 1 as unanswerable, 14 by the limit"
    assert len(run) == 4 and f"Of the data's 25 rows, 21 are left out: {reasons}." in run.summary()


def test_a_proxy_keeps_the_examples_that_share_a_group_with_a_shot(run_in):
    run = run_in(examples=on_passages(50, 50, 50, 50), limit=3)
    assert "share a group with a shot, and are too many to leave out" in run.summary()
    assert run_in("proxy", examples=run).table["id"].equals(run.table["id"])


def test_an_older_run_keeps_its_pool(run_in):
    examples = on_passages(50, 50, 50, 50)
    run = run_in(examples=examples, limit=1)
    with run.folder.editing() as manifest:
        del manifest["shots_leave_with"]
    assert len(plan_run(None, examples, run.path, shots=3).pool) == 50
