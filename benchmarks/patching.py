"""Sweeps of cells and of paths on GPT-2, beside TransformerLens and batched nnsight, and what screening finds."""

from functools import partial
from itertools import product
from time import process_time

import pandas as pd
import torch
import typer
from transformer_lens import patching
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.circuits import facts, ioi
from benchmarks.timing import hardware, now, side_by_side, with_the_loops_products
from mechuq.engine.projection import MKL_IS_SLOW
from mechuq.hooks import hook_name, record
from mechuq.model import lens as lenses

GPT2 = "openai-community/gpt2"
TOP = 20
NAME_MOVERS, S_INHIBITION = [(9, 9), (9, 6), (10, 0)], [(7, 3), (7, 9), (8, 6), (8, 10)]
PATHS = {
    "the logits": "logits",
    "name movers' queries": [("q", *head) for head in NAME_MOVERS],
    "S-inhibition values": [("v", *head) for head in S_INHIBITION],
}


class WithNnsight:
    """All the cells of a layer in one batch, with fused attention and only the last position's logits."""

    def __init__(self, clean, corrupt, metric):
        from nnsight import NNsight

        inner = AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="sdpa").to(clean.device)
        self.model, self.clean, self.corrupt, self.metric = NNsight(inner), clean, corrupt, metric

    def __call__(self, by):
        blocks, heads = self.model.transformer.h, self.model.config.n_head
        count, saved, found = heads if by == "head" else self.clean.shape[1], [], []

        def site(block):
            return block.attn.c_proj.input.unflatten(-1, (heads, -1)).transpose(1, 2) if by == "head" else block.input

        with self.model.trace(self.clean, logits_to_keep=1):
            for block in blocks:
                saved.append(site(block).clone())
        for block, clean in zip(blocks, saved, strict=True):
            with self.model.trace(self.corrupt.repeat(count, 1), logits_to_keep=1):
                for cell, rows in enumerate(site(block).unflatten(0, (count, -1))):
                    rows[:, cell] = clean[:, cell]
                found.append(self.model.lm_head.output)
        return torch.tensor([[self.metric(rows) for rows in logits.unflatten(0, (count, -1))] for logits in found])


@torch.no_grad()
def speed(model, data, prompts, repeats):
    """All get the same ids. The corrupted prompts differ from their third token on, so few cells can be skipped."""
    asked, encode = ioi(data, prompts, template=0), model.tokenizer.encode
    clean = torch.tensor([encode(one.prompt) for one in asked.clean], device=model.device)
    corrupt = torch.tensor([encode(text) for text in asked.corrupt], device=model.device)
    answers = torch.tensor(
        [asked.metric.target(model, index, prompts).ids for index in range(prompts)], device=model.device
    )

    def metric(logits):
        return -logits[:, -1].gather(1, answers).diff().mean()

    def with_the_lens(sweep):
        return sweep(model.lens, corrupt, model.lens.run_with_cache(clean)[1], metric).cpu()

    def ours(site, by):
        return mechuq.patch(model, clean, corrupt, asked.metric, sites=[site], by=by).restored[0]

    nnsight = WithNnsight(clean, corrupt, metric)
    sweeps = {"position": ("resid_pre", patching.get_act_patch_resid_pre)}
    sweeps["head"] = ("z", patching.get_act_patch_attn_head_out_all_pos)
    for by, (site, sweep) in sweeps.items():
        contenders = {
            "TransformerLens": partial(with_the_lens, sweep),
            "nnsight": partial(nnsight, by),
            "mechuq": partial(ours, site, by),
            "mechuq, MKL": with_the_loops_products(partial(ours, site, by)),
        }
        found = {}
        kept = {
            name: lambda name=name, run=run, found=found: found.update({name: run()})
            for name, run in contenders.items()
        }
        seconds = side_by_side(kept, repeats)
        table = pd.DataFrame(
            {"seconds": seconds.median(), "times faster": seconds.rdiv(seconds["TransformerLens"], axis=0).median()}
        )
        gap = max((one - found["mechuq"]).abs().max() for one in found.values())
        print(f"{prompts} prompts, by {by}; they differ by at most {gap:.0e}\n{table.round(2)}", flush=True)


def paths_with_the_lens(lens, clean, corrupt, to, through_mlps, heads):
    """The usual loop of hooks, over a batch of prompts. It skips heads after the receivers, and unembeds one position.

    Wang et al.'s paths take two passes a head, and one to the logits. A direct path takes one, with split inputs.
    """
    receivers = [] if to == "logits" else to
    layers, final = range(lens.cfg.n_layers), hook_name("resid_post", lens.cfg.n_layers - 1)
    before, after = (
        lens.run_with_cache(ids, names_filter=lambda name: "hook_z" in name)[1] for ids in (clean, corrupt)
    )

    def run(hooks):
        return lenses.readout(lens, lenses.final_states(lens, clean, hooks)[:, -1:])

    def put(activation, hook, value, head):
        activation = activation.clone()
        activation[:, :, head] = value[:, :, head]
        return activation

    def add(resid, hook, change, head):
        resid = resid.clone()
        resid[:, :, head] += change
        return resid

    def wang(layer, head):
        z, seen = hook_name("z", layer), {}
        hooks = [(name, lambda x, hook, name=name: before[name]) for name in (hook_name("z", at) for at in layers)]
        hooks.append((z, partial(put, value=after[z], head=head)))
        if not receivers:
            return run(hooks)
        hooks += [hook for site, at, _ in receivers for hook in record(seen, [at], [site])]
        lenses.final_states(lens, clean, hooks)
        names = [(hook_name(site, at), one) for site, at, one in receivers]
        return run([(name, partial(put, value=seen[name], head=one)) for name, one in names])

    def direct(layer, head):
        z = hook_name("z", layer)
        change = (after[z] - before[z])[:, :, head] @ outputs[layer, head]
        inputs = [(hook_name(f"{site}_input", at), one) for site, at, one in receivers if at > layer]
        return run(
            [(name, partial(add, change=change, head=one)) for name, one in inputs]
            or [(final, lambda x, hook: x + change)]
        )

    outputs, senders = lens.W_O, range(max((at for _, at, _ in receivers), default=len(layers)))
    lens.set_use_split_qkv_input(bool(receivers) and not through_mlps)
    try:
        return [[(wang if through_mlps else direct)(at, head) for head in heads] for at in senders]
    finally:
        lens.set_use_split_qkv_input(False)


@torch.no_grad()
def paths(model, data, prompts, repeats, ends, every):
    """From all heads, in processor time. The loops take `every` so many heads, which cost alike, and are scaled up."""
    some = range(0, model.lens.cfg.n_heads, every)
    asked, encode = ioi(data, prompts, template=0), model.tokenizer.encode
    clean = torch.tensor([encode(one.prompt) for one in asked.clean], device=model.device)
    corrupt = torch.tensor([encode(text) for text in asked.corrupt], device=model.device)
    targets = [asked.metric.target(model, index, prompts).ids for index in range(prompts)]
    answers = torch.tensor(targets, device=model.device)

    def ours(to, through_mlps, **more):
        options = {"to": to, "through_mlps": through_mlps, "direction": "corrupt", **more}
        return mechuq.patch(model, clean, corrupt, asked.metric, by="head", **options).restored[0]

    def theirs(*path):
        logits = paths_with_the_lens(model.lens, clean, corrupt, *path, some)
        return torch.tensor([[-one[:, -1].gather(1, answers).diff().mean() for one in layer] for layer in logits])

    contenders = {"mechuq": ours, "TransformerLens": theirs}
    if MKL_IS_SLOW:
        contenders["mechuq, MKL"] = lambda *path: with_the_loops_products(partial(ours, *path))()
    if prompts == 1:  # it takes one prompt at a time
        contenders["reference"] = partial(ours, method="reference", heads=some)
    for end, through_mlps in product(ends, (False, True)):
        found, seconds = {}, {name: [] for name in contenders}
        for _, (name, run) in product(range(repeats), contenders.items()):
            start = process_time()
            found[name] = run(PATHS[end], through_mlps)
            seconds[name].append((process_time() - start) * model.lens.cfg.n_heads / found[name].shape[1])
        gap = max((one - found["mechuq"][:, some]).abs().max() for name, one in found.items() if "mechuq" not in name)
        times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in pd.DataFrame(seconds).median().items())
        way = "through MLPs" if through_mlps else "directly"
        print(f"{prompts} prompts, {way} to {end}: {times}; they differ by at most {gap:.0e}", flush=True)


def screening(model, data, prompts):
    sweeps = {
        "IOI, heads by position": (ioi(data, prompts, template=0), {"by": "head_position"}, False),
        "IOI, neurons": (ioi(data, prompts), {"by": "neuron", "layers": [8, 9], "positions": -1}, True),
        "Facts, heads by position": (
            facts(model, data, prompts),
            {"by": "head_position", "sites": ["z", "v", "k"]},
            True,
        ),
        "Facts, neurons": (facts(model, data, prompts), {"by": "neuron", "layers": [2], "positions": "subject"}, True),
    }
    for name, (asked, options, by_spans) in sweeps.items():
        asked = asked if by_spans else asked._replace(clean=[one.prompt for one in asked.clean])
        found, seconds = {}, {}
        for method in ("exact", "screened", "gradient"):
            start = now()
            found[method] = mechuq.patch(model, *asked, method=method, prepend_bos=False, **options)
            seconds[method] = now() - start
        top = {
            way: set(one.effects.flatten().nan_to_num().abs().topk(TOP).indices.tolist()) for way, one in found.items()
        }
        print(
            f"{name}: {found['exact'].effects.numel():,} cells in {seconds['exact']:.0f} s. Screening finds "
            f"{len(top['exact'] & top['screened'])} of the {TOP} largest in "
            f"{seconds['screened'] / seconds['exact']:.2f} "
            f"of that time, and one gradient {len(top['exact'] & top['gradient'])}. "
            f"{found['screened'].screening}",
            flush=True,
        )


def main(
    data: str,
    parts: list[str] = ["speed", "paths", "screening"],  # noqa: B006
    prompts: list[int] = [1, 4],  # noqa: B006
    ends: list[str] = [*PATHS],  # noqa: B006
    repeats: int = 3,
    every: int = 1,
):
    """DATA is a folder with ioi/ioi_templates.json and known_1000/known_1000.json."""
    model = mechuq.load(GPT2)
    print(hardware())
    for count in prompts if "speed" in parts else ():
        speed(model, data, count, repeats)
    for count in prompts if "paths" in parts else ():
        paths(model, data, count, repeats, ends, every)
    if "screening" in parts:
        screening(model, data, prompts=2)


if __name__ == "__main__":
    typer.run(main)
