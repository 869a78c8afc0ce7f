"""How closely FLUE's token uncertainty follows MC dropout's, as alpha and epsilon change.

The paper claims that the two converge as alpha grows and epsilon shrinks. Dropout is applied twice: at the
positions that predict an answer token, which are all that FLUE varies, and from the question on.
"""

from itertools import product
from pathlib import Path

import pandas as pd
import typer

import mechuq
from benchmarks.timing import SMALL
from mechuq.evaluation import token_pairs

ALPHAS, EPSILONS = (0.1, 1.0, 10.0, 100.0), (0.05, 0.15, 0.25, 0.5)


def main(data: str = "demo", name: str = SMALL, limit: int = 40, out: Path = Path("runs/flue-against-dropout")):
    grid = {f"flue{index}": pair for index, pair in enumerate(product(EPSILONS, ALPHAS))}
    settings = {key: {"epsilon": epsilon, "alpha": alpha, "sweeps": False} for key, (epsilon, alpha) in grid.items()}
    dropouts = {"at_answer": {"span": "answer"}, "from_query": {"span": "query"}}
    methods = [*(f"{key}=flue_mean" for key in grid), *(f"{key}=mc_dropout" for key in dropouts)]
    run = mechuq.run(mechuq.load(name), data, out, methods, settings=settings | dropouts, limit=limit)
    rows = []
    for key, (epsilon, alpha) in grid.items():
        block = run.methods[key].prepared["layers"]
        rows.append({"epsilon": epsilon, "layers": f"{block[0]}-{block[-1]}", "alpha": alpha})
        for other in dropouts:
            pairs = token_pairs(run, key, other)
            rows[-1] |= {f"{other} {kind}": pairs.corr(kind).iloc[0, 1] for kind in ("pearson", "spearman")}
            rows[-1][f"{other} gap"] = (pairs["flue"] - pairs["other"]).abs().mean()
    print(f"{name} on {len(run)} questions of {run.dataset}, {len(pairs)} tokens")
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
