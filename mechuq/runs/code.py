"""A digest of a user's method, which tells whether it has been edited.

1. From the function, follow the names that it reads to the user's own functions, classes, modules and constants.
2. Leave out the values that this code changes itself, such as a cache or a counter. Libraries count by name alone.
3. Digest the bytecode, which is what runs even if the file has been saved since. It has no comments or line numbers.
4. Bytecode differs between versions of Python, so digest the source too, where there is one.
"""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from mechuq.methods.registry import Method
from mechuq.runs.bytecode import changed_names, read_names, steps
from mechuq.runs.recipe import Recipe
from mechuq.runs.schema import is_same_code
from mechuq.storing import digest

Code = dict[str, str | None]
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")


def describe_code(*functions: Callable[..., Any] | None) -> Code:
    package = str(getattr(functions[0], "__module__", "")).partition(".")[0]
    survey = Walk(package, steps)
    survey.describe(functions)
    found: Code = {"python": sys.implementation.cache_tag, "source": None}
    found["bytecode"] = digest(Walk(package, steps, survey.changed).describe(functions))
    with suppress(OSError, SyntaxError):  # code that was typed at a prompt has no source
        found["source"] = digest(Walk(package, _source, survey.changed).describe(functions))
    return found


def warn_if_edited(recipe: Recipe, method: Method) -> None:
    if recipe.code and not is_same_code(recipe.code, describe_code(method.function, method.prepare)):
        message = f"The code of {recipe.name} has changed since this detector was fitted, so its risks may be off."
        warnings.warn(message, stacklevel=2)


class Walk:
    """Turns a function, and all that it reaches, into plain data. `text_of` does so for one piece of code."""

    def __init__(self, package: str, text_of: Callable[[CodeType], Any], state: set[str] | None = None) -> None:
        self.package, self.text_of, self.state = package, text_of, state or set()
        self.changed: set[str] = set()
        self.seen: dict[int, tuple[int, Any]] = {}  # which keeps each value alive, so that no id is used twice

    def describe(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | Number | np.generic | PurePath | Enum | range | slice):
            return f"{type(value).__name__} {value!s}"
        if isinstance(value, re.Pattern):
            return self.describe((value.pattern, value.flags))
        if isinstance(value, tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(str(Walk(self.package, self.text_of, self.state).describe(item)) for item in value)
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        return self._compound(value)

    def _compound(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            return self.describe(tuple(value.items() if isinstance(value, dict) else value))
        if isinstance(value, np.ndarray | torch.Tensor):
            return self._array(value)
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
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
        if is_own or kind is SimpleNamespace:
            return [self.describe(kind), self._named(getattr(value, "__dict__", {}))]
        return _name(value)

    def _function(self, function: FunctionType) -> Any:
        code, reached = function.__code__, {}
        self.changed |= changed_names(code)
        scope, names = function.__globals__ | dict(_closure(function)), read_names(code)
        for name in names.variables & scope.keys():
            reached[name] = value = scope[name]
            if isinstance(value, ModuleType) and self._is_own(value.__name__, getattr(value, "__file__", None)):
                reached |= {f"{name}.{key}": vars(value)[key] for key in names.attributes & vars(value).keys()}
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        return [self.text_of(code), self._named(reached), self._named(defaults | (function.__kwdefaults__ or {}))]

    def _named(self, values: Mapping[str, Any]) -> Any:
        def is_state(name: str) -> bool:
            return name.rpartition(".")[2] in self.state

        return [(name, self.describe(values[name])) for name in sorted(values) if not is_state(name)]

    def _array(self, value: np.ndarray | torch.Tensor) -> Any:
        array = value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value
        if array.dtype == object:
            return self.describe(array.tolist())
        return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]

    def _is_own(self, module: str | None, file: str | None) -> bool:
        if str(module).partition(".")[0] == self.package:
            return True
        return file is not None and not file.startswith(_LIBRARIES) and not re.search(r"(site|dist)-packages", file)


def _name(value: Any) -> str:
    """Of a library's function or class, or of the class of its object."""
    return value.__name__ if isinstance(value, type) or inspect.isroutine(value) else type(value).__name__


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


def _source(code: CodeType) -> str:
    """Without comments, docstrings, decorators and layout."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list, node.body = [], node.body[1:] if ast.get_docstring(node) else node.body
    return ast.unparse(tree)
