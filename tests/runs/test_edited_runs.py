"""Edits as a setting of a run, and of the detectors that are fitted on it."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import mechuq
from mechuq import Edit, MechuqError
from mechuq.runs.edits import describe_edit, edit_from_json, edit_to_json
from mechuq.runs.recipe import Recipe
from tests import tiny

VECTOR = 3 * torch.randn(tiny.D_MODEL, generator=torch.Generator().manual_seed(0))
EDITS = [Edit.ablate("z", [1, 2], heads=[0, 3]), Edit.steer("resid_pre", 2, VECTOR, 2.0, positions=slice(1, None))]


def as_hooks(edits):
    return [hook for edit in edits for hook in edit.hooks()]


def test_a_run_with_edits_equals_one_under_hooks_and_resumes_with_them(run_in, model):
    run_in(limit=2, edits=EDITS)
    run = run_in()
    with model.lens.hooks(fwd_hooks=as_hooks(EDITS)):
        hooked = run_in("hooked")
    assert run.answers["answer_ids"].tolist() == hooked.answers["answer_ids"].tolist()
    np.testing.assert_allclose(run.table["perplexity"], hooked.table["perplexity"], rtol=1e-3)
    assert not np.allclose(run.table["perplexity"], run_in("clean").table["perplexity"], rtol=1e-2)
    assert "Acting on the model: an edit (set z, layers 1 2, heads 0 3;" in run.summary()
    assert model.edits == ()


def test_other_edits_are_refused(run_in, model):
    run_in(limit=1, edits=EDITS)
    for other in ([], EDITS[:1], [EDITS[0], replace(EDITS[1], value=-VECTOR)]):
        with pytest.raises(MechuqError, match="acting on it"):
            run_in(limit=1, edits=other)
    with model.edited(EDITS):
        assert len(run_in(limit=2)) == 2
        run_in("inside", limit=1)
    with pytest.raises(MechuqError, match="acting on it, not nothing"):
        run_in("inside", limit=1)


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (as_hooks(EDITS), "list of mechuq.Edit"),
        (Edit.steer("resid_pre", 1, torch.ones(5), positions=[30]), "does not fit"),
        ([Edit.ablate("z", 9)], "no hook point"),
        ([Edit.ablate("unembed", 0)], "would change nothing"),
    ],
)
def test_a_bad_edit_leaves_no_folder(run_in, tmp_path, edits, cause):
    with pytest.raises(MechuqError, match=cause):
        run_in(edits=edits)
    assert not (tmp_path / "run").exists()


def test_an_edit_is_stored_exactly():
    [[dropout, _]] = Edit.dropout(0.3, [0, 1], range(2, 9), tiny.D_MODEL)
    masked = Edit("attn_scores", np.int64(1), "add", -np.inf, strength=torch.ones(4, 1).bfloat16())
    for edit in [*EDITS, dropout, masked]:
        again = edit_from_json(edit_to_json(edit))
        assert describe_edit(again) == describe_edit(edit)
        assert torch.equal(torch.as_tensor(again.value), torch.as_tensor(edit.value))


def test_a_dry_run_applies_the_stored_edits(run_in, model, examples):
    seen = []

    @mechuq.method
    def watch(case):
        seen.append(len(case.model.edits))
        return 0.0

    mechuq.dry_run(model, examples, run_in(limit=1, edits=EDITS).path, ["watch"], limit=2)
    assert set(seen) == {2}


@pytest.fixture
def fit(run_in, examples):
    def fit(name, **options):
        given = [replace(one, response=f"a{i}", correct=i % 3 == 0) for i, one in enumerate(examples)]
        run = run_in(name, examples=given, limit=None, **options)
        with warnings.catch_warnings(action="ignore"):  # a random model knows nothing
            return mechuq.Detector.fit(run, "perplexity"), run

    return fit


@pytest.mark.filterwarnings("error:This detector was fitted with")
def test_a_detector_applies_the_edits_of_its_run(fit, run_in, model, examples, tmp_path):
    fitted, run = fit("edited", edits=EDITS)
    fitted.save(tmp_path / "detector")
    detector, [first, *_] = mechuq.Detector.load(tmp_path / "detector"), run.examples()
    expected = detector.score_run(run)["risk"]
    np.testing.assert_allclose(detector.score_file(model, run.examples(), progress=False)["risk"], expected, atol=1e-4)
    assert detector.score(model, first.question, first.context, first.response).risk == pytest.approx(expected[0], 1e-3)
    [written] = run_in(examples=examples[:1], edits=EDITS, shots=0).table["answer"]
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


def test_a_detector_warns_of_a_hook_and_its_folder_does_not_mix(fit, model, examples, tmp_path):
    detector, _ = fit("clean")
    detector.score(model, "Q?")
    detector.score_file(model, examples[:2], tmp_path / "work", progress=False)
    with model.lens.hooks(fwd_hooks=as_hooks(EDITS)):
        with pytest.warns(UserWarning, match="fitted with nothing acting"):
            detector.score(model, "Q?")
        with pytest.warns(UserWarning, match="nothing acting"), pytest.raises(MechuqError, match="acting on it"):
            detector.score_file(model, examples[:3], tmp_path / "work", progress=False)
