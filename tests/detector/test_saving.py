"""A kill leaves the folder as it is between two lines of the saving code, so every such state is tried."""

import sys

import pytest

from mechuq import Detector, MechuqError, storing
from mechuq.detector import storage
from tests.synthetic import make_run


@pytest.fixture(scope="module")
def detectors(tmp_path_factory):
    runs = [make_run(tmp_path_factory.mktemp("run"), ["perplexity"], count=40, seed=seed) for seed in range(3)]
    return [Detector.fit(run, "perplexity") for run in runs]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*")}


def folders_after_a_kill(detector, folder):
    states = []

    def look(frame, event, argument):
        if frame.f_globals["__name__"] not in (storage.__name__, storing.__name__):
            return None
        if (state := files_in(folder)) not in states:
            states.append(state)
        return look

    before = sys.gettrace()
    sys.settrace(look)
    try:
        detector.save(folder)
    finally:
        sys.settrace(before)
    for number, state in enumerate(states):
        (copy := folder.with_name(f"{folder.name}-{number}")).mkdir()
        for name, content in state.items():
            (copy / name).write_bytes(content)
        yield copy


def known_by(detector):
    """Something from each of its two files."""
    return detector.metrics["auroc"], detector.scorer.calibration.knots.sum()


def test_after_any_kill_or_two_the_folder_is_the_old_detector_or_the_new(detectors, tmp_path):
    first, second, third = detectors
    first.save(tmp_path / "saved")
    outcomes = set()
    for killed in folders_after_a_kill(second, tmp_path / "saved"):
        outcomes.add(found := known_by(Detector.load(killed)))
        again = {known_by(Detector.load(folder)) for folder in folders_after_a_kill(third, killed)}
        assert again == {found, known_by(third)}
        assert set(files_in(killed)) == {"detector.json", "weights.safetensors"}
    assert outcomes == {known_by(first), known_by(second)}


def test_a_first_save_that_was_killed_can_be_repeated(detectors, tmp_path):
    for killed in folders_after_a_kill(detectors[0], tmp_path / "saved"):
        if not (killed / "detector.json").exists():
            with pytest.raises(MechuqError, match="is not a detector"):
                Detector.load(killed)
        detectors[1].save(killed)
        assert known_by(Detector.load(killed)) == known_by(detectors[1])
