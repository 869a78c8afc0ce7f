"""Folders that earlier releases wrote, with the results that they gave. Add new ones, and never remake these."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mechuq
from mechuq import Detector
from mechuq.report.contents import FIGURES

VERSION_1 = Path(__file__).parent / "stored" / "version-1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text(encoding="utf-8"))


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
