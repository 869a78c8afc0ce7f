"""Standing in for a model's `generate` while any watch is open, whatever the order in which they close.

A call goes through the watches that its own thread has opened, or, if there are none, through all of them. So each
thread of a server sees its own requests, and a watch still sees a `generate` that it starts in a thread for a streamer.
"""

import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

# It is given the `generate` to call, and then that call's arguments.
Around = Callable[..., Any]

_lock = threading.Lock()


class _StandIn:
    def __init__(self, inner: Any) -> None:
        update_wrapper(self, inner.generate, updated=())
        self.generate, self.was_own = inner.generate, "generate" in vars(inner)
        self.open: list[tuple[Around, threading.Thread]] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        generate, watches = self.generate, list(self.open)
        for around, _ in [pair for pair in watches if pair[1] is threading.current_thread()] or watches:
            generate = partial(around, generate)
        return generate(*arguments, **options)


def add(inner: Any, around: Around) -> None:
    with _lock:
        if not isinstance(inner.generate, _StandIn):
            inner.generate = _StandIn(inner)
        inner.generate.open.append((around, threading.current_thread()))


def remove(inner: Any, around: Around) -> None:
    with _lock:
        stand_in = inner.generate
        stand_in.open = [pair for pair in stand_in.open if pair[0] != around]
        if not stand_in.open:
            del inner.generate
            if stand_in.was_own:
                inner.generate = stand_in.generate
