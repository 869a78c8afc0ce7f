import errno
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mechuq
from mechuq import MechuqError
from mechuq.runs import shards
from mechuq.runs.shards import Shard


@pytest.mark.parametrize("first", [0, 1])
def test_shards_at_work_together_give_the_result_of_one_process(run_in, folder_of, first):
    together, waiting = threading.Barrier(3, timeout=60), threading.local()

    @mechuq.method
    def meeting(case):
        if threading.current_thread() is not threading.main_thread() and not vars(waiting):
            waiting.done = together.wait()
        return 0.0

    methods = ["meeting", "dud", "flue_mean", "ln_entropy"]
    settings = {"flue_mean": {"epsilon": 1.0, "calibration_examples": 3}, "dud": {"limit": 5}}
    options = {"methods": methods, "limit": 8, "settings": settings}
    whole, models = run_in("whole", **options), [mechuq.load(folder_of("llama"), "cpu") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda i: run_in("parts", model=models[i], shard=f"{first + i}/3", **options), range(3)))
    parts = mechuq.open_run(whole.path.with_name("parts"))
    assert parts.table[["id", "answer", "meeting"]].equals(whole.table[["id", "answer", "meeting"]])
    assert sum(len(table) for _, table in parts.folder.tables("answers")) == 8
    np.testing.assert_allclose(parts.features("dud"), whole.features("dud"), atol=1e-4)
    np.testing.assert_allclose(parts.table[methods[2:]], whole.table[methods[2:]], atol=1e-4)


@pytest.mark.parametrize(
    ("held", "wanted"), [("1/2", "1/2"), ("0/2", "2/2"), ("1/2", "1/3"), ("1/2", None), (None, "1/2")]
)
def test_shards_that_overlap_take_turns(run_in, tmp_path, held, wanted):
    with Shard.parse(held).claim(tmp_path / "run"), pytest.raises(MechuqError, match="already filling"):
        run_in(shard=wanted)
    assert len(run_in(shard=wanted))


def test_a_shard_with_no_examples_leaves_a_run_that_opens(run_in):
    assert "holds 0 examples" in run_in(shard="6/8").summary()


def test_a_shard_stops_after_ten_failures_in_a_row(run_in, examples):
    mechuq.method("broken")(lambda case: 1 / 0)
    with pytest.raises(MechuqError, match="10 failures in a row"):
        run_in(methods=["broken"], shard="1/2", shots=0, limit=None)


@pytest.mark.parametrize("text", ["3/2", "0/0", "-1/2", "2", "a/b", ""])
def test_a_malformed_shard_is_refused(run_in, text):
    with pytest.raises(MechuqError, match="written I/N"):
        run_in(shard=text, model=lambda: pytest.fail("loaded"))


@pytest.fixture
def without_flock(monkeypatch):
    def missing(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", missing)
    monkeypatch.setattr(shards, "LEASE_SECONDS", 2.0)


def test_without_flock_a_killed_shards_lock_is_taken_over(tmp_path, without_flock):
    shard, lease = Shard.parse("1/2"), tmp_path / ".collect-1-of-2.lease"
    with shard.claim(tmp_path):
        owner = lease.read_text()
    lease.write_text(owner.replace(socket.gethostname(), "another-node"))
    assert "another-node" in lease.read_text()
    with shard.claim(tmp_path):
        assert "another-node" not in lease.read_text()


@pytest.mark.parametrize("other", ["1/2", "1/3"])
def test_without_flock_a_living_shard_keeps_its_lock(tmp_path, without_flock, other):
    def claim():
        with Shard.parse(other).claim(tmp_path):
            pass

    with Shard.parse("1/2").claim(tmp_path), pytest.raises(MechuqError, match="already filling"):
        ThreadPoolExecutor().submit(claim).result()
