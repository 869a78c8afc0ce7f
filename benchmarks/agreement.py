"""DUD, FLUE, `patch` and `explain` on the fast path, in bfloat16 and float32, against Hugging Face's own hooks.

It holds one copy of the model at a time, which for SmolLM3-3B in float32 is 13 GB. The hooks try only a few layers.
"""

import gc
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pandas as pd
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import mechuq
from benchmarks.timing import hardware
from mechuq.dud import trace_ids
from mechuq.flue.sampler import measure_tokens
from mechuq.hooks.mixing import Mixer

CLEAN, CORRUPT, RIGHT, WRONG = "Paris is in", "London is in", " France", " England"
# In nats or logits. In bfloat16, `patch` and `explain` compute in float32, and DUD and FLUE do not.
TOLERANCE, ROUNDED_TOLERANCE, ROUNDED = 2e-3, 0.25, ["DUD", "FLUE"]
ORDER = [("mechuq", "float32"), ("Hugging Face", "float32"), ("mechuq", "bfloat16"), ("Hugging Face", "bfloat16")]
TRUTH = "Hugging Face, float32"


class Trial:
    def __init__(self, name):
        encode = partial(AutoTokenizer.from_pretrained(name).encode, add_special_tokens=False)
        self.name, self.clean, self.corrupt = name, torch.tensor(encode(CLEAN)), torch.tensor(encode(CORRUPT))
        self.right, self.wrong = encode(RIGHT)[0], encode(WRONG)[0]

    def plan(self, config):
        depth = config.num_hidden_layers
        self.layers, self.block = sorted({0, depth // 2, depth - 2}), list(range(depth - 3, depth))
        self.heads = [0, config.num_attention_heads - 1]
        generator = torch.Generator().manual_seed(0)
        self.noise = 0.1 * torch.randn(len(self.clean), config.hidden_size, generator=generator)
        self.noise[:-2] = 0  # a prefix to cache

    def by_mechuq(self, dtype):
        model = mechuq.load(self.name, dtype=dtype, chat=False)
        self.plan(model.lens.original_model.config)
        metric = mechuq.metrics.logit_difference(self.right, self.wrong)
        asked = {"answer": RIGHT, "prepend_bos": False}
        with patch("mechuq.engine.through_lens.states", side_effect=AssertionError("A pass took the slow path.")):
            trace = trace_ids(model, self.clean, torch.tensor([self.right]), self.noise)
            sample = mechuq.sample_layers(model, CLEAN, layers=self.block, **asked)
            swept = mechuq.patch(
                model, self.clean, self.corrupt, metric, by="head", layers=self.layers, heads=self.heads
            )
            why = mechuq.explain(model, CLEAN, **asked)
        assert sample.ids.tolist() == why.ids.tolist() == [*self.clean.tolist(), self.right]
        return {
            "DUD": torch.cat([trace.p_clean, trace.p_corrupt, trace.p_restored[:, self.layers].flatten()]).log(),
            "FLUE": torch.cat(list(sample.measures.values())),
            "patch": swept.effects.flatten(),
            "explain": why.heads[self.layers][:, self.heads].flatten(),
        }

    @torch.no_grad()
    def by_hooks(self, dtype):
        source = AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype)
        blocks, kept = source.model.layers, {}
        d_head = blocks[0].self_attn.head_dim

        def logits(ids, after=(), before=()):
            with ExitStack() as stack:
                for module, hook in after:
                    stack.enter_context(module.register_forward_hook(hook))
                for module, hook in before:
                    stack.enter_context(module.register_forward_pre_hook(hook))
                return source(ids[None], use_cache=False, logits_to_keep=1).logits[0, 0].float()

        def keep(module, inputs, output):
            kept[module] = inputs[0] if isinstance(module, torch.nn.Linear) else output

        def set_head(head, value, positions):
            def hook(module, inputs):
                columns = slice(head * d_head, (head + 1) * d_head)
                inputs[0][0, positions, columns] = value[..., columns]

            return hook

        def score(found):
            return found.log_softmax(-1)[self.right]

        def lead(found):
            return found[self.right] - found[self.wrong]

        modules = [getattr(blocks[layer], name) for name in ("self_attn", "mlp") for layer in self.layers]
        outputs = [blocks[layer].self_attn.o_proj for layer in self.layers]
        clean = logits(self.clean, [(one, keep) for one in (*modules, *outputs, *(blocks[i] for i in self.block))])
        noisy = (source.model.embed_tokens, lambda module, inputs, output: output + self.noise.to(output))
        restoring = [[], *([(module, lambda module, inputs, output: kept[module])] for module in modules)]
        cells = [(module, head) for module in outputs for head in self.heads]
        patched = [logits(self.corrupt, before=[(at, set_head(head, kept[at][0], slice(None)))]) for at, head in cells]
        means = {module: kept[module][0, 1:].mean(0) for module in outputs}
        ablated = [logits(self.clean, before=[(at, set_head(head, means[at], -1))]) for at, head in cells]

        states, used = torch.zeros(1, len(blocks), source.config.hidden_size, dtype=dtype), torch.zeros(1, len(blocks))
        for layer in self.block:
            states[0, layer], used[0, layer] = kept[blocks[layer]][0, -1], 1
        mixer = Mixer(lambda resid: source.lm_head(source.model.norm(resid)).float())
        return {
            "DUD": torch.stack([score(clean), *(score(logits(self.clean, [noisy, *own])) for own in restoring)]),
            "FLUE": measure_tokens(mixer, states, used.bool(), torch.tensor([self.right]))[0],
            "patch": torch.stack([*map(lead, patched)]) - lead(logits(self.corrupt)),
            "explain": torch.stack([*map(score, ablated)]) - score(clean),
        }


def differences(found):
    truth = found[TRUTH]
    columns = {key: {part: own[part] - truth[part] for part in own} for key, own in found.items() if key != TRUTH}
    columns = {"largest value": truth} | columns
    return pd.DataFrame({key: {part: x.abs().max().item() for part, x in own.items()} for key, own in columns.items()})


def main(name: str = "HuggingFaceTB/SmolLM3-3B"):
    """NAME is a model with Llama's module names."""
    trial, found = Trial(name), {}
    for label, dtype in ORDER:
        start, key = time.process_time(), f"{label}, {dtype}"
        found[key] = (trial.by_mechuq if label == "mechuq" else trial.by_hooks)(getattr(torch, dtype))
        gc.collect()
        print(f"{key}: {time.process_time() - start:.0f} s of processor time", flush=True)
        if TRUTH in found:
            print(differences(found).to_string(float_format="{:.2g}".format), flush=True)

    print(f"These are the largest differences from {TRUTH}, for {name} on {hardware()}.")
    table = differences(found)
    narrow = table["mechuq, bfloat16"]
    assert table["mechuq, float32"].max() < TOLERANCE
    assert narrow[ROUNDED].max() < ROUNDED_TOLERANCE and narrow.drop(ROUNDED).max() < TOLERANCE


if __name__ == "__main__":
    typer.run(main)
