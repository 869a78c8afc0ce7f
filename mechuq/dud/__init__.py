"""DUD: corrupt the prompt, restore attention and MLP outputs layer by layer, and score what comes back."""

from mechuq.dud.noise import Noise
from mechuq.dud.result import Trace
from mechuq.dud.tracer import trace, trace_ids

__all__ = ["Noise", "Trace", "trace", "trace_ids"]
