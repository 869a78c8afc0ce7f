"""How the time to evaluate every method grows with the examples, on made-up results of SmolLM2-135M's shape."""

import tempfile
import time

import typer

import mechuq
from benchmarks.timing import hardware
from tests.synthetic import PLAIN, TRAINED, make_run


def main(counts: list[int] = [1000, 10_000]):  # noqa: B006 (typer reads it)
    print(hardware())
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            make_run(folder, [*PLAIN, *TRAINED], count, signal=1, layers=30, width=576)
            start = time.perf_counter()
            table = mechuq.evaluate(mechuq.open_run(folder))
            print(f"{len(table)} methods on {count} examples: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    typer.run(main)
