"""A made-up noise trial, in which the total effect knows the label and DUD's division by it hides that."""

import json

import numpy as np

from mechuq import open_run


def with_noise_trial(run, ratios, kind="dud", span="query"):
    """The same run with a DUD for each name and ratio. Only from a ratio of 3 up does the noise tell.

    Its probe is a regression, which is quick to train.
    """
    rng, results = np.random.default_rng([run.seed, 1]), []
    entry = {"kind": kind, "settings": {"span": span}, "probe": "fused", "probability": False}
    for name, ratio in ratios.items():
        with run.folder.editing() as manifest:
            manifest["methods"][name] = entry | {"prepared": {"noise_ratio": ratio}}
        for row in run.table.itertuples():
            effect = 0.1 + 0.2 * rng.random() + 0.4 * (row.correct and ratio >= 3)
            scores = 0.5 + 0.1 * rng.standard_normal((2, run.n_layers, 1), dtype=np.float32)
            corrupt = rng.random(2, dtype=np.float32)
            arrays = {"features": scores.flatten(), "p_corrupt": corrupt, "p_restored": corrupt + effect * scores}
            if "noising" in kind:  # from the clean pass, down
                arrays |= {"features": -scores.flatten(), "p_restored": corrupt + effect * (1 - scores)}
            arrays |= {"log_effects": scores[..., 0].copy(), "token_features": np.tile(scores.flatten(), (2, 1))}
            about = {"id": row.id, "method": name, "seconds": 9.0, "final": True}
            results.append(about | {"arrays": arrays, "notes": json.dumps({"total_effect": effect})})
    run.folder.add_results(results)
    return open_run(run.path)
