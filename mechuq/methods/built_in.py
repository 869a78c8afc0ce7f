"""The built-in methods, a family to a module. Each is one function, registered just as a user's is."""

from mechuq.methods import asking, dropout, dud, flue, fused, heads, internals, likelihood, sampling, token_probe

__all__ = ["asking", "dropout", "dud", "flue", "fused", "heads", "internals", "likelihood", "sampling", "token_probe"]
