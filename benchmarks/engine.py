"""The batched engine beside the last commit without it, and beside Hugging Face's `generate`.

The two commits take turns, so that a busy machine slows both alike. Set OMP_NUM_THREADS=1 for the figures on one core.
"""

from functools import partial
from statistics import median

import typer

from benchmarks.release import ROOT, UNBATCHED, checkout, process_with

SMALL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SINGLE_PASS = ["perplexity", "linear_probe"]
PARTS = ["single-pass", "launches", "exact", "memory"]
COUNT, FEW = 128, 16


def single_pass(old, new, data, repeats, names):
    for name in names:
        rounds = [[side("run", name, data, COUNT, SINGLE_PASS) for side in (old, new)] for _ in range(repeats)]
        (then, now), (_, prompts, answers) = (median(r[side][0] for r in rounds) for side in (0, 1)), rounds[0][1]
        rate = new("matrix_rate", name)
        floors = [new("floor_operations", name, *found[1:]) / rate for found in rounds[0]]
        by_size = {size: new("generate", name, prompts, size) for size in (8, 32, 128)}
        best = min(by_size, key=by_size.get)
        print(
            f"{name}: {sum(map(len, answers)) / COUNT:.1f} tokens an answer; the floor is {floors[1]:.1f} s at "
            f"{rate / 1e9:.0f} GFLOPS. Before {then:.1f} s ({then / floors[0]:.2f} floors), now {now:.1f} s "
            f"({now / floors[1]:.2f}). generate takes {by_size[best]:.1f} s at its best batch size, {best}."
        )


def launches(old, new, data, names):
    """What a tracer adds to an answer, and all of the old engine's count, repeat with every few examples."""
    for name in names:
        plain = {side: side("launches", name, data, FEW, SINGLE_PASS) for side in (old, new)}
        whole = {old: plain[old], new: new("launches", name, data, COUNT, SINGLE_PASS)}
        for tracer in ([], ["dud_gradient"], ["dud"]):
            then, now = (
                whole[side] + side("launches", name, data, FEW, SINGLE_PASS + tracer) - plain[side]
                if tracer
                else whole[side]
                for side in (old, new)
            )
            print(f"{name} {tracer}: {then:,.0f} operations an answer before, now {now:,.0f} ({now / then:.3f}).")


def exact(old, new, repeats):
    for name, restore in ((SMALL, "all"), (SMALL, "answer"), (GPT2, "all"), ("gemma2", "all")):
        works = (
            partial(old, "trace", name, restore),
            partial(new, "trace", name, restore),
            partial(new, "plain_loop", name),
        )
        rounds = [[work() for work in works] for _ in range(repeats)]
        print(
            f"{name}, restore={restore}: {median(now for _, now, _ in rounds):.2f} s, which is "
            f"{median(then / now for then, now, _ in rounds):.2f} times as fast as before, and "
            f"{median(loop / now for _, now, loop in rounds):.1f} times as fast as the plain loop."
        )


def main(data: str, parts: list[str] = PARTS, names: list[str] | None = None, repeats: int = 3):
    """DATA is a file of questions, such as TriviaQA's. NAMES are models, or shapes such as 8b, which needs a GPU."""
    module = "benchmarks.engine_jobs"
    with checkout(UNBATCHED) as before, process_with(before, module) as old, process_with(ROOT, module) as new:
        if "single-pass" in parts:
            single_pass(old, new, data, repeats, names or [SMALL, GPT2])
        if "launches" in parts:
            launches(old, new, data, names or [SMALL, "narrow-llama", "narrow-gemma2"])
        if "exact" in parts:
            exact(old, new, repeats)
        if "memory" in parts:
            then, now = (side("gradient_megabytes", "large-vocabulary", 2000) for side in (old, new))
            print(f"dud_gradient on 2,000 answer tokens: {then:,.0f} MB of tensors before, now {now:,.0f}.")


if __name__ == "__main__":
    typer.run(main)
