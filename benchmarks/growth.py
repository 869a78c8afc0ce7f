"""How reading, storing, resuming and evaluating grow with the examples, on a tiny model with given answers."""

import csv
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import psutil
import typer

import mechuq
from benchmarks.timing import hardware
from tests import tiny

MEGABYTES = []


@mechuq.method
def made_up(case):
    MEGABYTES.append(psutil.Process().memory_info().rss // 2**20)
    return case.clean.states[-1, -1]


def measure(model, count, folder):
    with (folder / "data.csv").open("w", newline="") as file:
        rows = ([f"Question {index}?", "yes", ["yes", "no"][index % 2]] for index in range(count))
        csv.writer(file).writerows([["question", "answer", "response"], *rows])

    def run():
        return mechuq.run(model, done["Reading"], folder / "run", "perplexity,made_up", progress=False)

    steps = {"Reading": lambda: mechuq.read_examples(folder / "data.csv"), "Running and storing": run}
    steps |= {"Resuming a finished run": run, "Opening": lambda: mechuq.open_run(folder / "run")}
    steps["Evaluating"] = lambda: mechuq.evaluate(done["Opening"], progress=False)
    done, found = {}, {}
    MEGABYTES.clear()
    for name, step in steps.items():
        began = time.perf_counter()
        done[name] = step()
        found[f"{name}, s"] = time.perf_counter() - began
    return found | {"MB after a tenth of the run": MEGABYTES[count // 10], "MB at its end": MEGABYTES[-1]}


def main(counts: list[int] = [10_000, 100_000]):  # noqa: B006 (typer reads it)
    table = {}
    for count in counts:
        with TemporaryDirectory() as folder:
            model = mechuq.load(tiny.save(Path(folder, "model"), num_hidden_layers=1), "cpu")
            table[count] = measure(model, count, Path(folder))
    print(f"{hardware()}\n{pd.DataFrame(table).round(1)}")


if __name__ == "__main__":
    typer.run(main)
