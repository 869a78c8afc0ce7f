"""FLUE: an uncertainty for every token, from mixtures of late layers in the pass that generates it."""

from mechuq.flue.layers import adaptive_blocks, cosines, fixed_block
from mechuq.flue.result import LayerSample
from mechuq.flue.sampler import sample_layers

__all__ = ["LayerSample", "adaptive_blocks", "cosines", "fixed_block", "sample_layers"]
