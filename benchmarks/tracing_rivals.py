"""What one would do without mechuq, and the exact tracer where it has less to gain. It needs the benchmarks extra."""

import copy
from functools import partial

import pandas as pd
import torch
import typer
from nnsight import NNsight
from transformer_lens.patching import generic_activation_patch
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.timing import SMALL, against_the_loop, hardware
from benchmarks.workload import NOISED, SHARED, Workload
from mechuq import hooks
from mechuq.engine import projection


def lens_utility(work, layers):
    """TransformerLens's own utility, on the MLP of some layers. It gives one number for each."""
    lens, names = work.model.lens, [hooks.hook_name("mlp_out", layer) for layer in layers]
    _, clean = lens.run_with_cache(work.batch, names_filter=names)
    with lens.hooks(fwd_hooks=hooks.noise(work.noise)):
        return generic_activation_patch(
            lens,
            work.batch,
            clean,
            lambda logits: work.log_probs(logits).mean(),
            lambda activation, index, source: source,
            "mlp_out",
            index_df=pd.DataFrame({"layer": layers}),
        ).cpu()


class WithNnsight:
    """Restorations in batches, with fused attention and only the answer's logits, and perhaps a cached prefix."""

    def __init__(self, work, cached):
        inner = AutoModelForCausalLM.from_pretrained(
            work.model.name, dtype=work.model.dtype, attn_implementation="sdpa"
        )
        self.work, self.model = work, NNsight(inner.to(work.model.device))
        self.start = work.shared if cached else 0
        self.prefix = inner.model(work.batch[:, : self.start], use_cache=True).past_key_values if cached else None
        clean = self.clean = []
        with self.model.trace(**self.inputs(1)):
            for layer in self.model.model.layers:
                clean.append((layer.self_attn.output[0], layer.mlp.output))

    def inputs(self, rows):
        if cache := copy.deepcopy(self.prefix):
            cache.batch_repeat_interleave(rows)
        ids, last = self.work.batch[:, self.start :].expand(rows, -1), len(self.work.answer)
        return {"input_ids": ids, "past_key_values": cache, "use_cache": bool(cache), "logits_to_keep": last}

    def __call__(self, layers):
        noise, kept = self.work.noise[self.start :].to(self.clean[0][0]), []
        with self.model.trace(**self.inputs(2 * len(layers))):
            self.model.model.embed_tokens.output[:, : len(noise)] += noise
            for index, layer in enumerate(layers):
                self.model.model.layers[layer].self_attn.output[0][2 * index] = self.clean[layer][0][0]
                self.model.model.layers[layer].mlp.output[2 * index + 1] = self.clean[layer][1][0]
            kept.append(self.model.lm_head.output)
        return self.work.log_probs(kept[0])[1::2].mean(-1)


@torch.no_grad()
def main(name: str = SMALL, dtype: str | None = None, rows: int = 6, repeats: int = 3):
    """The rivals do ROWS of the 2L + 2 passes, each of which costs them the same, and their time is scaled up."""
    projection.MKL_IS_SLOW = False  # so that all multiply with the same library
    model = mechuq.load(name, dtype=dtype)
    work, paper = Workload(model), Workload(model, shared=0, noised=SHARED + NOISED)
    layers = torch.linspace(1, model.n_layers - 2, rows // 2).long().tolist()

    def through_the_bridge():
        model.fast = False
        trace = work.alone()
        model.fast = model.shortcuts.fast
        return trace

    rivals = {
        "TransformerLens's generic_activation_patch": (partial(lens_utility, work, layers), len(layers) + 1),
        "nnsight, batched": (partial(WithNnsight(work, cached=False), layers), 2 * len(layers)),
        "nnsight, batched, with a cached prefix": (partial(WithNnsight(work, cached=True), layers), 2 * len(layers)),
    }
    ours = {"dud, alone": work.alone, "dud, through the bridge": through_the_bridge}
    found = {}
    contenders = {label: run for label, (run, _) in rivals.items()} | ours | {"dud, paper preset": paper.alone}
    kept = {label: lambda label=label, run=run: found.update({label: run()}) for label, run in contenders.items()}
    _, table = against_the_loop(work, kept, repeats, {label: work.passes / done for label, (_, done) in rivals.items()})

    found |= {label: found[label].p_restored[1, layers].log().mean(-1) for label in ours}
    gap = max((found[label] - found["dud, alone"]).abs().max() for label in [*rivals, *ours])
    print(f"{name}, {model.dtype}, {hardware()}\n{table.to_string()}")
    print(f"Their restored log-probabilities differ by at most {gap:.0e}.")


if __name__ == "__main__":
    typer.run(main)
