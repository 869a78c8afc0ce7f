"""The default rule: does an answer state a reference?"""

from collections.abc import Sequence

from mechuq.labels.lexical import _tokens


def match(answer: str, references: Sequence[str], question: str = "") -> bool:
    """Whether the answer holds all the words of a reference."""
    return any(set(_tokens(reference) or [reference]) <= set(_tokens(answer)) for reference in references)
