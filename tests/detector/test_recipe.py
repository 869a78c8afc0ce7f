"""A detector repeats its run: the edits, the weights, the method's settings and its code."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import mechuq
from mechuq import Edit, MechuqError
from mechuq.detector.recipe import Recipe
from mechuq.methods import registry
from tests import tiny

VECTOR = 3 * torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
EDITS = [Edit.ablate("z", [1, 2], heads=[0, 3]), Edit.steer("resid_pre", 2, VECTOR, 2.0, positions=slice(1, None))]
EXAMPLES = [mechuq.Example(f"e{i}", f"Q{i}?", f"Passage {i // 2}.", [f"r{i}"]) for i in range(24)]
LABELLED = [replace(one, response=f"a{i}", correct=i % 3 == 0) for i, one in enumerate(EXAMPLES)]


@pytest.fixture
def run_in(model, tmp_path):
    def run(name, methods=("perplexity",), examples=EXAMPLES, **options):
        return mechuq.run(model, examples, tmp_path / name, methods, decoding=mechuq.Decoding(3), **options)

    return run


@pytest.fixture
def fitted_on(run_in, fit):
    def fitted(name, methods=("perplexity",), **options):
        run = run_in(name, methods, LABELLED, **options)
        return fit(run, methods[0]), run

    return fitted


@pytest.mark.filterwarnings("error:This detector was fitted with")
def test_a_detector_applies_the_edits_of_its_run(fitted_on, run_in, model, tmp_path):
    fitted, run = fitted_on("edited", edits=EDITS)
    fitted.save(tmp_path / "detector")
    detector, [first, *_] = mechuq.Detector.load(tmp_path / "detector"), run.examples()
    expected = detector.score_run(run)["risk"]
    np.testing.assert_allclose(detector.score_file(model, run.examples(), progress=False)["risk"], expected, atol=1e-4)
    assert detector.score(model, first.question, first.context, first.response).risk == pytest.approx(expected[0], 1e-3)
    [written] = run_in("one", examples=EXAMPLES[:1], edits=EDITS, shots=0).table["answer"]
    steps = [(step.token, model.edits) for step in detector.stream(model, first.question, first.context)]
    assert "".join(token for token, _ in steps).strip() == written and not any(edits for _, edits in steps)


def test_a_setting_that_an_older_detector_lacks_counts_as_its_default(run_in):
    usual, cold = (
        run_in(name, ["ln_entropy"], limit=1, settings={"ln_entropy": settings})
        for name, settings in (("usual", {}), ("cold", {"temperature": 0.5}))
    )
    recipe = Recipe.of(usual, "ln_entropy")
    older = replace(recipe, method=recipe.method | {"settings": {}})
    assert older.find_in(usual) == (usual, "ln_entropy")
    with pytest.raises(MechuqError, match=r"temperature=0\.5, not 1\.0"):
        older.find_in(cold)


def test_a_detector_warns_of_a_hook_and_its_work_does_not_mix(fitted_on, model, tmp_path):
    detector, _ = fitted_on("clean")
    with warnings.catch_warnings(action="error"), model.lens.hooks([("blocks.0.hook_resid_pre", lambda x, hook: None)]):
        detector.score(model, "Q?")
    clean = detector.score_file(model, LABELLED[:2], tmp_path / "work", progress=False)
    with model.lens.hooks(fwd_hooks=[hook for edit in EDITS for hook in edit.hooks()]):
        with pytest.warns(UserWarning, match="fitted with nothing acting"):
            alone = [detector.score(model, one.question, one.context, one.response).risk for one in LABELLED[:2]]
        with pytest.warns(UserWarning, match="nothing acting"):
            hooked = detector.score_file(model, LABELLED[:2], tmp_path / "work", progress=False)
    assert hooked["risk"].tolist() == pytest.approx(alone) != clean["risk"].tolist()


def test_weights_that_are_edited_between_two_calls_are_seen(fitted_on, folder_of):
    (detector, _), model = fitted_on("clean"), mechuq.load(folder_of("llama"), "cpu")
    detector.score(model, "Q?")
    next(weight for weight in model.lens.parameters() if weight.ndim == 1).data.neg_()
    with pytest.raises(MechuqError, match="fitted for another model"):
        detector.score(model, "Q?")


def test_a_method_whose_code_has_changed_is_refused_and_an_older_digest_warns(fitted_on, model, monkeypatch, tmp_path):
    registry.built_in_names()
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))
    mechuq.method("mine")(lambda case: 1.0)
    fitted_on("run", ["mine"])[0].save(folder := tmp_path / "detector")
    mechuq.method("mine")(lambda case: 2.0)
    with pytest.raises(MechuqError, match="code of mine has changed"):
        mechuq.Detector.load(folder).score(model, "Who?")
    stored = json.loads((folder / "detector.json").read_text())
    del stored["recipe"]["code"]["parts"]
    (folder / "detector.json").write_text(json.dumps(stored))
    with pytest.warns(UserWarning, match="code of mine has changed"):
        mechuq.Detector.load(folder).score(model, "Who?")
