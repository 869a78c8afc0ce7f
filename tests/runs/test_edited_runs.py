"""Edits as a setting of a run, and of the detectors that are fitted on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mechuq
from mechuq import Edit, MechuqError
from mechuq.runs.interventions import describe_edit, edit_from_json, edit_to_json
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


def test_an_edit_of_the_last_prompt_token_finds_it_in_every_prompt(run_in, model):
    edit = Edit.steer("resid_pre", 2, VECTOR, positions=[-1])
    together, alone = run_in(edits=[edit]), run_in("alone", edits=[edit], batch_size=1)
    np.testing.assert_allclose(together.table["perplexity"], alone.table["perplexity"], rtol=1e-3)
    assert not np.allclose(together.table["perplexity"], run_in("clean").table["perplexity"], rtol=1e-2)


def test_weights_that_change_between_calls_or_during_one_are_refused(run_in, folder_of):
    model = mechuq.load(folder_of("llama"), "cpu")
    norm = model.lens.original_model.model.norm.weight

    @mechuq.method
    def vandal(case):
        case.model.lens.original_model.model.norm.weight.data.mul_(2)
        return 0.0

    run_in(model=model, limit=1)
    norm.data.neg_()
    with pytest.raises(MechuqError, match="another model"):
        run_in(model=model, limit=2)
    with pytest.raises(MechuqError, match="changed the model's weights"):
        run_in("other", [vandal], model=model)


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
        ([Edit.ablate("z", 1, positions=[900])], "past the end"),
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
    scaled = Edit("attn_scores", operation="scale", value=5, heads=[(1, 0), (2, 3)], keys=slice(1, 3))
    projected = Edit.project("resid_pre", 1, torch.randn(2, tiny.D_MODEL))
    assert edit_from_json(edit_to_json(scaled)).keys == slice(1, 3) and "keys" not in edit_to_json(masked)
    assert edit_from_json(edit_to_json(scaled)).heads == scaled.heads
    assert torch.equal(edit_from_json(edit_to_json(projected)).directions, projected.directions)
    for edit in [*EDITS, dropout, masked, scaled, projected]:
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
