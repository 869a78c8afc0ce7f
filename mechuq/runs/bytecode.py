"""What a function's bytecode says: its steps, the names that it reads, and those whose values it changes."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# These depend on the layout of the source, or on whether a module was imported in the same cell of a notebook.
_INCIDENTAL = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_CHANGING_METHODS = {
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove",
    "setdefault", "update", "add_", "copy_",
}  # fmt: skip


class Names(NamedTuple):
    variables: set[str]
    attributes: set[str]


def steps(code: CodeType) -> list[Any]:
    """The instructions and the `try` blocks, with each jump counted in instructions."""
    bytecode = dis.Bytecode(code)
    kept = [step for step in bytecode if step.opname not in _INCIDENTAL]

    def index(offset: int) -> int:
        return sum(step.offset < offset for step in kept)

    def described(step: dis.Instruction) -> tuple[str, Any]:
        is_jump = step.opcode in dis.hasjrel
        name = "LOAD_ATTR" if step.opname in _ATTRIBUTES else step.opname
        return name, index(step.argval) if is_jump else _constant(step.argval)

    blocks = [[*map(index, (entry.start, entry.end, entry.target))] for entry in bytecode.exception_entries]  # type: ignore[attr-defined]
    return [code.co_varnames[: code.co_argcount], [described(step) for step in kept], blocks]


def read_names(code: CodeType) -> Names:
    found = [step for inner in nested(code) for step in dis.get_instructions(inner)]
    return Names(
        {step.argval for step in found if step.opname in _VARIABLES},
        {step.argval for step in found if step.opname in _ATTRIBUTES},
    )


def changed_names(code: CodeType) -> set[str]:
    """Such as `calls` in `global calls`, `cache` in `cache[key] = value` and `seen` in `self.seen.append(key)`."""
    names = set()
    for inner in nested(code):
        found = list(dis.get_instructions(inner))
        # A change starts at the same place in the source as the names of what it changes.
        places = {start_of(step) for step in found if _changes_a_container(step)}
        for step in found:
            is_container = step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" and start_of(step) in places
            is_rebound = step.opname == "STORE_GLOBAL" or (
                step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            )
            is_attribute = step.opname == "STORE_ATTR" and not code.co_name.endswith("init__")
            if is_container or is_rebound or is_attribute:
                names.add(step.argval)
    return names


def _changes_a_container(step: dis.Instruction) -> bool:
    is_call = step.opname in _ATTRIBUTES and step.argval in _CHANGING_METHODS
    return is_call or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


def start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return steps(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
