"""What it costs to know a model by all its weights: the first time, and again in every later call."""

import time
from statistics import median

import torch
import typer

import mechuq
from benchmarks.timing import SMALL
from mechuq.model.fingerprint import hash_all

WEIGHTS_OF_8B = 8 * 10**9


def seconds(work):
    """Of the processor, so that other work on the machine does not count."""
    start = time.process_time()
    work()
    return time.process_time() - start


@torch.no_grad()
def main(model: str = SMALL, repeats: int = 5):
    loaded = mechuq.load(model, "cpu")
    print(f"{'First description':24}{seconds(loaded.describe_weights):.3f} s")
    jobs = {"Each later one": loaded.describe_weights}
    for count in (1, 100, 1000):
        jobs[f"A pass of {count} tokens"] = lambda n=count: loaded.readout(loaded.states(torch.arange(n), last=1))
    for name, job in jobs.items():
        print(f"{name:24}{median(seconds(job) for _ in range(repeats)):.3f} s")
    matrix = torch.randn(4096, 50_000, dtype=torch.bfloat16)  # larger than the cache, and hashed under many names
    matrices = ((str(index), matrix) for index in range(round(WEIGHTS_OF_8B / matrix.numel())))
    print(f"{'Hashing 8B in bfloat16':24}{seconds(lambda: hash_all(matrices)):.1f} s")


if __name__ == "__main__":
    typer.run(main)
