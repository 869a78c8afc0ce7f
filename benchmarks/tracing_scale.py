"""The tracers' time and memory against layers, prompt length and vocabulary, at SmolLM2-135M's width."""

from functools import partial

import pandas as pd
import torch
import typer

from benchmarks.shapes import SMOLLM_135M, random_llama
from benchmarks.timing import hardware, peak_megabytes, side_by_side
from benchmarks.workload import NOISED, SHARED, TRACERS, Workload

BASE = {"layers": 8, "length": 1, "vocabulary": 49152}
CHANGES = {"layers": [16, 32], "length": [3, 10], "vocabulary": [128256, 256000]}


def measure(layers, length, vocabulary, repeats):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = random_llama(**SMOLLM_135M | {"layers": layers, "vocabulary": vocabulary}, device=device)
    work = Workload(model, SHARED * length, NOISED * length)
    contenders = {"loop": work.plain_pass} | {label: partial(work.alone, **chosen) for label, chosen in TRACERS.items()}
    memory = {label: peak_megabytes(run) for label, run in contenders.items()}  # also warms up
    seconds = side_by_side(contenders, repeats).median()
    seconds["loop"] *= work.passes
    row = {"layers": layers, "tokens": len(work.ids), "vocabulary": vocabulary}
    return row | {label: f"{seconds[label]:.3g} s, {memory[label]:.0f} MB" for label in contenders}


@torch.no_grad()
def main(repeats: int = 3):
    shapes = [BASE, *(BASE | {key: value} for key, values in CHANGES.items() for value in values)]
    print(
        f"{hardware()}\n{pd.DataFrame([measure(**shape, repeats=repeats) for shape in shapes]).to_string(index=False)}"
    )


if __name__ == "__main__":
    typer.run(main)
