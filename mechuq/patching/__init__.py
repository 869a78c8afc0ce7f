"""Activation patching: copy activations from one pass into another, and measure what that changes.

sweep       `patch`, which turns its arguments into a `grid` of cells and a trial for each prompt and draw
prompts     texts, chats and padded batches as tokens; `corruption` gives their noised or ablated counterparts
alignment   the columns by which the tokens of several prompts line up
pairs       each prompt with its counterpart, token by token; `read_pairs` and `measure`
trials      the pass that is patched and the source of its patches, read once for a batch of trials
exact       each cell's effect, by `branches` of the recorded pass, and by the plain loop that defines it
paths       the same for a patch that only some `receivers` see
directions  a matrix's rows or an autoencoder's features, as the units of a grid
estimates   all cells' effects by gradients; `screening` chooses which of them to compute exactly
result      `Patch`, with its `figure`
circuits    `circuit` and `Circuit`: the `edges` of a `graph`, scored and tested, with their `circuit_figures`
"""

from mechuq.patching.corruption import Noise
from mechuq.patching.pairs import measure, read_pairs
from mechuq.patching.prompts import Marked
from mechuq.patching.result import Patch
from mechuq.patching.sweep import patch

__all__ = ["Marked", "Noise", "Patch", "measure", "patch", "read_pairs"]
