import pytest

import mechuq
from mechuq import MechuqError
from mechuq.engine.session import Session


@pytest.fixture
def dry_run(model, examples, tmp_path):
    def run(methods, model=model, **options):
        return mechuq.dry_run(model, examples, tmp_path / "run", methods, decoding=mechuq.Decoding(3), **options)

    return run


@pytest.fixture
def charged(monkeypatch):
    """A clock that only the methods `cheap` and `costly` move."""
    now = [0]
    monkeypatch.setattr(Session, "clock", lambda self: now[0])

    def spend(seconds):
        now[0] += seconds
        return 0.0

    mechuq.method("cheap")(lambda case: spend(1))
    mechuq.method("costly")(lambda case: spend(10))


@pytest.mark.usefixtures("charged")
def test_the_time_counts_limits_shards_and_stored_work(dry_run, run_in, tmp_path):
    found = dry_run(["cheap", "costly"], settings={"costly": {"limit": 6}})
    assert (found.examples, found.seconds) == (18, 18 + 60) and found.timed < 18
    assert "about 01:18" in str(found) and not list(tmp_path.iterdir())
    assert dry_run(["cheap"], shard="1/3").seconds == 6

    run = run_in(methods=["costly"], limit=10)
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    assert dry_run(["cheap", "costly"]).seconds == 18 + 80
    assert str(dry_run(["costly"], limit=10)) == "Nothing is left to do."
    assert {path: path.read_bytes() for path in run.path.rglob("*.*")} == before


def test_disk_and_memory_follow_the_work(dry_run, run_in):
    mechuq.method("wide")(lambda case: [0.0] * 50_000)
    found = dry_run(["wide"])
    stored = sum(path.stat().st_size for path in run_in(methods=["wide"], limit=None).path.glob("*/*"))
    assert found.disk == pytest.approx(stored, rel=0.05) and found.memory > 2**26


def test_a_failing_method_is_named(dry_run):
    mechuq.method("broken")(lambda case: 1 / 0)
    assert "broken failed in the trial: ZeroDivisionError" in str(dry_run(["broken"]))


def test_another_model_is_refused(dry_run, run_in, model_of):
    run_in()
    with pytest.raises(MechuqError, match="another model"):
        dry_run(["length"], model=model_of("gpt2"))
