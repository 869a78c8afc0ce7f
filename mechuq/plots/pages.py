"""Views that show alike in Jupyter and as a file. They hold their own style and script, so they work offline."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from mechuq.errors import MechuqError
from mechuq.storing import write_whole

_OURS = b'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mechuq">'


@cache
def _environment() -> Environment:
    return Environment(loader=PackageLoader("mechuq.plots"), autoescape=True, trim_blocks=True, lstrip_blocks=True)


def rendered(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def require_replaceable(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_OURS)) != _OURS:
                raise MechuqError(f"{path} was not written by mechuq, and would be replaced: choose another file.")


def write_page(path: str | Path, title: str, view: str) -> None:
    """A view as a whole page. Only an earlier such page is replaced."""
    require_replaceable(path := Path(path).expanduser())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, _OURS + rendered("page.html", title=title, view=Markup(view)).encode())
