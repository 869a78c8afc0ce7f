import pytest

import mechuq
from mechuq.study import Entry, Study
from tests.evaluation.trials import with_noise_trial
from tests.standins import quick_statistics
from tests.synthetic import make_run

METHODS = ["fused", "flue_mean", "mc_dropout", "perplexity", "sequence_probability"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Intervals and networks take most of a report's time, and tests/evaluation checks them."""
    quick_statistics(monkeypatch)


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Two runs that have every figure between them."""
    folder, found = tmp_path_factory.mktemp("study"), []
    for name, dataset in (("first", "first"), ("second", "<i>[second](x)")):
        run = make_run(folder / name, METHODS, 60, dataset=dataset, seed=len(name))
        with run.folder.editing() as manifest:
            manifest["label"] = "exact_match"
        found.append(with_noise_trial(run, {"dud": 1, "loud": 10} if name == "first" else {"dud": 1}))
    found[1] = with_noise_trial(found[1], {"dud_noising": 1}, "dud_noising")
    return found


@pytest.fixture(scope="session")
def study(runs):
    entries = [Entry(run.path.name, "made/up", "demo") for run in runs]
    return Study(entries, runs[0].path.parent)


@pytest.fixture(scope="session")
def published(study, runs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        quick_statistics(patches)
        study.publish(runs, folder := tmp_path_factory.mktemp("figures"), formats=[])
    return folder


@pytest.fixture(scope="session")
def page(runs, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        quick_statistics(patches)
        return mechuq.write_report(runs, tmp_path_factory.mktemp("report"), formats=[])
