import json
import pickle
import warnings

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer

import mechuq
from mechuq import Detector, MechuqError
from mechuq.detector.abstention import choose_threshold
from mechuq.detector.scorer import Lengths
from mechuq.evaluation.heldout import Calibration
from mechuq.evaluation.metrics import auroc, ece
from tests.synthetic import PLAIN, make_run

ONE_OF_EACH_PROBE = ["perplexity", "p_true", "dud", "flue", "icr", "saplma", "sep", "linear_probe", "llm_check"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), ONE_OF_EACH_PROBE, signal=3)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return [make_run(tmp_path_factory.mktemp("run"), ["perplexity", "length"], 1200, seed=seed) for seed in (1, 2)]


@pytest.mark.parametrize("method", ONE_OF_EACH_PROBE)
def test_a_saved_detector_finds_the_signal_in_new_answers(run, method, tmp_path, fit):
    detector, unseen = fit(run, method), make_run(tmp_path / "new", [method], signal=3, seed=1)
    detector.save(tmp_path / "saved")
    loaded = Detector.load(tmp_path / "saved")
    table = loaded.score_run(unseen)
    assert table.equals(detector.score_run(unseen)) and loaded.metrics == detector.metrics
    assert auroc(~unseen.table["correct"], table["risk"]) > 0.8 and table["risk"].between(0, 1, "neither").all()
    assert detector.metrics["auroc"] == mechuq.evaluate(run, [method], resamples=2)["auroc"].item()
    assert ("quadrant" in table) == (method == "dud")


def test_best_is_the_method_with_the_highest_auroc_out_of_fold(tmp_path):
    run = make_run(tmp_path / "run", ["token_entropy", "perplexity", "sar"], signal=1.5, limits={"sar": 30})
    run = mechuq.add_scores(run, "oracle", dict(zip(run.table["id"], 1.0 - run.table["correct"], strict=True)))
    aurocs = mechuq.evaluate(run, resamples=2).set_index("method")["auroc"]
    assert aurocs["oracle"] == 1  # another tool's, which cannot score a new answer
    assert Detector.fit(run).method == aurocs[["perplexity", "token_entropy"]].idxmax()
    with pytest.raises(MechuqError, match="no method to choose"):
        Detector.fit(make_run(tmp_path / "controls", ["length"]), "best")


def test_the_default_passes_over_a_dud_that_is_near_chance(tmp_path):
    """Two features of 200 tell little to a probe with so few answers."""
    run = make_run(tmp_path / "run", ["dud", "perplexity"], count=60, layers=100)
    dud, best = Detector.fit(run, "dud", compare=False), Detector.fit(run)
    assert best.method == "perplexity" and best.metrics["auroc"] > dud.metrics["auroc"] + 0.1


def test_the_best_of_many_useless_methods_is_not_flattered(tmp_path, fit):
    runs = [make_run(tmp_path / str(seed), PLAIN, count=60, signal=0, seed=seed) for seed in range(4)]
    chosen = [fit(run) for run in runs]
    flattered = [auroc(~run.table["correct"], run.table[one.method]) for run, one in zip(runs, chosen, strict=True)]
    assert np.mean([one.metrics["auroc"] for one in chosen]) < 0.55 < 0.6 < np.mean(flattered)


def test_fit_says_when_another_method_is_clearly_better(large):
    with pytest.warns(UserWarning) as said:
        Detector.fit(large[0], "length")
    assert any("perplexity clearly beats length" in str(warning.message) for warning in said)
    with warnings.catch_warnings(action="error"):
        Detector.fit(large[0], "perplexity")


def test_a_detector_can_be_sent_to_another_process(run):
    detector = Detector.fit(run, "llm_check", compare=False)
    assert pickle.loads(pickle.dumps(detector)).score_run(run).equals(detector.score_run(run))


def test_calibration_equals_scikit_learns():
    rng = np.random.default_rng(0)
    seen, unseen, wrong = rng.lognormal(size=50), rng.lognormal(sigma=2, size=200), rng.random(50) < 0.5
    theirs = make_pipeline(QuantileTransformer(n_quantiles=50), LogisticRegression(C=10)).fit(seen[:, None], wrong)
    np.testing.assert_allclose(Calibration.fit(seen, wrong)(unseen), theirs.predict_proba(unseen[:, None])[:, 1])


def test_risks_are_calibrated_on_new_answers(large):
    run, unseen = large
    assert ece(~unseen.table["correct"], Detector.fit(run, "perplexity").score_run(unseen)["risk"]) < 0.05


def test_a_score_that_says_nothing_gives_a_warning_and_the_rate_of_errors(large):
    with pytest.warns(UserWarning, match="not clearly better than chance"):
        detector = Detector.fit(large[0], "length", max_error=0.1)
    table = detector.score_run(large[1])
    assert table["risk"].between(0.4, 0.6).all() and not table["keep"].any()
    assert "No threshold can promise" in detector.summary()


def test_the_threshold_comes_from_answers_that_did_not_train(large, tmp_path):
    run, unseen = large
    Detector.fit(run, "perplexity", max_error=0.15).save(tmp_path)
    detector = Detector.load(tmp_path)
    # Every group has two answers, of which one is tested.
    assert detector.metrics["n"] + 2 * detector.abstention.n == len(run)
    keep = detector.score_run(unseen)["keep"]
    assert (~unseen.table["correct"][keep]).mean() <= 0.15
    assert keep.mean() == pytest.approx(detector.abstention.kept, abs=0.08) and keep.mean() > 0.25


@pytest.mark.parametrize(
    ("chance", "least_kept"),
    [(lambda risk: risk**2 / 2, 0.45), (lambda risk: 0.105 + 0 * risk, 0), (lambda risk: 0.25 * abs(2 * risk - 1), 0)],
)
def test_the_promise_holds_in_simulation(chance, least_kept):
    """Risks are uniform, so the true rate of errors under any threshold is known."""
    rng, grid, broken, naive, kept = np.random.default_rng(0), np.linspace(0, 1, 2001), [], [], []
    for _ in range(400):
        seen, risk = rng.random((2, 400))
        wrong = rng.random(400) < chance(risk)
        found = choose_threshold(seen, risk, wrong, 0.1, 0.9)
        broken.append(found.threshold is not None and chance(grid[grid <= found.threshold]).mean() > 0.1)
        kept.append(found.kept)
        within = np.sort(risk)[wrong[risk.argsort()].cumsum() <= 0.1 * np.arange(1, 401)]
        naive.append(len(within) > 0 and chance(grid[grid <= within[-1]]).mean() > 0.1)
    assert np.mean(broken) <= 0.1 < np.mean(naive) and np.mean(kept) >= least_kept


def test_a_few_labels_score_the_rest_of_a_run(large):
    run = large[0]
    chosen = mechuq.rows_to_label(run, 100)["id"]
    assert chosen[:40].equals(mechuq.rows_to_label(run, 40)["id"])
    detector = Detector.fit(mechuq.add_label(run, "mine", run.table.set_index("id")["correct"][chosen]), "perplexity")
    risk = detector.score_run(run)["risk"]
    assert detector.metrics["n"] == 100 and np.corrcoef(risk, expit(2 * run.table["perplexity"] - 2))[0, 1] > 0.95


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "weights.safetensors").write_bytes(b"x"), "damaged or from another"),
        (lambda folder: (folder / "detector.json").write_text("{"), "is damaged"),
        (lambda folder: (folder / "detector.json").unlink(), "is not a detector"),
        (lambda folder: edit(folder, format_version=2), "needs a newer mechuq"),
        (lambda folder: edit(folder, scorer={}), "is damaged"),
    ],
)
def test_a_damaged_detector_is_named(run, tmp_path, damage, message):
    Detector.fit(run, "perplexity", compare=False).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(MechuqError, match=message):
        Detector.load(tmp_path)


def edit(folder, **changes):
    path = folder / "detector.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_another_tools_scores_are_known_by_their_name(tmp_path):
    one, other = (make_run(tmp_path / name, ["perplexity"]) for name in ("one", "other"))
    scores = one.table.set_index("id")["perplexity"]
    detector = Detector.fit(mechuq.add_scores(one, "ours", scores), "ours")
    assert detector.score_run(one.path)["risk"].notna().all()
    with pytest.raises(MechuqError, match="named ours"):
        detector.score_run(mechuq.add_scores(other, "theirs", scores))


def test_a_turn_with_no_text_adds_nothing_to_a_chats_length():
    turns = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": []}]
    chat = mechuq.Example("", "Rain?", messages=[*turns, {"role": "tool", "content": None}])
    assert Lengths([1, 2], [1, 2]).warnings(chat, 1, False, False)[0].startswith("The input has 5 characters")


def test_refusals(run, large):
    detector = Detector.fit(run, "p_true", compare=False)
    for refused, message in [
        (lambda: detector.save(run.path), "is not empty and is not a detector"),
        (lambda: detector.score_run(large[0]), "has no p_true"),
        (lambda: Detector.fit(run, "sar"), "has no method 'sar'"),
        (lambda: Detector.fit(run, "dud", max_error=10), "between 0 and 1"),
        (lambda: Detector.fit(run.labelled_only(np.zeros(len(run), bool))), "no labelled answer"),
    ]:
        with pytest.raises(MechuqError, match=message):
            refused()
