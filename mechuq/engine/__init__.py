"""The engine: a batch of rows, each with its own tokens, cached prefix and edits.

passes       `forward` splits rows into passes, and sends each down the fast path or the slow one
blocks       the fast path: the model's own blocks, with `attention` over `tiles` and the `cache`
through_lens the slow path: TransformerLens, for other architectures and for users' hooks
taps         the rows' edits, and what is recorded; `tapping` reaches them from inside the blocks
reading      prompts and given answers; `generation` generates answers
"""

from mechuq.engine.blocks import Blocks
from mechuq.engine.cache import NO_PAST, Past
from mechuq.engine.generation import Generation, greedy
from mechuq.engine.passes import forward, run_sequences
from mechuq.engine.prefix import PrefixCache
from mechuq.engine.reading import Prefill, Reading, prefill, read
from mechuq.engine.readout import log_probs
from mechuq.engine.rows import Entry, Output, Record, Row
from mechuq.engine.trial import Shortcuts, find_shortcuts

__all__ = [
    "NO_PAST", "Blocks", "Entry", "Generation", "Output", "Past", "Prefill", "PrefixCache", "Reading", "Record", "Row",
    "Shortcuts", "find_shortcuts", "forward", "greedy", "log_probs", "prefill", "read", "run_sequences",
]  # fmt: skip
