"""Exact sweeps on GPT-2, beside TransformerLens's `patching` and batched nnsight, and what screening finds."""

from functools import partial

import pandas as pd
import torch
import typer
from transformer_lens import patching
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.circuits import facts, ioi
from benchmarks.timing import hardware, now, side_by_side, with_the_loops_products

GPT2 = "openai-community/gpt2"
TOP = 20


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
    answers = torch.tensor([asked.metric.target(model, index, prompts).ids for index in range(prompts)], device=model.device)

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


def main(data: str, parts: list[str] = ["speed", "screening"], prompts: list[int] = [1, 4], repeats: int = 3):  # noqa: B006
    """DATA is a folder with ioi/ioi_templates.json and known_1000/known_1000.json."""
    model = mechuq.load(GPT2)
    print(hardware())
    for count in prompts if "speed" in parts else ():
        speed(model, data, count, repeats)
    if "screening" in parts:
        screening(model, data, prompts=2)


if __name__ == "__main__":
    typer.run(main)
