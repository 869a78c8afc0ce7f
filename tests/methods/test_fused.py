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
    surprisal, _, effects, states = np.split(run.features("fused"), run.methods["fused"].prepared["starts"], axis=1)
    np.testing.assert_allclose(np.expm1(surprisal[:, 0]), [-sum(row) for row in run.answers["log_probs"]], rtol=1e-5)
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
    [
        ({"parts": ["perplexity"]}, r"out of \['dud'\]"),
        ({"parts": "dud"}, "a list"),
        ({"limit": 2}, "no limit"),
        ({"probe": "mlp"}, "no other probe"),
    ],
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


def test_it_names_its_parts_and_takes_limited_ones_only_if_there_are_no_others(tmp_path):
    run = make_run(tmp_path, ["dud", "perplexity"], count=120, limits={"dud": 80}).with_fused()
    assert run.results("fused")["scored"].sum() == 80
    for summary in (run.summary(), Detector.fit(run, "fused").summary()):
        assert "fused learns from token likelihoods, dud." in summary


def test_alone_it_does_not_extend_a_method_that_was_given_a_limit(run_in):
    run_in(methods="dud,perplexity", settings={"dud": {"limit": 1}}, limit=3)
    run = run_in(methods="fused", limit=3)
    assert run.results("dud")["tried"].sum() == 1 and parts(run) == ["flue", "dud_gradient", "linear_probe"]


def test_it_outlasts_new_labels_and_scores(tmp_path):
    run = make_run(tmp_path, ["dud", "flue"], count=20).with_fused(["flue"])
    run = mechuq.add_scores(mechuq.add_label(run, "mine", {"q1": True}), "theirs", {"q1": 1.0})
    assert parts(run) == ["flue"] and run.label == "mine"


@pytest.mark.parametrize("name", ["fused", "combined"])
def test_an_older_run_in_which_a_users_method_has_a_built_in_name_opens_and_evaluates(tmp_path, name):
    run = make_run(tmp_path, ["perplexity"], count=20)
    scores = zip(run.table["id"], 7.0 * ~run.table["correct"], strict=True)
    row = {"method": name, "seconds": 1.0, "arrays": {}, "final": True}
    run.folder.add_results([row | {"id": key, "score": score} for key, score in scores])
    with run.folder.editing() as manifest:
        manifest["methods"][name] = manifest["methods"]["perplexity"] | {"kind": name, "prepared": None}
    run = mechuq.open_run(tmp_path)
    assert set(run.table[name]) == {0, 7} and mechuq.evaluate(run, [name], resamples=2)["auroc"].item() == 1
