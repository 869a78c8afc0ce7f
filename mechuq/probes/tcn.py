"""A causal ModernTCN.

The blocks are ModernTCN's: depthwise convolutions mix time, one feed-forward layer mixes each variable's channels, and
another mixes each channel's variables. To make it causal, convolutions pad on the left only, LayerNorm at each position
replaces BatchNorm, there is no patching or downsampling, and the head reads every position.
"""

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

States = Float[Tensor, "batch time variables channels"]

EXPANSION = 2


class CausalModernTCN(nn.Module):
    def __init__(self, variables: int, channels: int, blocks: int, kernels: tuple[int, int], dropout: float) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(1, channels), nn.LayerNorm(channels))
        self.blocks = nn.Sequential(*(Block(variables, channels, kernels, dropout) for _ in range(blocks)))
        self.head = nn.Linear(2 * variables * channels, 1)

    def forward(self, tokens: Float[Tensor, "batch time variables"]) -> Float[Tensor, "batch time"]:
        """The log-odds after each token."""
        states = functional.gelu(self.blocks(self.stem(tokens[..., None]))).flatten(2)
        # The original head sees the whole sequence. A running mean does that causally, beyond the kernels' reach.
        seen = torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
        return self.head(torch.cat([states, states.cumsum(1) / seen], dim=-1))[..., 0]


class Block(nn.Module):
    def __init__(self, variables: int, channels: int, kernels: tuple[int, int], dropout: float) -> None:
        super().__init__()
        self.large, self.small = (CausalDepthwise(variables, channels, kernel) for kernel in kernels)
        self.norm = nn.LayerNorm(channels)
        self.within_variables = _feed_forward(variables, channels, dropout)
        self.across_variables = _feed_forward(channels, variables, dropout)

    def forward(self, states: States) -> States:
        mixed = self.within_variables(self.norm(self.large(states) + self.small(states)))
        return states + self.across_variables(mixed.transpose(2, 3)).transpose(2, 3)


class CausalDepthwise(nn.Module):
    """A filter over the last `kernel` positions for each channel of each variable, then a norm."""

    def __init__(self, variables: int, channels: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        width = variables * channels
        # As a channels-last image of height one, this trains over twice as fast as a Conv1d on the CPU.
        self.convolution = nn.Conv2d(width, width, (1, kernel), groups=width, bias=False)
        self.norm = nn.LayerNorm(channels)

    def forward(self, states: States) -> States:
        padded = functional.pad(states.flatten(2), (0, 0, self.kernel - 1, 0))
        filtered = self.convolution(rearrange(padded, "batch time width -> batch width 1 time"))
        return self.norm(rearrange(filtered, "batch width 1 time -> batch time width").reshape(states.shape))


class GroupedLinear(nn.Module):
    """A pointwise grouped convolution: a linear map of its own for each group."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups, outputs))

    def forward(self, states: Float[Tensor, "batch time groups inputs"]) -> Float[Tensor, "batch time groups outputs"]:
        return torch.einsum("btgi,gio->btgo", states, self.weight) + self.bias


def _feed_forward(groups: int, width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        GroupedLinear(groups, width, EXPANSION * width),
        nn.GELU(),
        nn.Dropout(dropout),
        GroupedLinear(groups, EXPANSION * width, width),
    )
