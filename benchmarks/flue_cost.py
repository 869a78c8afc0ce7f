"""What FLUE adds to generation: time against the same generation without it and Hugging Face's, and memory."""

import pandas as pd
import torch
import typer
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.timing import LARGER, SMALL, hardware, peak_megabytes, side_by_side
from mechuq import hooks
from mechuq.engine import greedy, prefill, projection
from mechuq.model.prompts import Prompt, Prompter

CONTEXT = (
    "The harbour town kept a lighthouse on its northern point. Its first keeper was a former cook, who wrote down "
    "the weather each morning and the name of every ship that passed. After a storm broke the lamp, the town "
    "replaced oil with gas, and later with electricity. The keeper's notebooks now lie in the town library, where "
    "they are used to study how the climate of the coast has changed."
)
CHAT = [{"role": "user", "content": f"{CONTEXT}\nRetell this story at length."}]
BLOCK = 8


@torch.no_grad()
def time_ratios(name, tokens, repeats):
    model, decoding = mechuq.load(name), mechuq.Decoding(tokens, multiline=True)
    source = AutoModelForCausalLM.from_pretrained(name, dtype=model.dtype).to(model.device)
    ids = Prompter(model.text).chat_ids(CHAT)
    batch, layers = ids[None].to(model.device), range(model.n_layers - 1 - BLOCK, model.n_layers - 1)

    def with_flue():
        assert len(mechuq.sample_layers(model, CHAT, layers=layers, decoding=decoding).tokens) == tokens

    def hugging_face(generator=source):
        return generator.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=tokens, do_sample=False)

    def hook_in_the_bridge():
        mix = hooks.mix_layers(model.readout, layers)
        with model.lens.hooks(fwd_hooks=mix):
            written = hugging_face(model.lens.original_model)
        mix.measures(written[:, len(ids) :])

    contenders = {
        "with": with_flue,
        "without": lambda: greedy(model, prefill(model, [Prompt(ids)]), decoding),
        "hugging face": hugging_face,
        "hook": hook_in_the_bridge,
        "no hook": lambda: hugging_face(model.lens.original_model),
    }
    seconds = side_by_side(contenders, repeats)
    pairs = {
        "sample_layers / the same without FLUE": ("with", "without"),
        "sample_layers / Hugging Face": ("with", "hugging face"),
        "hook in the bridge's generate / no hook": ("hook", "no hook"),
        "hook in the bridge's generate / Hugging Face": ("hook", "hugging face"),
    }
    ratios = pd.DataFrame({label: seconds[top] / seconds[bottom] for label, (top, bottom) in pairs.items()})
    print(f"\n{name}: {len(ids)} prompt tokens, {tokens} new ones in {seconds['without'].median():.1f} s without FLUE")
    print(ratios.agg(["median", "min", "max"]).T.round(2).to_string())
    return model


def mixing_megabytes(model, tokens):
    """The most memory that tensors take while the measures of an answer are computed."""
    states, ids = torch.randn(tokens, BLOCK, model.d_model).to(model.device, model.dtype), torch.zeros(tokens).long()
    return peak_megabytes(lambda: hooks.Mixer(model.readout).measure(states, range(BLOCK), ids))


def main(names: list[str] = [SMALL, LARGER], tokens: int = 32, repeats: int = 5):  # noqa: B006 (typer reads it)
    projection.MKL_IS_SLOW = False  # so that all multiply with the same library
    print(f"{hardware()}; a block of {BLOCK} layers, 10 samples")
    for name in names:
        model = time_ratios(name, tokens, repeats)
        if name == names[0]:
            print(
                "Peak memory of the mixing:",
                ", ".join(f"{mixing_megabytes(model, n):.0f} MB at {n} tokens" for n in (32, 256)),
            )


if __name__ == "__main__":
    typer.run(main)
