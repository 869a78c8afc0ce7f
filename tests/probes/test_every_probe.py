"""What holds for every probe."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from mechuq.detector.storage import as_saved
from mechuq.errors import MechuqError
from mechuq.probes import PROBES, make_probe, probe_kind

every_probe = pytest.mark.parametrize("name", PROBES)


def features(name, wrong, signal, width=8):
    """Noise in the probe's layout, with the signal in the first four columns."""
    rng = np.random.default_rng(0)
    shift = signal * np.outer(wrong, np.arange(width) < 4)
    if name in ("transition", "riskiest_token"):
        return [rng.normal(size=(rng.integers(1, 5), width)) + row for row in shift]
    if name == "tokens":  # whose first column says where sentences open
        return [np.pad(rng.normal(size=(rng.integers(1, 5), width)) + row, [(0, 0), (1, 0)]) for row in shift]
    return rng.normal(size=shift.shape) + shift


def labels(n):
    return np.random.default_rng(1).permutation(n) % 2


@every_probe
def test_finds_a_planted_signal(name):
    wrong = labels(300)
    X = features(name, wrong, signal=2)
    probe = make_probe(name, 0).fit(X[:100], wrong[:100], groups=np.arange(100) // 2)
    assert roc_auc_score(wrong[100:], probe.decision_function(X[100:])) > 0.85


@every_probe
def test_is_at_chance_out_of_fold_on_shuffled_labels(name):
    wrong = labels(200)
    X = features(name, wrong, signal=2, width=16 if name == "transition" else 100)
    shuffled = np.random.default_rng(2).permutation(wrong)
    method = "decision_function" if name == "signed_column" else "predict_proba"
    pipeline = make_pipeline(FunctionTransformer(), make_probe(name, 0))
    scores = cross_val_predict(pipeline, X, shuffled, cv=2, method=method).reshape(200, -1)[:, -1]
    # Chance has a standard error of about 0.05 here.
    assert roc_auc_score(shuffled, scores) == pytest.approx(0.5, abs=0.15)


@every_probe
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n", "group_size"), [(20, 1), (33, 2)], ids=["two of a class", "last batch of one"])
def test_fits_tiny_data_with_a_constant_column(name, n, group_size):
    # In groups of two, both wrong answers share a group, so nothing is held out and all 33 rows train.
    wrong = (np.arange(n) < 2).astype(int)
    X = features(name, wrong, signal=2)
    for example in X:
        example[..., -1] = 7
    scores = make_probe(name, 0).fit(X, wrong, groups=np.arange(n) // group_size).decision_function(X)
    assert scores.shape == (n,)
    assert np.isfinite(scores).all()


@every_probe
def test_is_seeded_and_leaves_global_state_alone(name):
    wrong = labels(20)
    X, probe = features(name, wrong, signal=1), make_probe(name, 5)
    torch.rand(1)
    torch_state, numpy_state, threads = torch.get_rng_state(), np.random.get_state(), torch.get_num_threads()
    first = probe.fit(X, wrong).decision_function(X)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)
    assert torch.get_num_threads() == threads
    torch.rand(1)
    with torch.inference_mode():
        assert np.array_equal(clone(probe).fit(X, wrong).decision_function(X), first)


@every_probe
def test_its_declared_state_restores_it(name):
    wrong, kind = labels(20), probe_kind(name)
    X = features(name, wrong, signal=1)
    probe = kind.make().fit(X, wrong)
    assert {key for key in vars(probe) if key.endswith("_")} <= set(kind.state)
    copy = kind.restore(as_saved(kind.state_of(probe)))
    assert np.array_equal(copy.decision_function(X), probe.decision_function(X))


@every_probe
def test_refuses_to_predict_before_fit(name):
    with pytest.raises(NotFittedError):
        make_probe(name, 0).predict(features(name, labels(4), signal=0))


@pytest.mark.parametrize("name", [name for name in PROBES if name != "sep"])
def test_refuses_one_class(name):
    with pytest.raises(MechuqError, match="both right"):
        make_probe(name, 0).fit(features(name, labels(20), signal=0), np.ones(20))


def test_unknown_name_lists_the_choices():
    with pytest.raises(MechuqError, match="choose from mlp, icr"):
        make_probe("forest", 0)


def test_torch_is_not_imported_for_the_other_probes():
    code = "import sys, mechuq.probes as probes; probes.make_probe('linear', 0); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
