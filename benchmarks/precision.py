"""How many exact effects by head have the wrong sign in 16 bits, and what computing them in float32 costs.

The reference is the checkpoint loaded in float32. SmolLM2's is bfloat16, so in that dtype the weights are the same.
"""

import time
from functools import partial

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


def patch(model, clean, corrupt, right, wrong, **options):
    return mechuq.patch(model, clean, corrupt, metrics.logit_difference(right, wrong), by="head", **options).effects


def explain(model, question, answer, **options):
    return mechuq.explain(model, question, answer=answer, token=0, **options).heads


def main(model: str = SMALL, dtypes: str = "bfloat16,float16"):
    """The memory is that of the first sweep, which is run again under the profiler."""
    print(hardware())
    references = {}
    for dtype in ["float32", *dtypes.split(",")]:
        loaded = mechuq.load(model, dtype=dtype)
        clock = time.process_time if loaded.device.type == "cpu" else now  # other work on the machine does not count
        for float32 in (True,) if dtype == "float32" else (True, False):
            for call, cases in {patch: PAIRS, explain: ANSWERS}.items():
                jobs, start = [partial(call, loaded, *case, float32=float32) for case in cases], clock()
                effects = torch.cat([job().flatten() for job in jobs])
                seconds, reference = clock() - start, references.setdefault(call, effects)
                print(
                    f"{call.__name__:8}{dtype:9}{float32=!s:6}{len(effects)} effects,",
                    f"{(effects * reference < 0).float().mean():.1%} of the wrong sign,",
                    f"{((effects == 0) & (reference != 0)).float().mean():.1%} rounded to 0,",
                    f"off by up to {(effects - reference).abs().max():.1g}, {seconds:.1f} s",
                    f"and {peak_megabytes(jobs[0]):.0f} MB beside the weights" if call is patch else "",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
