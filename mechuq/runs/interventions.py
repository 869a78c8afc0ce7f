"""The hooks and edits that act on a model, told apart so that a run does not mix their results.

An edit is data, so a manifest stores it whole. A hook is code, and is known by what it does:

1. While the model runs, each of the user's hooks is watched. It acts once it has changed an activation.
2. A manifest lists the hooks that were there for all of its answers: each one's place and digest, and if it acted.
3. One that acted must be there again, and one that is not listed must not act. Any other may come and go.
4. A digest cannot see a file that a hook reads. So the logits of fixed tokens under the acting hooks are kept too.
"""

import base64
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from types import FunctionType
from typing import Any, TypedDict

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.hooks import Edit, hook_name, record
from mechuq.model import lens as lenses
from mechuq.model.bridging import leaving_random_state
from mechuq.model.device import gpus_in_use
from mechuq.runs.code import Code, describe_code, is_same_code, without_state
from mechuq.storing import digest

_INDICES, _NUMBERS = ("layers", "positions", "heads", "neurons", "keys"), ("value", "strength")
_TRIAL_TOKENS, _KEPT_LOGITS = 16, 32


def as_edits(given: Any) -> list[Edit]:
    edits = list(given) if isinstance(given, Sequence | Iterator) else [given]
    if others := [edit for edit in edits if not isinstance(edit, Edit)]:
        raise MechuqError(f"edits is a list of mechuq.Edit, and takes no {type(others[0]).__name__}.")
    return edits


def edit_to_json(edit: Edit) -> dict[str, Any]:
    indices = {name: _indices_to_json(getattr(edit, name)) for name in _INDICES}
    numbers = {name: _numbers_to_json(getattr(edit, name)) for name in _NUMBERS}
    # These two are stored only where they are set, so that the digests of older edits stay the same.
    if edit.keys is None:
        del indices["keys"]
    if edit.directions is not None:
        numbers["directions"] = _numbers_to_json(edit.directions)
    return {"site": edit.site, "operation": edit.operation, **indices, **numbers}


def edit_from_json(stored: Mapping[str, Any]) -> Edit:
    numbers = {name: _numbers_from_json(stored[name]) for name in (*_NUMBERS, "directions") if name in stored}
    slices = {name: slice(*stored[name]["slice"]) for name in _INDICES if isinstance(stored.get(name), dict)}
    fields: dict[str, Any] = {**stored, **numbers, **slices}
    return Edit(**fields)


def describe_edit(edit: Edit) -> str:
    """It is the same for two edits only if they are equal."""
    stored = edit_to_json(edit)
    where = "".join(f", {name} {_in_short(stored[name])}" for name in _INDICES if stored.get(name) is not None)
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
    return None if indices is None else np.asarray(indices, dtype=int).tolist()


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


class StoredHook(TypedDict):
    """`code` is None if the manifest does not have it. The hook is then known by its place and its effect."""

    place: str
    code: Code | None
    acts: bool


class WatchedHook:
    """Stands in for the hook that torch holds in a `table` of the `module`, or of all modules."""

    def __init__(self, model: Model, module: nn.Module | None, table: str, key: int) -> None:
        self.model, self.module, self.table, self.key = model, module, table, key
        self.registered: Callable[..., Any] = self.hooks[key]
        self.acts = False

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if self.acts:
            return self.registered(module, *given)
        before = [tensor.detach().clone() for tensor in _tensors(given)]
        result = self.registered(module, *given)
        replaced = {"_forward_hooks": given[-1], "_backward_hooks": given[0]}.get(self.table, given)
        returns_another = result is not None and not _are_equal(_tensors(result), _tensors(replaced))
        self.acts = returns_another or not _are_equal(before, _tensors(given))
        return result

    @property
    def hooks(self) -> dict[int, Callable[..., Any]]:
        if self.module is None:
            return getattr(nn.modules.module, f"_global{self.table}")
        return getattr(self.module, self.table)

    @property
    def function(self) -> Callable[..., Any]:
        """Without the wrappers that TransformerLens, or an outer watch, puts around it."""
        function = self.registered
        if isinstance(function, WatchedHook):
            return function.function
        while isinstance(function, FunctionType) and str(function.__module__).startswith("transformer_lens."):
            closure = inspect.getclosurevars(function).nonlocals
            held = [closure.get("full_hook"), closure.get("hook"), *(function.__defaults__ or ())]
            if (wrapped := next(filter(callable, held), None)) is None:
                break
            function = wrapped
        return function

    @cached_property
    def code(self) -> Code:
        return describe_code(self.function)

    @cached_property
    def place(self) -> str:
        return f"backward at {self._module_name()}" if "backward" in self.table else self._module_name()

    def _module_name(self) -> str:
        """A hook point has several names, of which those that a HookedTransformer knows come first."""
        lens = self.model.lens
        if self.module is None:
            return "every module"
        if names := [name for name, point in lens.hook_dict.items() if point is self.module]:
            return min(names, key=lambda name: (name.endswith(("hook_in", "hook_out")), name))
        owners = (lenses.hugging_face_model(lens) or lens, lens)
        paths = (name for owner in owners for name, module in owner.named_modules() if module is self.module)
        return next(paths, "").replace("._original_component", "") or "the model"

    def matches(self, stored: StoredHook) -> bool:
        if stored["code"] is None:
            return self.place == stored["place"] and self.acts
        return self.place == stored["place"] and is_same_code(stored["code"], self.code)


class Interventions:
    """A model's edits, and its hooks with what they have been seen to do. `watching` makes one."""

    def __init__(self, model: Model) -> None:
        self.model, self.hooks = model, _user_hooks(model)
        self.edits = [describe_edit(edit) for edit in model.edits]

    def describe(self) -> dict[str, Any]:
        """The part of a model's description that a new manifest starts with."""
        hooks = [StoredHook(place=hook.place, code=hook.code, acts=False) for hook in self.hooks]
        return {"interventions": self.edits, "hooks": hooks}

    def difference(self, stored: Mapping[str, Any]) -> tuple[str, str] | None:
        """What acted on a stored description's model and what acts now, in words, if they differ."""
        pairs = self._pairs(stored)
        listed = [hook for _, hook in pairs]
        is_one_gone = any(entry["acts"] and hook is None for entry, hook in pairs)
        is_one_new = any(hook.acts and hook not in listed for hook in self.hooks)
        if not is_one_gone and not is_one_new and self.edits == _edits_in(stored):
            return None
        acting = [hook for hook in self.hooks if hook.acts] or self.hooks
        now = [_in_words(hook.place, hook.code) for hook in acting] + self.edits
        return ", ".join(stored["interventions"]) or "nothing", ", ".join(now) or "nothing"

    def has_unlisted_hooks(self, stored: Mapping[str, Any]) -> bool:
        return sum(hook is not None for _, hook in self._pairs(stored)) < len(self.hooks)

    def updated(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """As `describe`, for a stored description that has no `difference`, with what has been seen since."""
        hooks = []
        for entry, hook in self._pairs(stored):
            if hook is not None:
                code = entry["code"] or hook.code
                if hook.acts:
                    code = without_state(code, hook.code, describe_code(hook.function))
                hooks.append(StoredHook(place=hook.place, code=code, acts=entry["acts"] or hook.acts))
        acting = [_in_words(hook["place"], hook["code"]) for hook in hooks if hook["acts"]]
        return {"interventions": acting + self.edits, "hooks": hooks}

    @torch.no_grad()
    def effect(self, stored: Mapping[str, Any]) -> list[float] | None:
        """Some mean logits of fixed tokens, under the hooks that act. None if there are none, or they cannot run so."""
        acting = [(entry, hook) for entry, hook in self._pairs(stored) if hook and entry["acts"]]
        if not acting:
            return None
        # Hooks that only read stay out, lest they record the trial. But one may feed a hook whose values change.
        is_fed = any(_has_state(entry, hook) for entry, hook in acting)
        model, tried = self.model, self.hooks if is_fed else [hook for _, hook in acting]
        ids = torch.linspace(0, model.lens.cfg.d_vocab - 1, min(_TRIAL_TOKENS, model.window)).long()
        with lenses.without_user_hooks(model.modules), lenses.without_dropout(model.modules), leaving_random_state():
            for hook in tried:
                hook.hooks[hook.key] = hook
            torch.random.default_generator.manual_seed(0)
            for gpu in gpus_in_use():
                torch.cuda.default_generators[gpu].manual_seed(0)
            with suppress(Exception):  # as a hook may that was written for longer prompts
                means = lenses.logits(model.lens, ids[None].to(model.device))[0].float().mean(0)
                return means[:: max(1, len(means) // _KEPT_LOGITS)].nan_to_num().tolist()
        return None

    def _pairs(self, stored: Mapping[str, Any]) -> list[tuple[StoredHook, WatchedHook | None]]:
        """Each stored hook, with the one on the model that is the same."""
        free, pairs = list(self.hooks), []
        for entry in stored["hooks"]:
            found = next((hook for hook in free if hook.matches(entry)), None)
            free = [hook for hook in free if hook is not found]
            pairs.append((entry, found))
        return pairs


@contextmanager
def watching(model: Model) -> Iterator[Interventions]:
    """See which of the model's hooks act in the passes that run inside."""
    interventions = Interventions(model)
    for hook in interventions.hooks:
        hook.hooks[hook.key] = hook
    try:
        yield interventions
    finally:
        for hook in interventions.hooks:
            if hook.key in hook.hooks:  # unless it has been removed meanwhile
                hook.hooks[hook.key] = hook.registered


def is_same_effect(then: Sequence[float], now: Sequence[float], dtype: torch.dtype) -> bool:
    """Up to the rounding of another device."""
    tolerance = 0.1 if dtype.itemsize < 4 else 1e-3
    return bool(np.linalg.norm(np.subtract(then, now)) <= tolerance * np.linalg.norm(then))


def _user_hooks(model: Model) -> list[WatchedHook]:
    def every() -> list[tuple[nn.Module | None, str, int]]:
        tables = [(module, table) for module in model.modules for table in lenses.HOOK_TABLES]
        return [(module, table, key) for module, table in tables for key in getattr(module, table)]

    if not model.has_user_hooks:
        return []
    with lenses.without_user_hooks(model.modules):
        built_in = set(every())
    tables = {table: getattr(nn.modules.module, f"_global{table}", {}) for table in lenses.HOOK_TABLES}
    on_all = [(None, table, key) for table, hooks in tables.items() for key in hooks]
    return [WatchedHook(model, *where) for where in [*on_all, *every()] if where not in built_in]


def _in_words(place: str, code: Code | None) -> str:
    return f"a hook ({place}; {code['bytecode'][:8]})" if code else f"a hook ({place})"


def _edits_in(stored: Mapping[str, Any]) -> list[str]:
    return [text for text in stored["interventions"] if text.startswith("an edit")]


def _has_state(stored: StoredHook, hook: WatchedHook) -> bool:
    kept = stored["code"]["parts"]["bytecode"] if stored["code"] else hook.code["parts"]["bytecode"]
    return not kept.keys() >= hook.code["parts"]["bytecode"].keys()


def _tensors(value: Any) -> list[Tensor]:
    """Those among a module's arguments or outputs, however they are nested."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    def is_equal(one: Tensor, other: Tensor) -> bool:
        is_alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
        return one is other or (is_alike and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True))

    return len(first) == len(second) and all(map(is_equal, first, second))
