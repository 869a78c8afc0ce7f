"""The processes that share a run folder: its locks, and each one's shard of the examples.

The system frees the locks of a process that is killed. Where a file system has no locks, a lease takes their place:
its holder keeps renewing it, and it is taken over once a waiter has seen it stand still.
"""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from mechuq.errors import MechuqError

T = TypeVar("T")
_CLAIMS = (".collect*.lock", ".collect*.lease")
LEASE_SECONDS = 120.0  # longer than the minute for which a network file system may cache a file's time


class ReadOnlyError(MechuqError):
    """A folder would have to be changed, and cannot be."""


@contextmanager
def holding(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock. Without `wait`, filelock's `Timeout` is raised if another process has it."""
    try:
        lock = _acquired(path, wait)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise ReadOnlyError(f"{path.parent} is read-only: to add to it, work on a copy that you can write.") from error
    try:
        yield
    finally:
        lock.release()


def _acquired(path: Path, wait: bool) -> BaseFileLock:
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        lock = SoftFileLease(path.with_suffix(".lease"), lease_duration=LEASE_SECONDS)
        lock.acquire(timeout=-1 if wait else 1.25 * LEASE_SECONDS)
    return lock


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
                    for other in {path.with_suffix(".lock") for path in chain(*map(folder.glob, _CLAIMS))}:
                        if other != own and not other.name.endswith(suffix):
                            with holding(other, wait=False):
                                pass
                except Timeout as error:
                    raise MechuqError(
                        f"Another process is already filling {folder}: to work side by side, each needs its own shard "
                        "I/N, with the same N."
                    ) from error
            yield
