from types import SimpleNamespace

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from mechuq.evaluation import telling_heads


def run_with(effects, wrong):
    """A run stores the drop in log-probability, which is minus the effect."""
    return SimpleNamespace(
        first_of_kind=lambda kinds, name: "head_ablation",
        arrays=lambda method, name: list(-effects),
        results=lambda method: pd.DataFrame({"scored": [True] * len(wrong)}),
        table=pd.DataFrame({"correct": ~wrong, "group": np.arange(len(wrong))}),
        methods={"head_ablation": SimpleNamespace(kind="head_ablation")},
        seed=0,
    )


def test_a_planted_head_is_found_and_the_best_of_many_random_ones_is_not():
    random, false_alarms = np.random.default_rng(0), 0
    for _ in range(12):
        wrong, effects = random.random(80) < 0.5, random.normal(size=(80, 6, 8))
        effects[wrong, 4, 2] -= 2
        table = telling_heads(run_with(effects, wrong), resamples=100)
        assert table.loc[0, ["layer", "head", "clear"]].tolist() == [4, 2, True]
        assert np.isclose(table["auroc"][0], roc_auc_score(wrong, effects[:, 4, 2]))
        assert np.isclose(table["effect_wrong"][0], effects[wrong, 4, 2].mean())
        false_alarms += table["clear"][1:].any()
    assert false_alarms <= 2  # intervals for one head at a time would give 11
