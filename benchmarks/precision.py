"""How many exact effects by head have the wrong sign in 16 bits, and what computing them in float32 costs.

The reference is the checkpoint loaded in float32. SmolLM2's is bfloat16, so in that dtype the weights are the same.
"""

import time

import pandas as pd
import torch
import typer

import mechuq
from benchmarks.timing import SMALL, hardware, now, peak_megabytes
from mechuq import metrics

PAIRS = [
    ("The capital of Spain is", "The capital of Italy is", " Madrid", " Rome"),
    ("When Anna and Tom left, Tom gave the key to", "When Anna and Tom left, Anna gave the key to", " Anna", " Tom"),
    ("The opposite of hot is", "The opposite of wet is", " cold", " dry"),
]
ANSWERS = [("Who wrote Hamlet?", "Shakespeare"), ("Which planet is the largest?", "Saturn")]


def patched(model, **options):
    return [
        mechuq.patch(model, clean, corrupt, metrics.logit_difference(right, wrong), by="head", **options).effects
        for clean, corrupt, right, wrong in PAIRS
    ]


def explained(model, **options):
    return [mechuq.explain(model, question, answer=answer, token=0, **options).heads for question, answer in ANSWERS]


def measured(work, model, **options):
    """On a CPU the seconds are the processor's, so that other work on the machine does not count."""
    clock = time.process_time if model.device.type == "cpu" else now
    start = clock()
    effects = torch.cat([one.flatten() for one in work(model, **options)])
    return effects, clock() - start


def main(model: str = SMALL, dtypes: str = "bfloat16,float16", memory: bool = False):
    print(hardware())
    rows, wide = [], mechuq.load(model, dtype="float32")
    references = {work: measured(work, wide) for work in (patched, explained)}
    settings = [(wide, {})] + [
        (narrow, {"float32": float32})
        for narrow in (mechuq.load(model, dtype=dtype) for dtype in dtypes.split(","))
        for float32 in (False, True)
    ]
    for loaded, options in settings:
        for work, reference in references.items():
            effects, seconds = reference if loaded is wide else measured(work, loaded, **options)
            row = {"call": work.__name__, "weights": loaded.dtype, **options, "effects": len(effects)}
            row["wrong sign, %"] = 100 * (effects.sign() != reference[0].sign()).float().mean().item()
            row["opposite sign, %"] = 100 * (effects * reference[0] < 0).float().mean().item()
            row |= {"largest error": (effects - reference[0]).abs().max().item(), "seconds": seconds}
            if memory:
                row["MB beside the weights"] = peak_megabytes(lambda: work(loaded, **options))  # noqa: B023
            rows.append(row)
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))


if __name__ == "__main__":
    typer.run(main)
