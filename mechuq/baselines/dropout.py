"""MC dropout. Llama-like models have none of their own, so it is put on every attention and MLP output."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.hooks import MEASURES, MODULES, hook_name
from mechuq.hooks.mixing import ensemble_measures
from mechuq.model import Model
from mechuq.model.generation import Prefill

SPANS = ("answer", "query", "prompt")


@torch.no_grad()
def dropout_measures(
    model: Model, start: Prefill, answer: Int[Tensor, " token"], first: int, rate: float, samples: int, seed: int
) -> Float[Tensor, "token 4"]:
    """FLUE's four token measures over teacher-forced passes, with dropout from position `first` on."""
    if not len(answer):
        return torch.zeros(0, len(MEASURES))
    ids, generator = torch.cat([start.ids, answer[:-1]]), torch.Generator().manual_seed(seed)

    def drop(output: Float[Tensor, "sample pos d_model"], hook: object) -> Tensor:
        # Always drawn whole and on the CPU, so that the masks do not depend on the device or on any shortcut.
        kept = torch.rand(samples, len(ids) - first, model.d_model, generator=generator) >= rate
        count = min(output.shape[1], kept.shape[1])
        dropped = output.clone()
        dropped[:, -count:] *= kept[:, -count:].to(output) / (1 - rate)
        return dropped

    hooks = [(hook_name(site, layer), drop) for layer in range(model.n_layers) for site in MODULES]
    states = model.states(ids.expand(samples, -1), hooks, start.past.first(first), last=len(answer))
    step = max(1, model.readout_chunk // samples)
    logits = (one for chunk in states.split(step, dim=1) for one in model.readout(chunk).unbind(1))
    return torch.stack(
        [ensemble_measures(x.log_softmax(-1), token) for x, token in zip(logits, answer, strict=True)]
    ).cpu()
