"""However a run is stopped, the same command ends with the result of an undisturbed one."""

import os
import random
import re
import signal
import subprocess
import time

import numpy as np
import pytest

import mechuq
from mechuq.runs import collect

METHODS, EXAMPLES = "dud,flue,ln_entropy", 100


@pytest.fixture(scope="module")
def undisturbed(model, tmp_path_factory):
    out, decoding = tmp_path_factory.mktemp("whole"), mechuq.Decoding(6)
    return mechuq.run(mechuq.load(model), "demo", out, METHODS, limit=EXAMPLES, decoding=decoding, progress=False)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "disk").mkdir()
    return tmp_path / "disk" / "run"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "errors.txt"


@pytest.fixture
def begin(start, model, out, log, undisturbed):
    arguments = ["run", "--model", model, "--data", "demo", "--out", out, "--methods", METHODS, "--limit", EXAMPLES]
    # Small batches, so that a run is stopped between its first and its last.
    return lambda log=log: start([*arguments, "--max-new-tokens", 6, "--batch-size", 3], log)


@pytest.fixture
def finish(begin, out, undisturbed):
    def run_to_the_end_and_compare():
        assert status(begin()) == 0
        found = mechuq.open_run(out)
        assert found.table[["id", "answer"]].equals(undisturbed.table[["id", "answer"]])
        np.testing.assert_allclose(found.table["ln_entropy"], undisturbed.table["ln_entropy"], atol=1e-3)
        np.testing.assert_allclose(found.features("dud"), undisturbed.features("dud"), atol=1e-3)
        np.testing.assert_allclose(*(np.concatenate(run.features("flue")) for run in (found, undisturbed)), atol=1e-3)

    return run_to_the_end_and_compare


def status(process):
    process.join()
    return process.exitcode


def wait_for(text, log, process):
    while not (log.exists() and text in log.read_text()):
        assert process.is_alive(), log.read_text()
        time.sleep(0.01)


def wait_for_an_answer(log, process):
    """Gives the count that the progress bar shows."""
    while not (shown := log.exists() and re.findall(r" ([1-9]\d*)/\d+ \[[^]]*answer", log.read_text())):
        assert process.is_alive(), log.read_text()
        time.sleep(0.01)
    return int(shown[-1])


def test_twenty_kills_at_random_moments(begin, finish, out, log, monkeypatch):
    monkeypatch.setattr(collect, "SAVE_EVERY_SECONDS", 0)  # so that kills land in the middle of saving too
    rng, stored = random.Random(0), [0]
    for kill in range(20):
        log.unlink(missing_ok=True)
        process = begin()
        # The first few die as the folder is made, and the rest among the answers.
        if kill < 4:
            wait_for("Loading weights", log, process)
        else:
            wait_for_an_answer(log, process)
        time.sleep(rng.uniform(0, 0.5 if kill < 4 else 0.1))
        process.kill()
        assert status(process) == -signal.SIGKILL
        stored.append(len(mechuq.open_run(out)) if (out / "manifest.json").exists() else 0)
    assert stored == sorted(stored) and 0 < stored[-1] < EXAMPLES
    finish()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_all_that_is_done(begin, finish, out, log, number):
    process = begin()
    shown = wait_for_an_answer(log, process)
    os.kill(process.pid, number)
    assert status(process) == 130 and "same command" in log.read_text() and "Traceback" not in log.read_text()
    assert shown <= mechuq.open_run(out).results("dud")["scored"].sum() < EXAMPLES
    finish()


def test_a_full_disk(begin, finish, out, log, monkeypatch):
    monkeypatch.setattr(collect, "SAVE_EVERY_SECONDS", 0.3)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160k", "tmpfs", out.parent], check=False).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        assert status(begin()) == 1 and "No space left" in log.read_text() and "Traceback" not in log.read_text()
        assert 0 < len(mechuq.open_run(out)) < EXAMPLES
        subprocess.run(["mount", "-o", "remount,size=64m", out.parent], check=True)
        finish()
    finally:
        subprocess.run(["umount", out.parent], check=True)


def test_two_starts_at_once(begin, finish, tmp_path):
    logs = [tmp_path / "first.txt", tmp_path / "second.txt"]
    statuses = list(map(status, [begin(log) for log in logs]))
    assert sorted(statuses) == [0, 1] and "already filling" in logs[statuses.index(1)].read_text()
    finish()
