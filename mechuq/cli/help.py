"""`--help`, with the options under headings. They go by name, so a command needs nothing of its own for that."""

from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand

from mechuq.options import DECODING, LOADING, READING, STYLE

_MAIN = "Options"
_HEADINGS: dict[str, Collection[str]] = {
    "Methods and labels": ("methods", "settings", "preset", "label", "recompute", "harmless"),
    "Which examples": ("only", "limit", "seed", "unanswerable"),
    "Reading the data": READING,
    "The prompt": ("shots", "first_shots", *STYLE),
    "Where an answer ends": DECODING,
    "Your own file": ("file", "column", "threshold", "encoding"),
    "A language model as judge": (
        "judge", "replies", "base_url", "key_variable", "instruction", "max_tokens", "temperature", "at_once",
        "retries",
    ),
    "Abstaining": ("max_error", "confidence", "hold_out"),
    "Figures": ("figures", "formats", "everything", "width", "font", "names"),
    "Loading the model": (*LOADING, "trust_remote_code"),
    "Long runs and many machines": ("dry_run", "batch_size", "shard", "slurm", "shards", "sbatch"),
}  # fmt: skip


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        optional = {str(one.name) for one in parameters if not one.required}
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", _MAIN, *_HEADINGS)}
        for one in parameters:
            if row := one.get_help_record(ctx):
                is_argument = one.param_type_name == "argument"
                sections["Arguments" if is_argument else _heading(str(one.name), optional)].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _heading(name: str, optional: set[str]) -> str:
    """Of the headings that list an option, the one with most of the command's others. None is made for one alone."""
    sizes = {heading: len(optional & {*names}) for heading, names in _HEADINGS.items() if name in optional & {*names}}
    return max((heading for heading in sizes if sizes[heading] > 1), key=sizes.__getitem__, default=_MAIN)
