"""HTML views that show alike in Jupyter and as a file. They hold their own style and script, so they work offline."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, Template

from mechuq.errors import MechuqError

_OURS = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mechuq">'
_PAGE = """
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title | truncate(80) }}</title>
<style>body { max-width: 1240px; margin: 24px auto; padding: 0 16px; background: #fff; }</style>
{{ view | safe }}"""


@cache
def _environment(folder: Path) -> Environment:
    environment = Environment(loader=FileSystemLoader(folder), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render(template: Path, /, **values: Any) -> str:
    """Fill in a Jinja template, escaping every value. It may include the files that lie beside it."""
    return _environment(template.parent).get_template(template.name).render(**values)


def require_replaceable(path: Path) -> None:
    """Refuse a file that is there already, unless `write_page` wrote it."""
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_OURS)) != _OURS.encode():
                raise MechuqError(f"{path} was not written by mechuq, and would be replaced: choose another file.")


def write_page(path: str | Path, title: str, view: str) -> None:
    """Write an HTML view as a whole page. Only an earlier such page is replaced."""
    require_replaceable(path := Path(path).expanduser())
    page = Template(_OURS + _PAGE, autoescape=True).render(title=title, view=view).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page)
