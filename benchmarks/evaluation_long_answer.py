"""What one answer of 2,000 tokens among 200 adds to FLUE's evaluation, now and before batches were split by length.

Each measurement is a process of its own on one thread, and times are CPU seconds. Early stopping ends the folds at
other epochs for other data, so several seeds are measured.
"""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import typer

from benchmarks.release import ROOT, UNBATCHED, checkout
from benchmarks.timing import hardware
from tests.synthetic import make_run

MEASURE = """
import json, resource, sys, time
import mechuq

mechuq.evaluate(mechuq.open_run(sys.argv[1]), progress=False)  # imports, and warms up
run = mechuq.open_run(sys.argv[2])
memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
auroc = mechuq.evaluate(run, progress=False)["auroc"].item()
seconds, memory = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
print(json.dumps({"seconds": seconds, "more MB": memory / 1024, "auroc": auroc}))
"""


def flue_run(folder, seed, lengths):
    run, rng = make_run(folder, ["flue"], len(lengths), seed=seed, limits={"flue": 0}), np.random.default_rng(seed)
    rows = []
    for key, correct, length in zip(run.table["id"], run.table["correct"], lengths, strict=True):
        features = rng.normal(0 if correct else 0.3, size=(length, 4)).astype(np.float32)
        rows.append({"id": key, "method": "flue", "seconds": 1.0, "final": True, "arrays": {"features": features}})
    run.folder.add_results(rows)
    return folder


def measure(package, warm_up, run):
    environment = os.environ | {"PYTHONPATH": str(package), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", MEASURE, warm_up, run]
    return json.loads(subprocess.check_output(command, cwd=package, env=environment))


def main(seeds: int = 3, usual_tokens: int = 12):
    """The other answers have from one token to `usual_tokens`."""
    table = []
    for seed in range(seeds):
        lengths = np.random.default_rng(seed).integers(1, usual_tokens + 1, 200)
        with TemporaryDirectory() as scratch, checkout(UNBATCHED) as before:
            warm_up = flue_run(Path(scratch, "warm-up"), seed, lengths[:30])
            cases = {"without": lengths, "with": [*lengths[:-1], 2000]}
            runs = {case: flue_run(Path(scratch, case), seed, found) for case, found in cases.items()}
            for (name, package), (case, run) in product({"now": ROOT, "before": before}.items(), runs.items()):
                table.append({"checkout": name, "seed": seed, "case": case} | measure(package, warm_up, run))
    wide = pd.DataFrame(table).pivot(index=["checkout", "seed"], columns="case")
    wide["seconds", "ratio"] = wide["seconds", "with"] / wide["seconds", "without"]
    print(hardware(), wide.round(3).to_string(), sep="\n")


if __name__ == "__main__":
    typer.run(main)
