"""The templates of the results' views."""

from pathlib import Path
from typing import Any

from mechuq.drawing.pages import render


def rendered(template: str, **values: Any) -> str:
    return render(Path(__file__).parent / "templates" / template, **values)
