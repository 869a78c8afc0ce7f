"""Folders that earlier releases wrote, with the results that they gave. Add new ones, and never remake these."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import mechuq
from mechuq import Detector
from mechuq.methods import registry
from mechuq.plots.stored import FIGURES

VERSION_1 = Path(__file__).parent / "stored" / "version-1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text(encoding="utf-8"))
RELEASE_2 = VERSION_1.with_name("1de1780")  # made with the model and the questions of VERSION_1
EXPECTED_2 = json.loads((RELEASE_2 / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def stored_2(tmp_path):
    return shutil.copytree(RELEASE_2, tmp_path / "stored-2")


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "stored")


@pytest.fixture(scope="module")
def stored_model():
    return mechuq.load(VERSION_1 / "model", "cpu")


def test_a_run_opens_whole(stored):
    run = mechuq.open_run(stored / "run")
    expected = pd.DataFrame(EXPECTED["table"])
    pd.testing.assert_frame_equal(run.table[expected.columns], expected, check_dtype=False)
    for method, sums in EXPECTED["feature sums"].items():
        np.testing.assert_allclose([array.sum() for array in run.arrays(method, "features")], sums, atol=1e-4)
    found = mechuq.evaluate(run, progress=False).set_index("method")
    assert set(found.index) == set(run.methods) and found["auroc"].notna().all()
    assert found.loc["perplexity", "auroc"] == pytest.approx(EXPECTED["perplexity's AUROC"])


def test_a_run_goes_on(stored, stored_model):
    before = mechuq.open_run(stored / "run")
    options = {"shots": 1, "limit": len(before) + 2, "progress": False}
    run = mechuq.run(stored_model, stored / "questions.csv", stored / "run", list(before.methods), **options)
    assert len(run) == len(before) + 2 and run.results("dud")["scored"].all()
    np.testing.assert_array_equal(run.features("dud")[run.table["id"].isin(before.table["id"])], before.features("dud"))
    assert run.methods["dud"].probe == before.methods["dud"].probe


@pytest.mark.parametrize("method", EXPECTED["detectors"])
def test_a_detector_gives_the_same_risks(stored, stored_model, method):
    detector, expected = Detector.load(stored / "detectors" / method), EXPECTED["detectors"][method]
    np.testing.assert_allclose(detector.score_run(stored / "run")["risk"], expected["stored"], rtol=1e-3)
    assert detector.score(stored_model, "What is 2 + 2?", answer="4").risk == pytest.approx(expected["new"], rel=1e-2)


def test_published_figures_are_drawn_again(stored):
    folder = stored / "figures"
    shutil.rmtree(folder / "tables")
    mechuq.redraw(folder, formats=[])
    for path in (VERSION_1 / "figures/tables").glob("*.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(folder / "tables" / path.name), pd.read_csv(path))
    items = [item for item in json.loads((folder / "numbers/contents.json").read_bytes())["items"] if item["figure"]]
    assert len({item["figure"] for item in items}) == 14
    assert all(FIGURES[item["figure"]](pd.read_parquet(folder / "numbers" / item["numbers"])).data for item in items)


def assert_table(run, name):
    expected = pd.DataFrame(EXPECTED_2[name])
    pd.testing.assert_frame_equal(run.table[expected.columns], expected, check_dtype=False, rtol=1e-3)


@pytest.fixture
def resume(stored_2, stored_model, monkeypatch):
    """Go on with the edited run, after changing some of the values in its user's code."""
    registry.built_in_names()
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))

    def resume(**changed):
        own = runpy.run_path(RELEASE_2 / "own_code.py", run_name="own_code")
        own["doubt"].__globals__.update(changed)
        own |= changed
        methods, folder = ["perplexity", mechuq.method(own["doubt"])], stored_2 / "edited-run"
        with stored_model.lens.hooks(fwd_hooks=own["HOOKS"]):
            return mechuq.run(stored_model, VERSION_1 / "questions.csv", folder, methods, limit=8, progress=False)

    return resume


def test_a_run_with_edits_a_hook_and_a_users_method_opens_and_goes_on(stored_2, resume):
    run = mechuq.open_run(stored_2 / "edited-run")
    assert_table(run, "edited run")
    assert run.summary().count("an edit (") == 2 and "a hook (blocks.1.hook_resid_pre" in run.summary()
    for _ in range(2):  # the second time with the manifest as it is written today
        assert_table(resume(), "edited run, at a limit of 8")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [({"SCALE": 3.0}, "code of doubt"), ({"DIRECTION": 1.0}, "another effect"), ({"HOOKS": []}, "acting on it")],
)
def test_that_run_goes_on_with_no_other_code(resume, changed, cause):
    with pytest.raises(mechuq.MechuqError, match=cause):
        resume(**changed)


@pytest.mark.parametrize("method", EXPECTED_2["detectors"])
def test_a_later_detector_gives_the_same_risks(stored_2, stored_model, method):
    detector = Detector.load(stored_2 / "detectors" / method)
    verdicts = detector.score(stored_model, ["What is 2 + 2?", "What is 7 + 5?"], answer=["4", "about 105"])
    assert [verdict.risk for verdict in verdicts] == pytest.approx(EXPECTED_2["detectors"][method]["risks"], rel=1e-3)


def test_a_sweep_opens_with_the_effects_that_patching_still_gives(stored_model):
    expected, saved = EXPECTED_2["sweep"], mechuq.Patch.load(RELEASE_2 / "sweep.safetensors")
    table = pd.DataFrame(expected["table"])
    pd.testing.assert_frame_equal(saved.to_frame()[table.columns], table, check_dtype=False)
    prompts = torch.tensor(expected["clean ids"]), torch.tensor(expected["corrupt ids"])
    again = mechuq.patch(stored_model, *prompts, mechuq.metrics.logit_difference([11, 12], [13, 14]), by="head")
    torch.testing.assert_close(again.effects, saved.effects, atol=1e-4, rtol=1e-3)
    assert saved.plot().data


def test_published_figures_of_version_2_are_drawn_again(stored_2):
    folder = stored_2 / "figures"
    shutil.rmtree(folder / "tables")
    mechuq.redraw(folder, formats=[])
    tables = list((RELEASE_2 / "figures/tables").glob("*.csv"))
    assert len(tables) == 5
    for path in tables:
        pd.testing.assert_frame_equal(pd.read_csv(folder / "tables" / path.name), pd.read_csv(path))
