"""The built-in methods. Each is one function, registered just as a user's is."""

from mechuq.runs.methods import internals, likelihood, mixing, sampling, tracing

__all__ = ["internals", "likelihood", "mixing", "sampling", "tracing"]
