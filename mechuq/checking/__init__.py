"""Checking any system's answers against their sources, with no labels."""

from mechuq.checking.checker import Checker, check

__all__ = ["Checker", "check"]
