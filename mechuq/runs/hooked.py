"""The user's hooks on a model, told apart well enough that a run does not mix their results.

1. A hook whose code only reads is left out, and is never called here.
2. Each other one is named by its place, and by a digest of its code and of the values that it reaches.
3. The digest leaves out what the code itself changes, such as a log. So their effect on fixed tokens is kept too.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mechuq.model import Model
from mechuq.model import lens as lenses
from mechuq.model.devices import gpus_in_use
from mechuq.model.plain import leaving_random_state
from mechuq.runs.bytecode import steps
from mechuq.runs.code import Walk
from mechuq.runs.writing import returns_a_change, writes_in_place
from mechuq.storing import digest

_TRIAL_TOKENS, _KEPT_LOGITS, _MOST_VALUES = 16, 32, 2**20
_LIBRARIES = ("mechuq", "torch", "transformer_lens")


class UserHook(NamedTuple):
    """`registered` is `function` as torch holds it, in a `table` of the `module`, or for all modules."""

    module: nn.Module | None
    table: str
    key: int
    registered: Callable[..., Any]

    @property
    def function(self) -> Callable[..., Any]:
        """Without the wrappers that TransformerLens puts around it."""
        function = self.registered
        while isinstance(function, FunctionType) and str(function.__module__).startswith("transformer_lens."):
            closure = inspect.getclosurevars(function).nonlocals
            held = [closure.get("full_hook"), closure.get("hook"), *(function.__defaults__ or ())]
            if (wrapped := next(filter(callable, held), None)) is None:
                break
            function = wrapped
        return function


def describe_hooks(model: Model) -> list[str]:
    """A short text for each hook that may act, which is the same in another process."""
    hooks = _user_hooks(model)
    state = _changed_by(model, hooks)
    found = []
    for hook in (hook for hook in hooks if _may_act(model, hook)):
        code = digest([hook.table, _HookWalk(model, hook, state).describe(hook.function)])
        found.append(f"a {'backward ' if 'backward' in hook.table else ''}hook ({_place(model, hook)}; {code[:8]})")
    return found


@torch.no_grad()
def hooks_effect(model: Model) -> list[float] | None:
    """Some mean logits of fixed tokens, under the hooks that may act. None if there are none, or they cannot run so."""
    hooks = _user_hooks(model)
    acting = [hook for hook in hooks if _may_act(model, hook)]
    states = _changed_by(model, hooks), _changed_by(model, acting)
    # The hooks that only read stay out, lest they record the trial. So none may be feeding one that acts.
    described = [[_HookWalk(model, hook, state).describe(hook.function) for hook in acting] for state in states]
    if not acting or described[0] != described[1]:
        return None
    ids = torch.linspace(0, model.lens.cfg.d_vocab - 1, min(_TRIAL_TOKENS, model.window)).long()
    with lenses.without_user_hooks(model.modules), lenses.without_dropout(model.modules), leaving_random_state():
        for hook in (hook for hook in acting if hook.module is not None):
            getattr(hook.module, hook.table)[hook.key] = hook.registered
        torch.random.default_generator.manual_seed(0)
        for gpu in gpus_in_use():
            torch.cuda.default_generators[gpu].manual_seed(0)
        with suppress(Exception):  # as a hook may that was written for longer prompts
            means = lenses.logits(model.lens, ids[None].to(model.device))[0].float().mean(0)
            return means[:: max(1, len(means) // _KEPT_LOGITS)].nan_to_num().tolist()
    return None


def is_same_effect(then: Sequence[float] | None, now: Sequence[float] | None, dtype: torch.dtype) -> bool:
    """Up to the rounding of another device. An effect that is unknown differs from none."""
    if then is None or now is None:
        return True
    tolerance = 0.1 if dtype.itemsize < 4 else 1e-3
    return bool(np.linalg.norm(np.subtract(then, now)) <= tolerance * np.linalg.norm(then))


def _user_hooks(model: Model) -> list[UserHook]:
    def every() -> list[UserHook]:
        places = [(module, table) for module in model.modules for table in lenses.HOOK_TABLES]
        return [UserHook(module, table, *item) for module, table in places for item in getattr(module, table).items()]

    if not model.has_user_hooks:
        return []
    with lenses.without_user_hooks(model.modules):
        built_in = {hook.key for hook in every()}
    tables = {table: getattr(nn.modules.module, f"_global{table}") for table in lenses.HOOK_TABLES}
    on_all = [UserHook(None, table, *item) for table, hooks in tables.items() for item in hooks.items()]
    return on_all + [hook for hook in every() if hook.key not in built_in]


def _place(model: Model, hook: UserHook) -> str:
    """A hook point has several names, of which those that a HookedTransformer knows come first."""
    if hook.module is None:
        return "every module"
    if names := [name for name, point in model.lens.hook_dict.items() if point is hook.module]:
        return min(names, key=lambda name: (name.endswith(("hook_in", "hook_out")), name))
    owners = (lenses.hugging_face_model(model.lens) or model.lens, model.lens)
    paths = (name for owner in owners for name, module in owner.named_modules() if module is hook.module)
    return next(paths, "").replace("._original_component", "") or "the model"


def _changed_by(model: Model, hooks: Sequence[UserHook]) -> set[str]:
    return {name for hook in hooks for name in _survey(model, hook).changed}


def _survey(model: Model, hook: UserHook) -> "_HookWalk":
    walk = _HookWalk(model, hook, None)
    walk.describe(hook.function)
    return walk


def _may_act(model: Model, hook: UserHook) -> bool:
    if (main := _code_of(hook.function)) is None:
        return True
    try:
        parameters = inspect.signature(hook.function).parameters.values()
    except ValueError:
        return True
    free = [one.name for one in parameters if one.default is one.empty or one.default is None]
    bound = {*main.__code__.co_varnames[: main.__code__.co_argcount + main.__code__.co_kwonlyargcount]} - {*free}
    is_torch_hook = hook.function is hook.registered
    activation = next(iter(free[-1:] if is_torch_hook else free), None)
    helpers = [function for function in _survey(model, hook).functions if function is not main]
    return (
        returns_a_change(main.__code__, activation)
        or writes_in_place(main.__code__, {*bound, "hook"})
        or any(writes_in_place(helper.__code__, ("self", "hook")) for helper in helpers)
    )


def _code_of(function: Any) -> FunctionType | None:
    """The Python function that a call reaches."""
    if isinstance(function, partial):
        return _code_of(function.func)
    called = function if inspect.isroutine(function) else type(function).__call__
    called = inspect.unwrap(getattr(called, "__func__", called))
    return called if isinstance(called, FunctionType) else None


class _HookWalk(Walk):
    """Also sees into what hooks hold their vectors in. Without a `state` it is a survey, and reads no tensor."""

    def __init__(self, model: Model, hook: UserHook, state: set[str] | None) -> None:
        package = str(getattr(_code_of(hook.function), "__module__", "")).partition(".")[0]
        super().__init__("" if package in _LIBRARIES else package, steps, state)
        self.the_model, self.is_survey = {*map(id, [model, *model.modules])}, state is None
        self.functions: list[FunctionType] = []

    def _compound(self, value: Any) -> Any:
        if id(value) in self.the_model:
            return type(value).__name__
        if isinstance(value, partial) and (function := _code_of(value)):
            names = function.__code__.co_varnames[inspect.ismethod(value.func) : function.__code__.co_argcount]
            named, rest = dict(zip(names, value.args, strict=False)), value.args[len(names) :]
            return [self.describe((value.func, rest)), self._named(named | value.keywords)]
        if isinstance(value, FunctionType) and str(value.__module__).startswith(("mechuq.hooks.", "transformer_lens.")):
            closure = inspect.getclosurevars(value).nonlocals
            return [value.__qualname__, self._named(closure), self.describe(value.__defaults__)]
        if isinstance(value, nn.Module):
            return [super()._compound(value), self._named(value.state_dict())]
        if is_dataclass(type(value)) or type(value).__name__ == "ActivationCache":
            return [super()._compound(value), self._named(getattr(value, "__dict__", {}))]
        return super()._compound(value)

    def _function(self, function: FunctionType) -> Any:
        self.functions.append(function)
        return super()._function(function)

    def _array(self, value: np.ndarray | torch.Tensor) -> Any:
        if self.is_survey:
            return None
        flat = value.reshape(-1)
        return [value.shape, super()._array(flat[:: 1 + len(flat) // _MOST_VALUES])]
