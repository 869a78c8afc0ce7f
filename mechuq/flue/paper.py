"""FLUE as its paper has it, in plain TransformerLens hooks. This page defines what `mechuq.sample_layers` computes.

Gao et al., "FLUE: Streamlined Uncertainty Estimation for Large Language Models". The equations' numbers are theirs.

1. Read the prompt and its answer, and keep every layer's `resid_post` where it predicts an answer token.
2. Choose a block of layers whose states are alike: one for the answer (Figure 2), or one a token (equations 7, 8).
3. Read each layer of the block as if it were the last (equation 9).
4. Mix those logits S times, with Dirichlet weights for each vocabulary entry (equations 10, 11).
5. A token's uncertainty is the mean entropy of its S mixtures (equation 6).
"""

from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.flue.layers import adaptive_blocks, cosines, fixed_block
from mechuq.hooks import hook_name, mix_layers
from mechuq.model.lens import Lens, readout


@torch.no_grad()
def flue(
    lens: Lens,
    prompt: Int[Tensor, " pos"],
    answer: Int[Tensor, " token"],
    *,
    adaptive: bool = False,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    seed: int = 0,
) -> dict[str, Float[Tensor, " token"]]:
    """FLUE's uncertainty for each token of an answer, in nats. The options are those of `mechuq.sample_layers`.

    Returns:
        `mean_entropy` (equation 6), `total_entropy` of the mean distribution (equation 2), their difference
        `mutual_information`, and `surprisal` (equation 5, read on the answer's token).
    """
    ids = torch.cat([prompt, answer[:-1]])[None]
    answering = range(len(prompt) - 1, ids.shape[1])

    # The states h_l of each token l, and their cosines c_ij.
    names = [hook_name("resid_post", layer) for layer in range(lens.cfg.n_layers)]
    _, cache = lens.run_with_cache(ids, names_filter=names)
    states = torch.stack([cache[name][0, answering.start :] for name in names], dim=1)

    # The block LS_l of each token.
    if adaptive:
        blocks = [used.nonzero()[:, 0].tolist() for used in adaptive_blocks(states, beta)]
    else:
        blocks = [fixed_block(cosines(states).mean(0), epsilon)] * len(answer)

    # Equations 9 to 11: o_l = sum_k C_l[:, k] * W[k, :], where each column of W is drawn from Dirichlet(alpha).
    mixtures = [
        mix_layers(partial(readout, lens), block, samples, alpha, seed, positions=slice(position, position + 1))
        for position, block in zip(answering, blocks, strict=True)
    ]
    lens.run_with_hooks(ids, fwd_hooks=[hook for hooks in mixtures for hook in hooks])

    # Equations 2, 5 and 6, on the softmax of each o_l.
    by_token = [hooks.measures(token[None, None]) for hooks, token in zip(mixtures, answer, strict=True)]
    return {name: torch.cat([found[name][0] for found in by_token]) for name in by_token[0]}
