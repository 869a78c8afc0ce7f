"""Exact tracing as a share of the device's matrix rate, and the hours that the DUD paper's study would trace for.

The model has Llama-3.1-8B's shape and random weights, so nothing is downloaded. Its weights take 16 GB.
"""

from functools import partial

import pandas as pd
import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import mechuq
from benchmarks.shapes import LLAMA_8B, random_llama
from benchmarks.timing import hardware, side_by_side
from mechuq.dud import trace_ids
from mechuq.engine.projection import product

TINY = {"layers": 4, "width": 64, "mlp": 128, "heads": 4, "key_heads": 2, "vocabulary": 512}
# The mean tokens of 60 three-shot prompts of each dataset, by SmolLM2's tokenizer. The paper noises all of them.
PROMPTS, ANSWER, EXAMPLES = {"HaluEval": 580, "SQuAD": 860, "HotpotQA": 185, "TriviaQA": 175}, 4, 10_000
# Exact tracing takes about a pass for each layer, so its cost goes with layers times billions of weights.
LLAMA, OTHERS = (
    32 * 8.0,
    {"Qwen2.5-7B": 28 * 7.6, "Gemma-2-9B": 42 * 9.2, "Qwen2.5-3B": 36 * 3.1, "Qwen2.5-14B": 48 * 14.7},
)


class Products(TorchDispatchMode):
    """Counts the operations of the weights' products, and not attention's, whose padding would flatter the share.

    `FlopCounterMode` has hooks, which turn the fast path off.
    """

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, kind = function(*args, **kwargs or {}), function.overloadpacket
        if kind in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count += flop_registry[kind](*args, **kwargs or {}, out_val=result)
        elif "linear_pointwise" in function.__name__:
            self.count += 2 * result.numel() * args[0].shape[-1]
        return result


def measure(model, tokens, square, repeats):
    ids = torch.randint(model.lens.cfg.d_vocab, (tokens + ANSWER,), generator=torch.Generator().manual_seed(0))
    noise = mechuq.Noise().draw(model, torch.ones(tokens, dtype=torch.bool))[0]
    trace = partial(trace_ids, model, ids[:tokens], ids[tokens:], noise)
    with Products() as products:  # also warms up
        trace()
    # Several in a row, so that a card runs as hot as under a trace.
    large = 8 if square.is_cuda else 1
    contenders = {"trace": trace, "products": lambda: [product(square, square) for _ in range(large)]}
    seconds = side_by_side(contenders, repeats).median()
    rate, best = products.count / seconds["trace"], large * 2 * len(square) ** 3 / seconds["products"]
    return {
        "tokens": tokens,
        "seconds": seconds["trace"],
        "TFLOPS": rate / 1e12,
        "a large product's": best / 1e12,
        "share": rate / best,
        "hours": seconds["trace"] * EXAMPLES / 3600,
    }


@torch.no_grad()
def main(tiny: bool = False, dtype: str | None = None, repeats: int = 5):
    """TINY tries the script on a small shape, on any machine."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not tiny:
        raise typer.BadParameter("This torch finds no GPU. Add --tiny to try the script without one.")
    precision = getattr(torch, dtype or ("bfloat16" if device == "cuda" else "float32"))
    model = random_llama(**TINY if tiny else LLAMA_8B, device=device, dtype=precision)
    square = torch.randn(2 * [1024 if tiny else 8192], dtype=precision, device=device)
    table = pd.DataFrame({name: measure(model, tokens, square, repeats) for name, tokens in PROMPTS.items()}).T
    print(f"{model.name}, {model.dtype}, on the {'fast' if model.is_fast else 'SLOW'} path; {hardware()}")
    print(table.to_string(float_format="{:.3g}".format))
    hours, share = table["hours"].sum(), (table["share"] * table["hours"]).sum() / table["hours"].sum()
    print(f"Exact tracing reaches {share:.0%} of the matrix rate.")
    print(f"Tracing {EXAMPLES:,} answers of each dataset takes {hours:.3g} hours.")
    if not tiny:
        every = hours * (1 + sum(OTHERS.values()) / LLAMA)
        print(f"With the paper's four other models, scaled by their sizes, that is about {every:.0f} hours.")


if __name__ == "__main__":
    typer.run(main)
