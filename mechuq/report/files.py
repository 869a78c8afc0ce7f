"""A folder of results, in which mechuq replaces its own earlier files and nobody else's."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mechuq.errors import MechuqError
from mechuq.storing import write_whole

_LISTING = ".mechuq-report.json"
_PLACES = ("*", "figures/*", "tables/*")


def _listed(out: Path) -> set[str]:
    listing = out / _LISTING
    return set(json.loads(listing.read_bytes())) if listing.is_file() else set()


def _present(out: Path) -> set[str]:
    return {path.relative_to(out).as_posix() for place in _PLACES for path in out.glob(place)}


def require_free(out: Path, names: Collection[str]) -> None:
    if out.exists() and not out.is_dir():
        raise MechuqError(f"{out} is a file: a report needs a folder.")
    if foreign := sorted(_present(out).intersection(names) - _listed(out)):
        raise MechuqError(
            f"{out / foreign[0]} was not written by mechuq, and would be replaced: choose another folder."
        )


@contextmanager
def claim(out: Path, names: Collection[str]) -> Iterator[None]:
    """Clear away the last report, so that none of its figures passes for a new one, and list the files to come."""
    require_free(out, names)
    for name in _present(out) & _listed(out):
        (out / name).unlink()
    for folder in {(out / name).parent for name in names}:
        folder.mkdir(parents=True, exist_ok=True)
    _list(out, names)
    try:
        yield
    finally:  # a figure that was not exported leaves its name free
        for name in _present(out).intersection(names):
            if not (out / name).stat().st_size:
                (out / name).unlink()
        _list(out, _present(out).intersection(names))


def replace(out: Path, contents: Mapping[str, bytes]) -> None:
    with claim(out, contents):
        for name, content in contents.items():
            (out / name).write_bytes(content)


def _list(out: Path, names: Collection[str]) -> None:
    write_whole(out / _LISTING, json.dumps(sorted(names)).encode())
