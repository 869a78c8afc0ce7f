"""A folder of output, in which mechuq replaces only the files that it wrote, and that nobody has edited since."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from mechuq.errors import MechuqError
from mechuq.storing import write_whole

_LISTING = ".mechuq-report.json"
_PLACES = ("*", "figures/*", "tables/*")
_CHECKOUT_SECONDS = 2  # git and cp give the files of one folder times that differ by less

Listing = dict[str, list[str]]  # the digests that each file may have


def require_replaceable(out: Path, main: str) -> None:
    """Refuse a folder that holds edited files, or output of another kind. `main` is the file that marks this kind."""
    if out.exists() and not out.is_dir():
        raise MechuqError(f"{out} is a file: choose a folder.")
    listing = _read_listing(out)
    if listing and main not in listing:
        raise MechuqError(f"{out} holds other output of mechuq's, which would be lost: choose another folder.")
    if (out / main).exists() and main not in listing:
        raise _foreign(out / main)
    for name in sorted(_present(out) & listing.keys()):
        if _digest((out / name).read_bytes()) not in listing[name]:
            raise edited(out / name)


def replace(out: Path, main: str, contents: Mapping[str, bytes]) -> None:
    """Write these files, and delete the earlier ones, so that none of those passes for a new one."""
    require_replaceable(out, main)
    earlier, present = _read_listing(out), _present(out)
    if foreign := sorted(present.intersection(contents) - earlier.keys()):
        raise _foreign(out / foreign[0])
    out.mkdir(parents=True, exist_ok=True)
    listing = {name: [_digest(content)] for name, content in contents.items()}
    # Should the writing stop halfway, the old files and the new are both known as ours.
    _write_listing(out, earlier | {name: earlier.get(name, []) + own for name, own in listing.items()})
    for name, content in contents.items():
        write_whole(out / name, content)
    for name in (present & earlier.keys()) - contents.keys():
        (out / name).unlink()
    _write_listing(out, listing)


def has_digests(out: Path) -> bool:
    """Older versions listed only the files' names."""
    return isinstance(_stored_listing(out), dict)


def edited(path: Path) -> MechuqError:
    return MechuqError(f"{path} has been edited, and would be replaced: rename it, or choose another folder.")


def _foreign(path: Path) -> MechuqError:
    return MechuqError(f"{path} was not written by mechuq, and would be replaced: choose another folder.")


def _stored_listing(out: Path) -> Listing | list[str]:
    try:
        return json.loads((out / _LISTING).read_bytes()) if (out / _LISTING).is_file() else {}
    except ValueError as error:
        raise MechuqError(f"{out / _LISTING} is damaged: restore it, or choose another folder.") from error


def _read_listing(out: Path) -> Listing:
    if isinstance(stored := _stored_listing(out), dict):
        return stored
    # A list of names was written after its files, so a file that is newer has been edited.
    written = (out / _LISTING).stat().st_mtime + _CHECKOUT_SECONDS
    untouched = {name for name in _present(out) if (out / name).stat().st_mtime <= written}
    return {name: [_digest((out / name).read_bytes())] if name in untouched else [] for name in stored}


def _write_listing(out: Path, listing: Listing) -> None:
    write_whole(out / _LISTING, json.dumps(listing, indent=1, sort_keys=True).encode())


def _present(out: Path) -> set[str]:
    return {path.relative_to(out).as_posix() for place in _PLACES for path in out.glob(place)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]  # git may change line ends
