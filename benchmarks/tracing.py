"""The tracers against the plain loop, on the shape of a three-shot SQuAD example whose prefix is already cached."""

from functools import partial

import pandas as pd
import torch
import typer

import mechuq
from benchmarks.timing import SMALL, hardware, side_by_side
from mechuq import hooks
from mechuq.dud import trace_ids
from mechuq.model import PrefixCache


@torch.no_grad()
def main(name: str = SMALL, shared: int = 415, noised: int = 125, answer: int = 6, repeats: int = 3):
    model, generator = mechuq.load(name), torch.Generator().manual_seed(0)
    ids = torch.randint(100, model.lens.cfg.d_vocab, (shared + noised + answer,), generator=generator)
    noise = mechuq.Noise().draw(model, torch.arange(shared + noised) >= shared)[0]
    prefix, clean = PrefixCache(model), {}
    prefix.past(ids[:shared])
    model.lens.run_with_hooks(ids[None].to(model.device), fwd_hooks=hooks.record(clean, [0]))
    traces = {}

    def one_plain_pass():
        restoring = hooks.noise(noise) + hooks.restore(clean, 0, "mlp_out")
        model.lens.run_with_hooks(ids[None].to(model.device), fwd_hooks=restoring)

    def tracer(label, fused=True, **options):
        model.fused = fused and model.shortcuts.fused
        traces[label] = trace_ids(model, ids[:-answer], ids[-answer:], noise, prefix=prefix, **options)

    options = {
        "exact": {},
        "exact, through TransformerLens alone": {"fused": False},
        'exact, restore="answer"': {"restore": "answer"},
        "gradient": {"method": "gradient"},
    }
    contenders = {label: partial(tracer, label, **chosen) for label, chosen in options.items()}
    contenders["gradient"]()  # warms up
    # The loop is 2L + 2 equal passes. One is timed before and one after the tracers, in every round.
    seconds = side_by_side({"before": one_plain_pass, **contenders, "after": one_plain_pass}, repeats)
    seconds.insert(0, "plain loop", (seconds.pop("before") + seconds.pop("after")) * (model.n_layers + 1))
    ratios = seconds.rdiv(seconds["plain loop"], axis=0)
    table = pd.DataFrame(
        {"seconds": seconds.median(), "times faster": ratios.median(), "least": ratios.min(), "most": ratios.max()}
    )
    first, second, *_ = (trace.p_restored for trace in map(traces.get, options))
    print(f"{name}, {model.dtype}, {hardware()}\n{table.round(1).to_string()}")
    print(f"The two exact paths differ by at most {(first.log() - second.log()).abs().max():.0e} in log-probability.")


if __name__ == "__main__":
    typer.run(main)
