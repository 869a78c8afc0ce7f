import hashlib

import pytest

from mechuq.data import Example, choose_shots, sample_order, seed_for
from mechuq.errors import MechuqError

POOL = [Example(str(n), f"Question {n}?", references=["yes"], group=str(n // 10)) for n in range(200)]


def test_seed_for_is_a_fixed_hash():
    assert seed_for(0, "a") == int(hashlib.sha256(b'[0, "a"]').hexdigest()[:16], 16) >> 1
    assert len({seed_for(0, "ab"), seed_for(0, "a", "b"), seed_for(1, "ab")}) == 3


def test_a_sample_spreads_over_the_file_and_ignores_its_order():
    order = sample_order(POOL, 0)
    assert order == sample_order(POOL[::-1], 0) != sample_order(POOL, 1)
    assert {int(example.id) // 50 for example in order[:20]} == {0, 1, 2, 3}
    assert sample_order(POOL[:100], 0) == [example for example in order if int(example.id) < 100]


def test_shots_come_from_distinct_groups_whatever_the_order():
    shots = choose_shots(POOL, 20, seed=0)
    assert len({shot.group for shot in shots}) == 20
    assert choose_shots(POOL[::-1], 3, seed=0) == shots[:3] != choose_shots(POOL, 3, seed=1)


def test_first_shots_skip_what_has_no_answer():
    pool = [Example("x", "Unknown?"), Example("y", "Unanswerable?", references=["a"], answerable=False), *POOL]
    assert [shot.id for shot in choose_shots(pool, 3, seed=0, first=True)] == ["0", "10", "20"]


@pytest.mark.parametrize(("count", "message"), [(21, "the data has 20"), (-1, "0 or more")])
def test_impossible_shots_are_refused(count, message):
    with pytest.raises(MechuqError, match=message):
        choose_shots(POOL, count, seed=0)
