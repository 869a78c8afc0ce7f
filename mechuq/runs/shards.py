"""Splitting a run between processes that share its folder."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import Timeout

from mechuq.errors import MechuqError
from mechuq.runs.locks import ABANDONED_AFTER_SECONDS, holding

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
        """Hold this shard of a folder."""
        suffix = f"-of-{self.count}.lock"
        own = folder / (f".collect-{self.index}{suffix}" if self.count > 1 else ".collect.lock")
        with ExitStack() as held:
            with holding(folder / ".claim.lock"):
                try:
                    held.enter_context(holding(own, wait=False))
                    # Shards of another count would answer some of the same examples.
                    for other in folder.glob(".collect*.lock"):
                        if other != own and not other.name.endswith(suffix):
                            with holding(other, wait=False):
                                pass
                except Timeout as error:
                    raise MechuqError(
                        f"Another process is already filling {folder}: to work side by side, each needs its own shard "
                        f"I/N, with the same N. If that process was killed, delete {error.lock_file}, or wait "
                        f"{ABANDONED_AFTER_SECONDS // 60} minutes."
                    ) from error
            yield
