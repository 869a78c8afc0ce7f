"""The lock files of a run folder.

The system frees the locks of a process that is killed. On a file system that has no locks, filelock writes its owner
into the file in their place, and such a file outlives a kill on another machine. So a holder keeps touching its file,
and one that has not been touched for minutes is taken over.
"""

import errno
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mechuq.errors import MechuqError

TOUCH_EVERY_SECONDS, ABANDONED_AFTER_SECONDS = 20, 300


class ReadOnlyError(MechuqError):
    """A folder would have to be changed, and cannot be."""


@contextmanager
def holding(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock. Without `wait`, filelock's `Timeout` is raised if another process has it."""
    lock, released = _acquire(path, wait), threading.Event()
    threading.Thread(target=_keep_touching, args=(path, released), daemon=True).start()
    try:
        yield
    finally:
        released.set()
        lock.release()


def _acquire(path: Path, wait: bool) -> FileLock:
    lock = FileLock(path)
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_if_abandoned(path)
            lock.acquire(timeout=TOUCH_EVERY_SECONDS if wait else 0)
            return lock
        except Timeout:
            if not wait:
                raise
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            raise ReadOnlyError(
                f"{path.parent} is read-only: to add to it, work on a copy that you can write."
            ) from error


def _remove_if_abandoned(path: Path) -> None:
    with suppress(FileNotFoundError):
        status = path.stat()
        names_an_owner = status.st_size > 0  # the file of a real lock is empty
        if names_an_owner and time.time() - status.st_mtime > ABANDONED_AFTER_SECONDS:
            path.unlink()


def _keep_touching(path: Path, released: threading.Event) -> None:
    while not released.wait(TOUCH_EVERY_SECONDS):
        with suppress(OSError):
            os.utime(path)
