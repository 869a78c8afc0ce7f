"""Brings into the site what lies outside docs/, and the commands' help. Links are written for the repository."""

import re
from pathlib import Path

import typer
from mkdocs.structure.files import File

from mechuq.cli import app

ROOT = Path(__file__).parents[1]
HELP = "<!-- The site has every command's help here. -->"
OUTSIDE = [
    "README.md", "CHANGELOG.md", "CITATION.cff", "LICENSE", "figures/[!.]*.*", "figures/tables/*", "notebooks/*.ipynb",
    "studies/*.*", "benchmarks/README.md", "benchmarks/[!_]*/*.*", "training/README.md",
    "mechuq/detector/shipped/README.md",
]  # fmt: skip


def on_files(files, config):
    for path in [path for pattern in OUTSIDE for path in ROOT.glob(pattern)]:
        files.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown, page, **context):
    """In the site, docs/ and the repository's root are one folder."""
    if Path(page.file.abs_src_path).is_relative_to(ROOT / "docs"):
        markdown = markdown.replace("](../", "](")
    else:
        markdown = re.sub(r"\]\(((?:\.\./)*)docs/", r"](\1", markdown)
    return markdown.replace(HELP, every_help()) if HELP in markdown else markdown


def every_help():
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        context = command.context_class(command, info_name=f"mechuq {name}", terminal_width=100)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)
