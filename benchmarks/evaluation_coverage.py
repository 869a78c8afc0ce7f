"""How often ECE's 95% interval holds the true calibration error, beside the percentile interval."""

from itertools import product

import numpy as np
import pandas as pd
import typer

from mechuq.evaluation.intervals import Gaps, interval
from mechuq.evaluation.metrics import bin_gaps
from tests.evaluation.simulated import CHANCES, SPREADS, answers, true_error

SIZES = [(80, 1), (80, 4), (300, 1), (300, 10), (1000, 1), (1000, 10)]


def intervals(wrong, risk, groups, times_drawn):
    """A resample's gaps are a weighted sum of its groups', so all resamples are one product."""
    n_groups = times_drawn.shape[1]
    by_group = np.zeros((n_groups, 10))
    np.add.at(by_group, (groups, ((1 - risk) * 10 - 1e-9).astype(int)), (risk - wrong) / len(risk))
    draws = times_drawn @ by_group
    gaps = Gaps.of(bin_gaps(wrong, risk), draws, n_groups)
    return gaps.ece, *gaps.interval(), *interval(np.abs(draws).sum(1))


def main(repeats: int = 400):
    rng, table = np.random.default_rng(0), []
    for (name, chance), (shape, spread), (count, group_size) in product(CHANCES.items(), SPREADS.items(), SIZES):
        n_groups, truth = count // group_size, true_error(chance, spread)
        times_drawn = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), 1000).astype(float)
        found = [intervals(*answers(rng, count, group_size, chance, spread), times_drawn) for _ in range(repeats)]
        estimate, low, high, plain_low, plain_high = np.transpose(found)
        table.append(
            {"risks": name, "spread": shape, "answers": count, "group size": group_size}
            | {"coverage": np.mean((low <= truth) & (truth <= high)), "width": np.mean(high - low)}
            | {"holds the estimate": np.mean((low <= estimate) & (estimate <= high))}
            | {"percentile's coverage": np.mean((plain_low <= truth) & (truth <= plain_high))}
        )
    table = pd.DataFrame(table).set_index(["risks", "spread", "answers", "group size"])
    print(table.round(3).to_string(), table.describe().round(3).to_string(), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
