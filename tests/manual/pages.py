"""The pages and notebooks whose code is run: this tree's, or those of the tree that `MECHUQ_MANUAL` names."""

import os
import re
from pathlib import Path

import nbformat

REPOSITORY = Path(__file__).parents[2]
ROOT = Path(os.environ.get("MECHUQ_MANUAL", REPOSITORY)).resolve()
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```" in page.read_text("utf-8")]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def blocks(page):
    """Each block's language and code."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def code_cells(notebook):
    return [cell for cell in nbformat.read(notebook, as_version=4).cells if cell.cell_type == "code"]


def quoted_texts():
    """The string literals of all that code."""
    code = [code for page in PAGES for _, code in blocks(page)]
    code += [cell.source for notebook in NOTEBOOKS for cell in code_cells(notebook)]
    return re.findall(r'"([^"\n]*)"', "\n".join(code))
