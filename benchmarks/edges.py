"""Circuits on GPT-2: the time and memory of edge scores beside the peers', and faithfulness on held-out IOI prompts.

`speed` takes TransformerLens's `attribution_patch` under version 4, and auto-circuit, which needs a
HookedTransformer, under version 3: `pip install --no-deps auto-circuit`.
"""

import sys
import time
from functools import partial
from importlib import import_module
from importlib.metadata import version
from unittest.mock import MagicMock

import pandas as pd
import torch
import transformer_lens
import typer

import mechuq
from benchmarks.circuits import ioi
from benchmarks.timing import hardware, peak_megabytes

GPT2 = "openai-community/gpt2"
# The held-out prompts have none of the names on which edges are scored.
SEEN, HELD_OUT = slice(0, None, 2), slice(1, None, 2)
app = typer.Typer()


def with_the_lens(model, clean, corrupt, answers):
    """Its metric is one for all prompts, so it gets one pair a call, as it would take them anyway."""
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    def name(node):
        return node.kind, node.layer, node.head

    def work():
        config, sums = EdgeAttributionConfig(granularity="edge"), {}
        seconds = 0
        for one, other, (right, wrong) in zip(clean, corrupt, answers, strict=True):
            start = time.process_time()
            metric = partial(lambda x, a, b: x[0, -1, a] - x[0, -1, b], a=right, b=wrong)
            scores = attribution_patch(model.lens, one[None], other[None], metric, config).edge_scores
            seconds += time.process_time() - start
            for (sender, receiver), score in scores.items():  # it has an edge for each position
                sums[name(sender), name(receiver)] = sums.get((name(sender), name(receiver)), 0) + score / len(clean)
        return seconds, torch.tensor([*sums.values()])

    return work


def auto_circuit_model():
    """It is written for TransformerLens 2, and imports packages that edge scores do not use."""
    caches = import_module("transformer_lens.cache.key_value_cache")
    caches.HookedTransformerKeyValueCache = caches.TransformerLensKeyValueCache
    transformer_lens.HookedTransformerKeyValueCache = caches.TransformerLensKeyValueCache
    sys.modules["transformer_lens.past_key_value_caching"] = caches
    unused = ["blobfile", "tracr", "tracr.compiler", "tracr.compiler.assemble", "tracr.compiler.lib", "tracr.rasp"]
    sys.modules.update({name: MagicMock() for name in unused})
    from auto_circuit.utils.graph_utils import patchable_model

    lens = hooked_gpt2().requires_grad_(False)
    lens.cfg.use_attn_result = lens.cfg.use_split_qkv_input = lens.cfg.use_hook_mlp_in = True
    return patchable_model(lens, factorized=True, slice_output="last_seq", separate_qkv=True, device=lens.cfg.device)


def hooked_gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    inner, tokenizer = AutoModelForCausalLM.from_pretrained(GPT2), AutoTokenizer.from_pretrained(GPT2)
    return transformer_lens.HookedTransformer.from_pretrained("gpt2", hf_model=inner, tokenizer=tokenizer).eval()


def with_auto_circuit(patchable, clean, corrupt, answers, batch):
    """It takes its gradient at what it calls clean, so the two prompts change places."""
    from auto_circuit.data import PromptDataLoader, PromptDataset
    from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores

    prompts = PromptDataset(corrupt, clean, [*answers[:, :1]], [*answers[:, 1:]])
    loader = PromptDataLoader(prompts, seq_len=None, diverge_idx=0, batch_size=batch)

    def work():
        start = time.process_time()
        scores = mask_gradient_prune_scores(patchable, loader, None, "logit", "avg_diff", mask_val=0.0)
        seconds = time.process_time() - start
        return seconds, -torch.cat([own.flatten() for own in scores.values()]) / len(loader)

    return work


def with_mechuq(model, clean, corrupt, metric):
    start = time.process_time()
    scores = mechuq.circuit(model, clean, corrupt, metric, steps=1).scores
    return time.process_time() - start, scores[scores.isfinite()]


@app.command()
def speed(data: str, prompts: int = 16, batches: list[int] = [1, 2, 4], repeats: int = 2):  # noqa: B006
    """At one step. All get the same ids, from the first name on, so that the two prompts of a pair share no token."""
    model, asked = mechuq.load(GPT2), ioi(data, prompts, template=0)
    texts = [one.prompt for one in asked.clean], asked.corrupt, ioi(data, prompts, template=0, flip=True).corrupt
    clean, corrupt, flipped = (torch.tensor([*map(model.tokenizer.encode, x)])[:, 2:].to(model.device) for x in texts)
    answers = torch.tensor([asked.metric.target(model, at, prompts).ids for at in range(prompts)]).to(model.device)
    contenders = {"mechuq": partial(with_mechuq, model, clean, corrupt, asked.metric)}
    if version("transformer-lens").startswith("3."):
        peer = partial(with_auto_circuit, auto_circuit_model(), clean, corrupt, answers)
        contenders |= {f"auto-circuit, {batch} a batch": peer(batch) for batch in batches}
    else:
        contenders["TransformerLens"] = with_the_lens(model, clean, corrupt, answers)
    compared = list(contenders)
    contenders["mechuq, MIB's pairs"] = partial(with_mechuq, model, clean, flipped, asked.metric)
    rounds = [{name: work() for name, work in contenders.items()} for _ in range(repeats)]
    seconds = pd.DataFrame([{name: found[0] for name, found in one.items()} for one in rounds])
    ranked = {name: rounds[0][name][1].cpu().sort().values for name in compared}
    table = {"seconds": seconds.median(), "times as long": seconds.div(seconds["mechuq"], axis=0).median()}
    table["sorted scores differ by"] = {name: float((x - ranked["mechuq"]).abs().max()) for name, x in ranked.items()}
    print(f"{hardware()}: {prompts} prompts of {clean.shape[1]} tokens\n{seconds.round(1)}\n{pd.DataFrame(table)}")


@app.command()
def memory(data: str, prompts: list[int] = [32, 96]):  # noqa: B006
    """The peak of tensors, beyond the weights."""
    model = mechuq.load(GPT2)
    for count in prompts:
        peak = peak_megabytes(partial(mechuq.circuit, model, *ioi(data, count, template=0, flip=True)))
        print(f"{count} prompts: {peak:.0f} MB", flush=True)


@app.command()
def faithfulness(data: str, scored: int = 100, held_out: int = 120, random: int = 1):
    """With MIB's corruption, metric and sizes."""
    model = mechuq.load(GPT2)
    found = mechuq.circuit(model, *ioi(data, scored, seed=0, flip=True, names=SEEN))
    print(found.top(20), flush=True)
    curve = found.on(model, *ioi(data, held_out, seed=2, flip=True, names=HELD_OUT)).curve(random=random)
    print(f"{curve}\nThe logit difference is {curve.full:.2f} clean, and {curve.empty:.2f} corrupted.")


if __name__ == "__main__":
    app()
