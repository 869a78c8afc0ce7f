"""Splitting a run between processes that share its folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from mechuq.errors import MechuqError

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """Every `count`th example of the seeded sample, so that a larger limit moves none to another shard."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        """From "I/N". N/N is 0/N, so that shards can be counted from 0 or from 1."""
        if text is None:
            return cls()
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
        index, count = map(int, match.groups()) if match else (0, 0)
        if not count or index > count:
            raise MechuqError(f"A shard is written I/N, as in 2/8, with I no larger than N, and not {text!r}.")
        return cls(index % count, count)

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    @contextmanager
    def claim(self, folder: Path) -> Iterator[None]:
        """Hold this shard of a folder. The system frees the locks of a process that is killed."""
        folder.mkdir(parents=True, exist_ok=True)
        suffix = f"-of-{self.count}.lock"
        own = folder / (f".collect-{self.index}{suffix}" if self.count > 1 else ".collect.lock")
        with ExitStack() as held:
            with FileLock(folder / ".claim.lock"):
                try:
                    held.enter_context(FileLock(own, blocking=False))
                    # Shards of another count would answer some of the same examples.
                    for other in folder.glob(".collect*.lock"):
                        if other != own and not other.name.endswith(suffix):
                            with FileLock(other, blocking=False):
                                pass
                except Timeout as error:
                    raise MechuqError(
                        f"Another process is already filling {folder}: "
                        "to work side by side, each needs its own shard I/N, with the same N."
                    ) from error
            yield
