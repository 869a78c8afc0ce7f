"""DUD: corrupt the prompt, restore attention and MLP outputs layer by layer, and score what comes back.

paper    the method in a page of plain hooks, with its equations
tracer   `trace`: the same numbers from the patcher, which repeats no work
result   `Trace`, with its `figure`
"""

from mechuq.dud.result import Trace
from mechuq.dud.tracer import trace, trace_ids
from mechuq.patching import Noise

__all__ = ["Noise", "Trace", "trace", "trace_ids"]
