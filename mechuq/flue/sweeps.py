"""Token uncertainty under other numbers of layers and samples, from the states of the same pass."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.flue.layers import States
from mechuq.hooks.mixing import Mixer, entropy

_SIZES = (1, 2, 4, 8, 16)


def block_sizes(block: Sequence[int]) -> list[int]:
    """The sizes of the swept blocks, which all end where `block` does."""
    return sorted({len(block), *(size for size in _SIZES if size <= block[-1] + 1)})


@torch.no_grad()
def sweep(
    mixer: Mixer, states: States, block: Sequence[int]
) -> tuple[Float[Tensor, "token size"], Float[Tensor, "token sample"]]:
    """Each token's uncertainty for every one of `block_sizes`, and its entropy in each single sample of `block`."""
    sizes = block_sizes(block)
    swept = list(range(block[-1] + 1 - sizes[-1], block[-1] + 1))
    blocks = [list(block) if size == len(block) else swept[-size:] for size in sizes]
    layers = sorted({*swept, *block})
    found = [torch.zeros(0, len(blocks), mixer.samples, device=states.device)]
    for logits in mixer.chunks(states[:, layers]):
        by_block = [entropy(mixer.mix(logits[:, [layers.index(m) for m in own]], own)) for own in blocks]
        found.append(torch.stack(by_block, dim=1).to(states.device))
    entropies = torch.cat(found).cpu()
    return entropies.mean(-1), entropies[:, sizes.index(len(block))]
