"""Whether a hook may change an activation, from its bytecode. It is never called, and in doubt it may."""

import dis
from collections.abc import Collection
from itertools import pairwise
from types import CodeType

from mechuq.runs.bytecode import nested, start_of

_RETURNING_NONE = ("append", "appendleft", "extend", "insert", "update", "print", "__setitem__")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")
_OUTSIDE = ("LOAD_GLOBAL", "LOAD_NAME")


def returns_a_change(code: CodeType, activation: str | None) -> bool:
    """Whether it returns anything but None, or the argument named `activation` as it came."""
    steps = list(dis.get_instructions(code))
    is_rebound = any(step.opname.startswith("STORE_") and activation in _names(step) for step in steps)
    empty_calls = {start_of(step) for step in steps if step.opname != "LOAD_CONST" and step.argval in _RETURNING_NONE}

    def is_no_change(step: dis.Instruction) -> bool:
        if step.opname == "LOAD_CONST":
            return step.argval is None
        if step.opname.startswith("CALL"):
            return start_of(step) in empty_calls
        return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval == activation and not is_rebound

    returns = [(before, step) for before, step in pairwise(steps) if step.opname == "RETURN_VALUE"]
    return any(step.is_jump_target or not is_no_change(before) for before, step in returns)


def writes_in_place(code: CodeType, bound: Collection[str]) -> bool:
    """Whether it changes something that a pass may have given it: any local variable but the `bound` arguments."""
    outside = {*code.co_freevars, *bound}
    for inner in nested(code):
        steps = list(dis.get_instructions(inner))
        # A change starts at the same place in the source as the name of what it changes.
        own = {
            start_of(step)
            for step in steps
            if step.opname in _OUTSIDE
            or (step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval in outside)
        }
        changes = [s for s in steps if s.opname in _STORES or (s.opname == "BINARY_OP" and s.argrepr.endswith("="))]
        if any(start_of(step) not in own for step in changes) or _calls_in_place(inner):
            return True
    return False


def _calls_in_place(code: CodeType) -> bool:
    """As torch spells it: `x.zero_()`, `out=x` or `inplace=True`."""
    keywords = {name for constant in code.co_consts if isinstance(constant, tuple) for name in constant}
    methods = [name for name in code.co_names if name.endswith("_") and not name.endswith("__")]
    return bool(methods or keywords & {"out", "inplace"})


def _names(step: dis.Instruction) -> tuple[object, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
