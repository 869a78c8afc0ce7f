"""DUD (Decoupled Update Dynamics) as its paper gives it, in plain TransformerLens hooks.

Each layer adds two updates to the residual stream, one from attention and one from the MLP (equation 1). DUD asks how
much of an answer's probability each of them carries. The answer is teacher-forced in three kinds of run:

1. The clean run, whose attention and MLP outputs are kept.
2. The corrupted run, with Gaussian noise on the prompt's embeddings.
3. For each layer and module, the corrupted run with that one output put back to its clean value.

The paper's figures look like those of the other direction, "corrupt", in which the third run is the clean one with
that output taken from the corrupted run.

`mechuq.trace` gives the same numbers much faster, and `method="reference"` runs this page. The scores of attention and
then of the MLPs are the features of DUD's probe (equation 5), which is the method `dud` of a run.
"""

from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import hooks
from mechuq.errors import require_choice

DIRECTIONS = ("restore", "corrupt")
SMALLEST_EFFECT = 0.01


class Runs(NamedTuple):
    """The log-probability of each answer token. Module 0 is attention, and 1 the MLP."""

    clean: Float[Tensor, " token"]
    corrupt: Float[Tensor, " token"]
    restored: Float[Tensor, "module layer token"]


@torch.no_grad()
def three_runs(
    lens: Any,
    prompt: Int[Tensor, " pos"],
    answer: Int[Tensor, " token"],
    noise: Float[Tensor, "pos d_model"],
    positions: slice = slice(None),
    forked: bool = False,
    direction: str = "restore",
) -> Runs:
    """Trace an answer in 2L + 2 passes, or `forked` in two. The paper restores all `positions`."""
    require_choice("direction", direction, DIRECTIONS)
    ids, layers = torch.cat([prompt, answer[:-1]])[None], range(lens.cfg.n_layers)
    # Or a HookedTransformer might take a stop token for padding. A bridge cannot fork a mask, and needs none.
    mask = {} if hasattr(lens, "original_model") else {"attention_mask": torch.ones_like(ids)}

    def log_probs(fwd_hooks: list[hooks.Hook]) -> Float[Tensor, "row token"]:
        """Equation 2, at the positions that predict the answer."""
        logits = lens.run_with_hooks(ids, fwd_hooks=fwd_hooks, **mask)[:, -len(answer) :]
        return logits.float().log_softmax(-1)[:, range(len(answer)), answer.tolist()].cpu()

    kept: dict[str, Tensor] = {}
    on_source, on_base = ([], hooks.noise(noise)) if direction == "restore" else (hooks.noise(noise), [])
    [source] = log_probs(on_source + hooks.record(kept, layers, hooks.MODULES))
    if forked:
        rows = log_probs(on_base + hooks.fork(kept, layers, hooks.MODULES, positions))
    else:
        patches = [hooks.restore(kept, layer, site, positions) for layer in layers for site in hooks.MODULES]
        rows = torch.cat([log_probs(on_base), *(log_probs(on_base + one) for one in patches)])
    clean, corrupt = (source, rows[0]) if direction == "restore" else (rows[0], source)
    return Runs(clean, corrupt, rearrange(rows[1:], "(layer module) token -> module layer token", module=2))


def total_effect(p_clean: Float[Tensor, " token"], p_corrupt: Float[Tensor, " token"]) -> Float[Tensor, ""]:
    """Equation 3: the mean probability that the noise takes from an answer token."""
    return mean_over_tokens(p_clean - p_corrupt)


def token_scores(
    p_clean: Float[Tensor, " token"],
    p_corrupt: Float[Tensor, " token"],
    p_restored: Float[Tensor, "module layer token"],
    direction: str = "restore",
) -> Float[Tensor, "module layer token"]:
    """The terms of equation 4, whose mean over tokens is the restoration score.

    The paper divides by any total effect. Here it keeps its sign, and is at least 0.01 in size. In the direction
    "corrupt" the change is from the clean run, so a module that carries all of the effect has -1.
    """
    effect, unpatched = total_effect(p_clean, p_corrupt), p_corrupt if direction == "restore" else p_clean
    return (p_restored - unpatched) / effect.abs().clamp_min(SMALLEST_EFFECT).copysign(effect)


def mean_over_tokens(values: Float[Tensor, "... token"]) -> Float[Tensor, "..."]:
    return values.sum(-1) / max(1, values.shape[-1])  # zero for an empty answer
