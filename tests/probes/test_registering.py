"""Users' own probes, in runs, evaluation, reports and detectors."""

import json
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mechuq
from mechuq import Detector, Example, MechuqError, evaluation
from mechuq.drawing.look import DISPLAY_NAMES
from mechuq.evaluation.heldout import Task
from mechuq.evaluation.metrics import auroc
from mechuq.probes import PROBES, make_probe, probe_kind, register_probe
from mechuq.probes.registry import KINDS
from tests.synthetic import make_run


class MassMean(BaseEstimator):
    direction_ = np.ones(1)  # so that a state without it gives wrong scores, and no error

    def fit(self, X, y):
        X = self.vectors(X)
        self.direction_, self.count_ = X[y].mean(0) - X[~y].mean(0), len(X)
        return self

    def decision_function(self, X):
        return (self.vectors(X) * self.direction_).sum(1)

    def vectors(self, X):
        return X


class LastToken(MassMean):
    def vectors(self, X):
        return np.array([answer[-1] for answer in X])


def run_with(folder, method, probe, **options):
    run = make_run(folder, [method, "perplexity"], signal=3, **options)
    with run.folder.editing() as manifest:
        manifest["methods"][method]["probe"] = probe
    return mechuq.open_run(folder)


@pytest.mark.parametrize(
    ("method", "build", "reads"), [("linear_probe", MassMean, "vector"), ("flue", LastToken, "sequence")]
)
def test_it_is_evaluated_reported_saved_and_loaded(tmp_path, method, build, reads):
    register_probe("mine", build, reads=reads, state=["direction_"])
    run, unseen = (run_with(tmp_path / str(seed), method, "mine", seed=seed) for seed in (0, 1))
    assert mechuq.evaluate(run, [method], resamples=10)["auroc"].item() > 0.95
    assert evaluation.held_out(run, method).risk.max() < 0.999, "its large scores are not log-odds"
    page = mechuq.write_report(run, tmp_path / "report", []).read_text(encoding="utf-8")
    assert f"{DISPLAY_NAMES[method]} leads" in page

    (detector := Detector.fit(run, method)).save(tmp_path / "detector")
    table = Detector.load(tmp_path / "detector").score_run(unseen)
    assert table.equals(detector.score_run(unseen)) and auroc(~unseen.table["correct"], table["risk"]) > 0.95
    assert list(json.loads((tmp_path / "detector/detector.json").read_bytes())["scorer"]["probe"]) == ["direction_"]


def test_it_is_named_in_a_run_and_scores_a_new_answer(tmp_path, model_of):
    register_probe("mine", state="direction_")(MassMean)
    examples = [
        Example(str(n), f"Who is {n}?", response="Ada" if n % 2 else "Bob", correct=n % 2 == 1) for n in range(20)
    ]
    settings = {"linear_probe": {"probe": "mine"}}
    run = mechuq.run(model_of("llama"), examples, tmp_path / "run", ["linear_probe"], settings=settings, shots=0)
    Detector.fit(run, "linear_probe").save(tmp_path / "detector")
    detector = Detector.load(tmp_path / "detector")
    assert isinstance(detector.scorer.probe, MassMean)
    risks = [detector.score(model_of("llama"), "Who is 3?", answer=answer).risk for answer in ("Ada", "Bob")]
    assert risks[0] < 0.5 < risks[1]


def test_a_probe_of_sequences_scores_each_token_by_the_answer_so_far():
    register_probe("mine", LastToken, reads="sequence")
    scores = probe_kind("mine").token_scores(LastToken(), [np.array([[1.0], [2.0]]), np.zeros((0, 1)), np.ones((1, 1))])
    assert [found.tolist() for found in scores] == [[1, 2], [], [1]]


def test_a_pipeline_is_seeded_and_trains_in_a_worker_that_never_registered_it(tmp_path):
    register_probe("mine", lambda: make_pipeline(StandardScaler(), LogisticRegression()), log_odds=True)
    assert make_probe("mine", 7)[-1].random_state == 7
    task = Task.of(run_with(tmp_path, "saplma", "mine"), "saplma")
    del KINDS["mine"]
    assert task.fit(np.arange(40)).score(task.features[40:], task.wrong[40:]) > 0.9


def test_registering_it_anew_forgets_its_results(tmp_path):
    run, found = run_with(tmp_path, "saplma", "mine"), []
    for build in (MassMean, type("Reversed", (MassMean,), {"decision_function": lambda self, X: -X[:, -1]})):
        register_probe("mine", build)
        found.append(mechuq.evaluate(run, ["saplma"], resamples=2)["auroc"].item())
    assert found[0] > 0.9 > 0.1 > found[1]


@pytest.mark.parametrize(
    ("build", "state", "message"),
    [
        (MassMean, [], "register it with state="),
        (MassMean, ["direction"], "no such attribute"),
        (MassMean, ["count_"], "gives other scores"),
        (LogisticRegression, ["coef_"], "does not restore it.*intercept_"),
        (lambda: GradientBoostingClassifier(n_estimators=3), ["estimators_"], "Only numbers, texts and arrays"),
    ],
)
def test_a_state_that_would_not_restore_it_is_refused_before_anything_is_written(tmp_path, build, state, message):
    register_probe("mine", build, state=state)
    detector = Detector.fit(run_with(tmp_path / "run", "saplma", "mine", count=30), "saplma")
    with pytest.raises(MechuqError, match=message):
        detector.save(tmp_path / "detector")
    assert not (tmp_path / "detector").exists()


def test_without_it_a_run_still_opens_and_the_rest_is_reported(tmp_path):
    register_probe("mine", MassMean, state=["direction_"])
    Detector.fit(run_with(tmp_path / "run", "saplma", "mine"), "saplma").save(tmp_path / "detector")
    del KINDS["mine"]
    run = mechuq.open_run(tmp_path / "run")
    assert run.features("saplma").shape == (80, 8)
    with pytest.warns(UserWarning, match="call register_probe first"):
        assert "Perplexity leads" in mechuq.write_report(run, tmp_path / "report", []).read_text(encoding="utf-8")
    with pytest.raises(MechuqError, match=r"Unknown probe 'mine'.*call register_probe first"):
        Detector.load(tmp_path / "detector")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        *(((name, MassMean), {}, "built-in") for name in PROBES),
        (("mine", RandomForestClassifier), {}, "no decision_function"),
        (("mine", MassMean()), {}, "must be a class"),
        (("mine", MassMean), {"reads": "tokens"}, "choose from vector"),
        ((MassMean,), {}, "needs a name"),
    ],
)
def test_bad_registrations_are_refused(arguments, options, message):
    with pytest.raises(MechuqError, match=message):
        register_probe(*arguments, **options)


def test_reading_the_features_of_a_neural_probe_imports_no_torch(tmp_path):
    make_run(tmp_path, ["flue"], count=4)
    code = "import sys, mechuq; found = mechuq.open_run(sys.argv[1]).features('flue'); print(found.dtype, *sys.modules)"
    dtype, *modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    assert dtype == "object" and "torch" not in modules
