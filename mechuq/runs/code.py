"""A digest of a user's method or hook, which tells whether it has been edited.

1. From the function, follow the names that it reads to the user's own functions, classes, modules and values.
2. Hash each of them under its path, such as `mine.CONFIG.scale`. A library's code counts by its name alone.
3. Do so with the compiled code, which is what runs even if the file has been saved since, and again with the source,
   which is the same in every version of Python.
4. Two digests are compared on the paths that both have. A run drops those whose values it saw the code change, such as
   a cache or a counter.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from numbers import Number
from pathlib import Path, PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NotRequired, TypedDict

import joblib
import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator

from mechuq.storing import digest

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
_LIBRARIES = ("mechuq", "torch", "transformer_lens")
# These depend on the layout of the source, or on whether a module was imported in the same cell of a notebook.
_INCIDENTAL_STEPS = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME")
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_STEPS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_MOST_KEYS = 32  # a larger dict is hashed whole


class Code(TypedDict):
    """Hashes of the whole, by bytecode and by source. `parts` has, for each of the two, a hash of every path."""

    python: str
    bytecode: str
    source: str | None
    parts: NotRequired[dict[str, dict[str, str]]]


def describe_code(*functions: Callable[..., Any] | None) -> Code:
    """The digest of some functions, and of all that they read."""
    forms = {"bytecode": Walk(functions[0], _instructions).describe(functions)}
    with suppress(OSError, SyntaxError):  # code that was typed at a prompt has no source
        forms["source"] = Walk(functions[0], _source).describe(functions)
    return Code(
        python=sys.implementation.cache_tag,
        bytecode=digest(forms["bytecode"]),
        source=digest(forms["source"]) if "source" in forms else None,
        parts={form: dict(_hashes(description, ())) for form, description in forms.items()},
    )


def is_same_code(then: Code, now: Code) -> bool:
    """Bytecode can be compared only within one version of Python."""
    form: Literal["bytecode", "source"] = "bytecode" if then["python"] == now["python"] else "source"
    first, second = (code.get("parts", {}).get(form) for code in (then, now))
    if not first or not second:
        return now[form] is not None and then[form] == now[form]
    return all(first[path] == second[path] for path in first.keys() & second.keys())


def without_state(stored: Code, before: Code, after: Code) -> Code:
    """`stored`, without the paths whose values changed while the code ran."""
    parts = {}
    for form, hashes in stored.get("parts", before["parts"]).items():
        first, second = (code["parts"].get(form, {}) for code in (before, after))
        parts[form] = {path: value for path, value in hashes.items() if first.get(path) == second.get(path)}
    return stored | {"parts": parts}


class Named(list[tuple[str, Any]]):
    """Descriptions that each have a name, and so a path and a hash of their own."""


class Internals(Named):
    """Variables whose names are no part of their owner's hash: code may define a global, and a library rename one."""


def _hashes(description: Any, path: tuple[object, ...]) -> Iterator[tuple[str, str]]:
    """The paths are hashed too, since a cache's keys may be private."""
    parts: list[tuple[tuple[object, ...], Any]] = []

    def outline(node: Any, place: tuple[object, ...]) -> Any:
        if isinstance(node, Named):
            parts.extend(((*place, name), value) for name, value in node)
            return None if isinstance(node, Internals) else [name for name, _ in node]
        return [outline(item, (*place, index)) for index, item in enumerate(node)] if isinstance(node, list) else node

    yield digest(path)[:8], digest(outline(description, path))
    for place, value in parts:
        yield from _hashes(value, place)


class Walk:
    """Turns a function, and all that it reaches, into plain data. `text_of` does so for one piece of code."""

    def __init__(self, start: Any, text_of: Callable[[CodeType], Any]) -> None:
        while isinstance(start, partial):
            start = start.func
        self.start, self.text_of = start, text_of
        self.package = str(getattr(start, "__module__", "")).partition(".")[0]
        self.seen: dict[int, tuple[int, Any]] = {}  # which keeps each value alive, so that no id is used twice

    def describe(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | Number | np.generic | PurePath | Enum | range | slice):
            return f"{type(value).__name__} {value!s}"
        if isinstance(value, re.Pattern):
            return self.describe((value.pattern, value.flags))
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(str(Walk(self.start, self.text_of).describe(item)) for item in value)
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        return self._compound(value)

    def _compound(self, value: Any) -> Any:
        if isinstance(value, dict) and len(value) <= _MOST_KEYS and all(isinstance(key, str) for key in value):
            return Named((self.describe(key), self.describe(item)) for key, item in value.items())
        if isinstance(value, list | dict | deque):
            return self.describe(tuple(value.items() if isinstance(value, dict) else value))
        if isinstance(value, np.ndarray) and value.dtype == object:
            return self.describe(value.tolist())
        if isinstance(value, np.ndarray | torch.Tensor):
            return [value.shape, _array_hash(value)]
        if isinstance(value, partial):
            return self._partial(value)
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | type | None):
            return self.describe((value.__name__, value.__self__))
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, FunctionType) and self._is_own(value.__module__, value.__code__.co_filename):
            return self._function(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # under a library's decorator
            return self.describe(wrapped if callable(wrapped) else value.__wrapped__)
        kind = value if isinstance(value, type) else type(value)
        is_own = self._is_own(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None))
        if is_own and value is kind:
            return [self._named(_written_in(kind)), self.describe(kind.__bases__)]
        if is_own or kind in (SimpleNamespace, Namespace):
            return [self.describe(kind), self._named(_attributes(value))]
        return self._library_object(value)

    def _partial(self, value: partial[Any]) -> Any:
        arguments = Named((str(index), self.describe(item)) for index, item in enumerate(value.args))
        keywords = self._named(value.keywords)
        return [self.describe(value.func), arguments, Internals(keywords) if _is_library_hook(value.func) else keywords]

    def _library_object(self, value: Any) -> Any:
        """By its content, if it is of a kind that holds weights or data, and else by its name."""
        name = _name(value)
        if _is_library_hook(value):
            return Internals(self._named(dict(_closure(value)) | {"defaults": value.__defaults__}))
        if isinstance(value, torch.nn.Module) and not _is_of_a_language_model(value):
            return [repr(value), self.describe(tuple(value.state_dict().items()))]
        if isinstance(value, BaseEstimator | pd.DataFrame | pd.Series):
            return [name, joblib.hash(value)]
        if name == "ActivationCache":
            return [name, self.describe(dict(value.items()))]
        if is_dataclass(type(value)):
            return [name, self._named(_attributes(value))]
        return name

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
        variables = {step.argval for step in steps if step.opname in _VARIABLE_STEPS}
        attributes = {step.argval for step in steps if step.opname in (*_ATTRIBUTE_STEPS, "IMPORT_FROM")}
        scope = function.__globals__ | dict(_closure(function))
        values = {name: scope[name] for name in variables & scope.keys()}
        values |= dict(self._own_imports({step.argval for step in steps if step.opname == "IMPORT_NAME"}))
        reached = dict(self._within_modules(values, attributes))
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        return [
            self.text_of(code),
            Internals(self._named(reached)),
            self._named(defaults | (function.__kwdefaults__ or {})),
        ]

    def _own_imports(self, names: set[str]) -> Iterator[tuple[str, ModuleType]]:
        """The user's modules among those that a function imports when it is called."""
        for name in names:
            with suppress(ImportError, ValueError):
                spec = find_spec(name.partition(".")[0])
                if spec and self._is_own(spec.name, _file_of(spec)):
                    yield name, import_module(name)

    def _within_modules(
        self, values: Mapping[str, Any], attributes: set[str], outer: tuple[ModuleType, ...] = ()
    ) -> Iterator[tuple[str, Any]]:
        """The values, and these attributes of the user's modules among them, such as `project.config.SCALE`."""
        for name, value in values.items():
            yield name, value
            if isinstance(value, ModuleType) and value not in outer and self._is_own(value.__name__, _file_of(value)):
                inner = {f"{name}.{key}": vars(value)[key] for key in attributes & vars(value).keys()}
                yield from self._within_modules(inner, attributes, (*outer, value))

    def _named(self, values: Mapping[str, Any]) -> Named:
        return Named((name, self.describe(values[name])) for name in sorted(values))

    def _is_own(self, module: str | None, file: str | None) -> bool:
        if str(module).partition(".")[0] == self.package and self.package not in _LIBRARIES:
            return True
        is_installed = file is None or file.startswith(_LIBRARY_FOLDERS) or re.search(r"(site|dist)-packages", file)
        return not is_installed


def _name(value: Any) -> str:
    """The name of a function or class, or of an object's class."""
    return value.__name__ if isinstance(value, type) or inspect.isroutine(value) else type(value).__name__


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}  # a pair, if it has slots


def _file_of(module: ModuleType | ModuleSpec) -> str | None:
    """A module's file, or the folder of a package that has no `__init__.py`."""
    if isinstance(module, ModuleSpec):
        return module.origin if module.has_location else next(iter(module.submodule_search_locations or ()), None)
    return _file_of(module.__spec__) if module.__spec__ else vars(module).get("__file__")


def _is_library_hook(value: Any) -> bool:
    return isinstance(value, FunctionType) and str(value.__module__).startswith(("mechuq.hooks", "transformer_lens"))


def _is_of_a_language_model(module: torch.nn.Module) -> bool:
    """The run's own model is known by its fingerprint, and is too large to hash again."""
    return any(type(inner).__module__.startswith(("transformer_lens.", "transformers.")) for inner in module.modules())


def _array_hash(array: np.ndarray | torch.Tensor) -> str:
    if isinstance(array, np.ndarray):
        return hashlib.sha256(array.tobytes()).hexdigest()
    hashed = hashlib.sha256()
    for piece in array.detach().flatten().split(2**22):
        hashed.update(piece.cpu().double().numpy().tobytes())
    return hashed.hexdigest()


def _written_in(kind: type) -> dict[str, Any]:
    """A class's attributes, without those that Python and dataclasses add."""
    special = ("__init__", "__post_init__", "__call__", "__getitem__")
    found = {name: value for name, value in vars(kind).items() if name in special or not name.startswith("__")}
    generated = "__dataclass_fields__" in vars(kind)
    return {name: value for name, value in found.items() if not (generated and name == "__init__")}


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            yield name, cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> list[Any]:
    """Compiled code without its line numbers: the arguments, the steps and the `try` blocks."""
    bytecode = dis.Bytecode(code)
    kept = [step for step in bytecode if step.opname not in _INCIDENTAL_STEPS]

    def index(offset: int) -> int:
        return sum(step.offset < offset for step in kept)

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return index(step.argval)
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else repr(step.argval)

    steps = [("LOAD_ATTR" if step.opname in _ATTRIBUTE_STEPS else step.opname, operand(step)) for step in kept]
    blocks = [[*map(index, (entry.start, entry.end, entry.target))] for entry in bytecode.exception_entries]  # type: ignore[attr-defined]
    return [code.co_varnames[: code.co_argcount], steps, blocks]


def _source(code: CodeType) -> str:
    """Source code without comments, docstrings, decorators and layout."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list, node.body = [], node.body[1:] if ast.get_docstring(node) else node.body
    return ast.unparse(tree)
