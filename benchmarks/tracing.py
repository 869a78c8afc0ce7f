"""The tracers against the plain loop, and the exact one's share of the machine's matrix-product rate."""

from functools import partial

import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import mechuq
from benchmarks.shapes import LLAMA_8B, random_llama
from benchmarks.timing import SMALL, against_the_loop, hardware, with_the_loops_products
from benchmarks.workload import NOISED, SHARED, TRACERS, Workload
from mechuq.engine.projection import MKL_IS_SLOW, product

PRODUCT = "matrix product"


class Operations(TorchDispatchMode):
    """Counts those of matrix products and attention. `FlopCounterMode` has hooks, which turn the fast path off."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, kind = function(*args, **kwargs or {}), function.overloadpacket
        if kind is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            self.count += 4 * args[0].numel() * args[1].shape[2]
        elif kind is torch.ops.mkldnn._linear_pointwise:
            self.count += 2 * result.numel() * args[0].shape[-1]
        elif kind in flop_registry:
            self.count += flop_registry[kind](*args, **kwargs or {}, out_val=result)
        return result


@torch.no_grad()
def main(name: str = SMALL, dtype: str | None = None, shared: int = SHARED, noised: int = NOISED, repeats: int = 5):
    """NAME may be 8b, for random weights in the shape of Llama-3.1-8B on a GPU."""
    model = (
        random_llama(**LLAMA_8B, device="cuda", dtype=getattr(torch, dtype or "bfloat16"))
        if name == "8b"
        else mechuq.load(name, dtype=dtype)
    )
    work = Workload(model, shared, noised)
    square = torch.randn(2 * [4096 if model.device.type == "cpu" else 16384], dtype=model.dtype, device=model.device)
    contenders = {PRODUCT: lambda: product(square, square)}
    contenders |= {f"{label}, in a run": partial(work.in_a_run, **options) for label, options in TRACERS.items()}
    if MKL_IS_SLOW and (model.device.type, model.dtype) == ("cpu", torch.float32):
        contenders |= {
            f"{key}, in a run, MKL": with_the_loops_products(contenders[f"{key}, in a run"]) for key in TRACERS
        }
    contenders |= {f"{label}, alone": partial(work.alone, **options) for label, options in TRACERS.items()}
    contenders["dud_gradient, in a run"]()  # warms up
    with Operations() as operations:
        work.in_a_run()

    seconds, table = against_the_loop(work, contenders, repeats)
    print(f"{model.name}, {model.dtype}, {hardware()}\n{table.drop(PRODUCT).to_string()}")
    best, reached = 2 * len(square) ** 3 / seconds[PRODUCT], operations.count / seconds["dud, in a run"]
    rates = f"{reached.median() / 1e9:.0f} GFLOPS, and a large matrix product {best.median() / 1e9:.0f}"
    print(f"The exact tracer does {rates}: a median share of {(reached / best).median():.0%}.")


if __name__ == "__main__":
    typer.run(main)
