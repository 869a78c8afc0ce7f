"""Which option of a multiple-choice question does an answer pick?"""

import string
from collections.abc import Sequence

from mechuq.labels.match import match


def choice(answer: str, references: Sequence[str], choices: Sequence[str]) -> bool:
    """Whether the answer picks a right option, by its letter or its text."""
    by_letter = dict(zip(string.ascii_uppercase, choices, strict=False))
    picked = by_letter.get(answer.split()[0].strip("().:*"))
    return picked in references if picked else match(answer, references)
