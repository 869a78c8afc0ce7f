"""The built-in methods, a family to a module. Each is one function, registered just as a user's is."""

from mechuq.methods import (
    asking,
    combined,
    dropout,
    dud,
    flue,
    fused,
    harp,
    heads,
    internals,
    likelihood,
    lookback,
    sampling,
    token_probe,
)  # fmt: skip

__all__ = [
    "asking", "combined", "dropout", "dud", "flue", "fused", "harp", "heads", "internals", "likelihood", "lookback",
    "sampling", "token_probe",
]  # fmt: skip
