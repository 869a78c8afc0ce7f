"""A run's edits: as its manifest stores them, in words, and put on a model."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.hooks import Edit, hook_name, record
from mechuq.model import lens as lenses
from mechuq.storing import digest

_INDICES, _NUMBERS = ("layers", "positions", "heads", "neurons"), ("value", "strength")


def as_edits(given: Any) -> list[Edit]:
    edits = list(given) if isinstance(given, Sequence | Iterator) else [given]
    if others := [edit for edit in edits if not isinstance(edit, Edit)]:
        raise MechuqError(f"edits is a list of mechuq.Edit, and takes no {type(others[0]).__name__}.")
    return edits


def edit_to_json(edit: Edit) -> dict[str, Any]:
    indices = {name: _indices_to_json(getattr(edit, name)) for name in _INDICES}
    numbers = {name: _numbers_to_json(getattr(edit, name)) for name in _NUMBERS}
    return {"site": edit.site, "operation": edit.operation, **indices, **numbers}


def edit_from_json(stored: Mapping[str, Any]) -> Edit:
    fields: dict[str, Any] = dict(stored) | {name: _numbers_from_json(stored[name]) for name in _NUMBERS}
    if isinstance(stored["positions"], dict):
        fields["positions"] = slice(*stored["positions"]["slice"])
    return Edit(**fields)


def describe_edit(edit: Edit) -> str:
    """It is the same for two edits only if they are equal."""
    stored = edit_to_json(edit)
    where = "".join(f", {name} {_in_short(stored[name])}" for name in _INDICES if stored[name] is not None)
    return f"an edit ({edit.operation} {edit.site}{where}; {digest(stored)[:8]})"


@contextmanager
def edited(model: Model, edits: Sequence[Edit], generating: bool = False) -> Iterator[None]:
    """`model.edited`, without applying twice an edit that the model has already."""
    standing = {describe_edit(edit) for edit in model.edits} if edits else set()
    new = [edit for edit in edits if not standing or describe_edit(edit) not in standing]
    with model.edited(new, generating=generating):
        yield


@torch.no_grad()
def require_working(model: Model, edits: Sequence[Edit]) -> None:
    """Try each edit on two tokens, so that a bad one is refused before a folder holds it."""
    for edit in edits:
        seen: dict[str, Tensor] = {}
        hooks = model.require_editable(edit).placed(model.window).hooks(generating=True)
        hooks += record(seen, edit.layers, [edit.site])
        with lenses.without_user_hooks(model.modules):
            lenses.final_states(model.lens, torch.zeros(1, 2, dtype=torch.long, device=model.device), hooks)
        if not seen:
            raise MechuqError(
                f"An edit of {hook_name(edit.site, *edit.layers[:1])} would change nothing: it needs a layer, "
                "and a site that the model computes before its final norm."
            )


def _indices_to_json(indices: Sequence[int] | slice | None) -> Any:
    if isinstance(indices, slice):
        return {"slice": [None if end is None else int(end) for end in (indices.start, indices.stop, indices.step)]}
    return None if indices is None else [int(index) for index in indices]


def _in_short(indices: list[int] | dict[str, list[int | None]]) -> str:
    if isinstance(indices, dict):
        return ":".join("" if end is None else str(end) for end in indices["slice"]).removesuffix(":")
    return " ".join(map(str, indices if len(indices) < 7 else [*indices[:3], "...", indices[-1]]))


def _numbers_to_json(given: Tensor | float) -> dict[str, str]:
    if not isinstance(given, Tensor):
        return {"number": repr(given)}  # as text, since JSON has no infinity
    content = safetensors.torch.save({"tensor": given.detach().cpu().contiguous()})
    return {"safetensors": base64.b64encode(content).decode()}


def _numbers_from_json(stored: Mapping[str, str]) -> Tensor | float:
    if "number" in stored:
        return float(stored["number"])
    return safetensors.torch.load(base64.b64decode(stored["safetensors"]))["tensor"]
