"""The tracers against the plain loop."""

from functools import partial

import torch
import typer

import mechuq
from benchmarks.timing import SMALL, against_the_loop, hardware, with_the_loops_products
from benchmarks.workload import NOISED, SHARED, TRACERS, Workload
from mechuq.engine.projection import MKL_IS_SLOW


@torch.no_grad()
def main(name: str = SMALL, dtype: str | None = None, shared: int = SHARED, noised: int = NOISED, repeats: int = 5):
    model = mechuq.load(name, dtype=dtype)
    work = Workload(model, shared, noised)
    contenders = {f"{label}, in a run": partial(work.in_a_run, **options) for label, options in TRACERS.items()}
    if MKL_IS_SLOW and (model.device.type, model.dtype) == ("cpu", torch.float32):
        contenders |= {
            f"{key}, in a run, MKL": with_the_loops_products(contenders[f"{key}, in a run"]) for key in TRACERS
        }
    contenders |= {f"{label}, alone": partial(work.alone, **options) for label, options in TRACERS.items()}
    contenders["dud_gradient, in a run"]()  # warms up
    _, table = against_the_loop(work, contenders, repeats)
    print(f"{model.name}, {model.dtype}, {hardware()}\n{table.to_string()}")


if __name__ == "__main__":
    typer.run(main)
