"""The built-in methods. Each is one function, registered just as a user's is."""

from mechuq.methods import fusing, internals, likelihood, mixing, sampling, tracing

__all__ = ["fusing", "internals", "likelihood", "mixing", "sampling", "tracing"]
