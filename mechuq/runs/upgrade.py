"""Run folders that earlier releases wrote. The format version is still 1: they only lack what was added since."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechuq.data import Example

# The fields that an example had in the first release.
FIRST_FIELDS = (
    "id", "question", "context", "references", "group", "response", "messages", "correct", "answerable", "dataset",
    "label_rule",
)  # fmt: skip
_ADDED_SETTINGS = {"thinking": False, "max_prompt_tokens": None, "answer_after": None, "stop_at": None}
_LATER_RULES = ("match", "choice", "truthful")


def upgrade(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest with all of today's keys. Those that it lacks get the values with which it was made."""
    added: dict[str, Any] = {
        "preset": "default", "shots_leave_with": "group", "default_rule": None, "edits": [], "hooks_effect": None,
        "code": {}, "labels": {}, "judges": {}, "columns": {}, "left_out": {},
        "planned": {"examples": 0, "methods": {}},
    }  # fmt: skip
    settings = _ADDED_SETTINGS | manifest["settings"]
    return added | dict(manifest) | {"model": upgrade_model(manifest["model"]), "settings": settings}


def upgrade_model(description: Mapping[str, Any]) -> dict[str, Any]:
    """A model's description, in a run or a detector. Where it names nothing that acted, nothing is taken to have."""
    interventions = description.get("interventions", [])
    named = filter(None, (re.fullmatch(r"a (backward )?hook \((.*); \w+\)", text) for text in interventions))
    hooks = [{"place": f"backward at {hook[2]}" if hook[1] else hook[2], "code": None, "acts": True} for hook in named]
    return {"interventions": interventions, "hooks": hooks} | dict(description)


def as_first_read(examples: Sequence[Example]) -> list[Example]:
    """The examples as the first release read them, so that one of its runs goes on as it began."""
    ruled = [replace(one, label_rule="rouge_l") if one.label_rule in _LATER_RULES else one for one in examples]
    plain = [Example(**{key: getattr(one, key) for key in (*FIRST_FIELDS, "error")}) for one in ruled]
    if plain != ruled:
        message = "This run was begun before options, solutions, tools and samples were read, and goes on without them."
        warnings.warn(f"{message} For a run with them, use another folder.", stacklevel=2)
    return plain
