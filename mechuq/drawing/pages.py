"""HTML views that show alike in Jupyter and as a file. They hold their own style and script, so they work offline."""

import html
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, Template
from plotly.colors import hex_to_rgb

from mechuq.drawing.style import WRONG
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


def coloured_answer(tokens: Sequence[str], values: Sequence[float], caption: str, above: str = "") -> str:
    """HTML in which each token is shaded by its value. The scale runs from 0 to the largest value, or at least 1."""
    top, (red, green, blue) = max([1.0, *values]), hex_to_rgb(WRONG)
    spans = "".join(
        f'<span title="{value:.2f}" style="background:rgba({red},{green},{blue},{max(value, 0) / top:.2f})">'
        f"{html.escape(token)}</span>"
        for token, value in zip(tokens, values, strict=True)
    )
    # Jupyter would typeset text between dollar signs, but for these classes.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f'<small style="color:#666">{html.escape(above)}</small>'
        f'<div style="white-space:pre-wrap;font-size:1.2em;line-height:1.7">{spans or "<i>(empty answer)</i>"}</div>'
        f"<small>{html.escape(caption)} (unshaded 0, darkest {top:.1f})</small></div>"
    )
