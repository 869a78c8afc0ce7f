import numpy as np
import pytest

import mechuq
from mechuq import Detector, MechuqError
from tests.synthetic import make_run


def parts(run):
    return [part["name"] for part in run.methods["fused"].prepared["parts"]]


def test_it_takes_the_cheapest_of_each_family_that_has_no_limit(tmp_path):
    methods = ["saplma", "linear_probe", "dud", "dud_answer", "dud_gradient", "perplexity", "fused"]
    run = make_run(tmp_path, methods, count=20, limits={"dud_gradient": 10})
    assert parts(run) == ["dud_answer", "linear_probe"]
    _, effects, states = np.split(run.features("fused"), run.methods["fused"].prepared["starts"], axis=1)
    np.testing.assert_array_equal(states, run.features("linear_probe").reshape(20, -1))
    np.testing.assert_array_equal(effects, run.features("dud_answer"))
    assert set(run.results("fused")["seconds"]) == {2 + 4}


def test_it_fails_where_a_part_did(tmp_path):
    run = make_run(tmp_path, ["dud", "flue", "fused"], count=20, limits={"dud": 19})
    run.folder.add_results([{"id": "q19", "method": "dud", "error": "No memory.", "arrays": {}, "final": False}])
    results = mechuq.open_run(tmp_path).results("fused")
    assert results["scored"].tolist() == [True] * 19 + [False] and results["error"][19] == "dud: No memory."


def test_alone_it_brings_its_parts_and_goes_on_with_them(run_in):
    run_in(methods=["loud=dud"], settings={"loud": {"noise": 0.3, "probe": "icr"}}, limit=1)
    run = run_in(methods="fused", limit=2)
    assert parts(run) == ["loud"] and run.results("fused")["scored"].all() and run.methods["loud"].probe == "icr"
    assert parts(run_in("new", methods="fused", limit=1)) == ["flue", "dud_gradient", "linear_probe"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"parts": ["perplexity"]}, r"out of \['dud'\]"), ({"parts": "dud"}, "a list"), ({"limit": 2}, "no limit")],
)
def test_bad_settings_are_refused(run_in, settings, message):
    with pytest.raises(MechuqError, match=message):
        run_in(methods="dud,perplexity,fused", settings={"fused": settings})


def test_a_detector_fuses_runs_that_were_made_without_it(tmp_path):
    run = make_run(tmp_path / "run", ["dud", "linear_probe"])
    Detector.fit(run, "fused").save(tmp_path / "detector")
    detector = Detector.load(tmp_path / "detector")
    other = make_run(tmp_path / "other", ["dud_gradient", "flue", "linear_probe", "dud", "fused"], seed=1)
    assert ((detector.score_run(other)["risk"] < 0.5) == other.table["correct"]).mean() > 0.9
    assert "fused" not in run.methods and parts(other) == ["flue", "dud_gradient", "linear_probe"]
    with pytest.raises(MechuqError, match="has no linear_probe"):
        detector.score_run(make_run(tmp_path / "lacking", ["dud"]))
