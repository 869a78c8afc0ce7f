"""A short call of everything public that takes a model, to compare one device's results with another's."""

import warnings
from dataclasses import is_dataclass
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

import mechuq
from mechuq import Decoding, Edit, metrics
from mechuq.dud import trace_ids
from mechuq.methods.config import configure
from tests import tiny

CLEAN, CORRUPT = tiny.random_ids(6), tiny.random_ids(6, seed=1)
DIFFERENCE, SHORT = metrics.logit_difference(5, 6), Decoding(2)
EXAMPLES = [mechuq.Example(f"e{i}", "Why? " * i, f"So {i}.", references=["So."]) for i in range(1, 15)]
METHODS = [config.name for config in configure("all", {}, "default") if not config.helper_models]


def run(model):
    flue = {"epsilon": 1.0, "calibration_examples": 2}
    options = {
        "shots": 1,
        "limit": 2,
        "decoding": Decoding(3),
        "settings": {"flue": flue, "flue_mean": flue, "flue_tuned": flue | {"lens_tokens": 8}},
    }
    with TemporaryDirectory() as folder:
        done = mechuq.run(model, EXAMPLES[:4], folder, METHODS, progress=False, **options)
        return {
            "failures": done.summary().splitlines()[1:],
            "answers": done.table["answer"].tolist(),
            "scores": {name: done.results(name)["score"].to_numpy(float) for name in METHODS},
            "features": {name: [*done.arrays(name, "features")] for name in METHODS if done.has_array(name)},
        }


def dry_run(model):
    with TemporaryDirectory() as folder:
        return mechuq.dry_run(model, EXAMPLES[:2], folder, ["perplexity"], shots=0, decoding=SHORT).failures


def fitted(model):
    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not clearly better than chance")
        done = mechuq.run(model, EXAMPLES, folder, ["token_entropy"], shots=0, decoding=SHORT, progress=False)
        done = mechuq.add_label(done, "odd", {key: row % 2 for row, key in enumerate(done.table["id"])})
        return mechuq.Detector.fit(done, "token_entropy", compare=False)


def detect(model):
    detector = fitted(model)
    scored = detector.score(model, ["Who?", "Why not?"]), detector.score_file(model, EXAMPLES[:2])["risk"].tolist()
    return scored, [*detector.stream(model, "Who?")]


def generate(model):
    last = model.n_layers - 1
    edits = [Edit.steer("resid_post", [0, last], torch.ones(model.d_model)), Edit.ablate("attn_out", last)]
    return mechuq.generate(model, "Who?", edits=edits, decoding=SHORT)


def patch(corrupt=CORRUPT, metric=DIFFERENCE, **options):
    return lambda model: mechuq.patch(model, CLEAN, corrupt, metric, layers=[0, model.n_layers - 1], **options)


def circuit(model):
    found = mechuq.circuit(model, CLEAN, torch.cat([CLEAN[:2], CORRUPT[2:]]), DIFFERENCE, steps=2)
    return found.scores, found.curve([found.to_frame()[::2]], random=0).to_frame().to_numpy(float)


CALLS = {
    "run": run,
    "dry_run": dry_run,
    "Detector": detect,
    "generate": generate,
    "trace": lambda model: mechuq.trace(model, "Who?", decoding=SHORT),
    "trace by gradient": lambda model: trace_ids(model, CLEAN, CORRUPT[:2], method="gradient"),
    "trace by reference": lambda model: trace_ids(model, CLEAN, CORRUPT[:2], method="reference"),
    "sample_layers": lambda model: mechuq.sample_layers(model, "Who?", layers="1-3", samples=2, decoding=SHORT),
    "TunedLens": lambda model: mechuq.sample_layers(
        model, "Who?", lens=mechuq.TunedLens.fit(model, [CLEAN, CORRUPT]), samples=2, decoding=SHORT
    ),
    "patch": patch(by="position", positions=[2, -1], metric=metrics.kl()),
    "measure": lambda model: mechuq.measure(model, CLEAN, metrics.probability({5, 6}), Edit.ablate("mlp_out", 1)),
    "patch heads": patch(by="head", method="screened"),
    "patch by gradient": patch(by="neuron", method="gradient"),
    "patch by reference": patch(method="reference", sites=["resid_pre"], metric=lambda logits: logits[0, -1, 5]),
    "patch with means": patch(None, ablate="mean"),
    "circuit": circuit,
    "explain": lambda model: mechuq.explain(model, "Who?", answer="a"),
    "direct_effects": lambda model: mechuq.direct_effects(model, [CLEAN, CORRUPT[:3]], DIFFERENCE),
    "entropy_neurons": lambda model: mechuq.entropy_neurons(model, CLEAN, count=2, controls=1).to_numpy(float),
    "check": lambda model: mechuq.check("Who?", "a b", "c a", model=model),
}


def assert_same(found, expected, where):
    """Up to rounding. A tensor that was left on a GPU fails too."""
    if is_dataclass(expected):
        found, expected = vars(found), vars(expected)
    if isinstance(expected, dict):
        for key in expected:
            assert_same(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), f"{where}: {found}"
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, where)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-2, rtol=1e-2, err_msg=where)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=1e-2, rel=1e-2, nan_ok=True), where
    elif isinstance(expected, str | int | None):
        assert found == expected, f"{where}: {found!r}, not {expected!r}"
