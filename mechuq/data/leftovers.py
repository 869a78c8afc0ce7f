"""A word on the columns that are not read."""

import re
import warnings

from mechuq.data.columns import KNOWN, folded
from mechuq.data.roles import Roles

_LOOKS_NEEDED = re.compile(
    r"^[a-d]$|^ans$|^docs?$|^ctxs?$|^refs?$|^labels?$|^outputs?$|^support|option|choice|candidate|distractor|^ending|"
    r"passage|context|document|evidence|paragraph|snippet|chunk|retriev|knowledge|article|"
    r"answer|(?<!p)reference|gold|truth|target|solution|expected|ideal|alias|response"
)
_IS_ABOUT_ONE = re.compile(
    r"[\W_](ids?|hash|url|type|start|count|length|tokens|time|format|score|"
    r"precision|recall|relevancy|relevance|correctness|similarity)$",
    re.IGNORECASE,
)


def warn_of_ignored(roles: Roles) -> None:
    """Warn of the columns that are not read though they look like options, passages or references."""
    used = {folded(column) for columns in roles.used().values() for column in columns}
    known = {*used, *roles.layout.spare.split(), *(name for name, role in KNOWN.items() if role in roles.dropped)}
    needed = [
        repr(column)
        for column in roles.found
        if folded(column) not in known
        and _LOOKS_NEEDED.search(folded(column))
        and not _IS_ABOUT_ONE.search(str(column))
    ]
    if needed:
        warnings.warn(
            f"Not read: {', '.join(needed[:20])}. If a column holds options, passages, references or responses, "
            "name it as choices, context, answer or response with the columns option.",
            stacklevel=4,
        )
