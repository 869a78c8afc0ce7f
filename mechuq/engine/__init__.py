"""The engine: a batch of rows, each with its own tokens, cached prefix and edits.

model        `Model` and `load`; `self_test` finds the shortcuts that a model allows
rows         what goes in and comes out; `taps` applies the rows' edits, and records activations
passes       `forward` splits rows into passes by `memory`, and sends each down the fast path or the slow one
blocks       the fast path: the model's own blocks, with `projection`, and `attention` over `tiles` and the `cache`
recurrence   a hybrid's linear attention or convolution, on the fast path
through_lens the slow path: TransformerLens, for other architectures and for users' hooks
reading      prompts and given answers; `generation` generates and samples answers, with the `samplers`
case         one answered example, in a `session`
"""

from mechuq.engine.cache import NO_PAST, Past
from mechuq.engine.generation import Generation, greedy
from mechuq.engine.passes import forward
from mechuq.engine.reading import Prefill, PrefixCache, Reading, prefill, read
from mechuq.engine.rows import Entry, Output, Record, Row

__all__ = [
    "NO_PAST", "Entry", "Generation", "Output", "Past", "Prefill", "PrefixCache", "Reading", "Record", "Row",
    "forward", "greedy", "prefill", "read",
]  # fmt: skip
