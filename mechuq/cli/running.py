"""The commands that make runs, here or on Slurm: `run` and `study`, and `methods`, which lists what they apply."""

import inspect
import json
import shutil
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechuq
from mechuq.cli.flags import (
    Formats,
    TrustRemoteCode,
    assignments,
    listed,
    option,
    parsed,
    read_data,
    resumable,
    showing_log,
    with_flags,
)
from mechuq.errors import MechuqError
from mechuq.options import ALL, LOADING, among, run_arguments

if TYPE_CHECKING:
    from mechuq.methods.registry import Method
    from mechuq.study import Study

_FINISH = "Once all is done, the command without --only, --shard and --slurm does the rest and writes the report."
SHARDS = 4

DryRun = Annotated[bool, option("Only print the time, memory and disk that it needs.", "--dry-run")]
Shard = Annotated[str | None, option("Do only this share of the examples.", metavar="I/N")]
Slurm = Annotated[bool, option("Submit the shards as a Slurm job array.", "--slurm")]
Shards = Annotated[int | None, option(f"How many shards to submit. [default: {SHARDS}]")]
Sbatch = Annotated[list[str] | None, option("An option of sbatch, such as gpus=1 or mem=64G.", metavar="OPTION=VALUE")]

_WIDEST = 100
_FOOTER = """Run some with `mechuq run --methods a,b`, and change a setting with `--set NAME.KEY=VALUE`.
Every method also takes `limit`, and one that gives features takes `probe`."""


@with_flags(ALL)
def run(
    model: Annotated[str, option("A hub name or a folder.")],
    data: Annotated[str, option("A file, a dataset's name, or a run folder whose answers are to be scored.")],
    out: Annotated[Path, option("The run folder. Running again computes only what it lacks.")],
    trust_remote_code: TrustRemoteCode = False,
    dry_run: DryRun = False,
    shard: Shard = None,
    slurm: Slurm = False,
    shards: Shards = None,
    sbatch: Sbatch = None,
    **flags: Any,
) -> None:
    """Answer questions, apply methods, and store the results.

    An option that is left out takes the value that the run folder holds, or else the default of the data's task.
    """
    given = {name: value for name, value in locals().items() if name != "flags"} | flags
    _require_one_way(shard, slurm, shards, sbatch)
    values = parsed(flags)
    examples = read_data(data, out, values)
    from mechuq.model.hub import require_model
    from mechuq.runs.folder import Folder
    from mechuq.runs.start import loading_as_stored, plan_run

    loading = loading_as_stored(Folder(out)) | among(LOADING, values)
    load = partial(mechuq.load, model, trust_remote_code=trust_remote_code, **loading)
    options: dict[str, Any] = run_arguments(values) | {"shard": shard}
    if dry_run:
        print(mechuq.dry_run(load, examples, out, **options))
    elif slurm:
        helper_models = plan_run(load, examples, out, **options).hub_models
        require_model(model, values.get("revision"))
        for name in helper_models:
            require_model(name)
        _submit_shards(run, given, out)
    else:
        with resumable():
            print(mechuq.run(load, examples, out, **options).summary())


def study(
    file: Annotated[Path, typer.Argument(help="A study file, in TOML.")],
    out: Annotated[Path | None, option("For the runs and the report. [default: runs/<the file's name>]")] = None,
    data_folder: Annotated[Path | None, option("Where its data files lie. [default: beside it]")] = None,
    only: Annotated[str | None, option("Make only these runs, with commas between, and no report.")] = None,
    limit: Annotated[int | None, option("Take at most so many examples a run, for a trial.")] = None,
    figures: Annotated[
        Path | None, option("Publish figures and their numbers here. With --only, add those runs.")
    ] = None,
    replaced: Annotated[
        str | None, option("Published runs that --figures may drop or replace, with commas between.", "--replace")
    ] = None,
    formats: Formats = "pdf,svg,png",
    device: Annotated[str | None, option(LOADING["device"].help)] = None,
    trust_remote_code: TrustRemoteCode = False,
    dry_run: DryRun = False,
    shard: Shard = None,
    slurm: Slurm = False,
    shards: Shards = None,
    sbatch: Sbatch = None,
) -> None:
    """Make the runs that a file lists, and their report. Running again computes only what is missing."""
    given = dict(locals())
    _require_one_way(shard, slurm, shards, sbatch)
    from mechuq.plots.export import require_formats
    from mechuq.study import read_study

    require_formats(listed(formats))
    whole = read_study(file, out, data_folder).overridden(limit, device)
    whole, names = replace(whole, trust_remote_code=trust_remote_code), listed(only)
    if dry_run:
        _print_estimates(whole, names, shard)
    elif slurm:
        whole.check(names)
        _submit_shards(study, given, whole.out)
        print(_FINISH)
    else:
        with resumable():
            runs = whole.run(names, shard)
        if not (names or shard):
            print(whole.report(runs, listed(formats), figures, listed(replaced)).resolve())
        elif figures and not shard:
            whole.publish(runs, figures, ["svg"] if listed(formats) else [], listed(replaced))
            print((figures.expanduser() / "README.md").resolve())
        else:
            print(_FINISH)


def _print_estimates(whole: "Study", names: list[str], shard: str | None) -> None:
    from tqdm.auto import tqdm

    seconds = 0.0
    for name, estimate in whole.dry_run(names, shard):
        print(f"{name}\n{estimate or 'It can be timed once the answers that it scores exist.'}\n")
        seconds += estimate.seconds + estimate.start_seconds if estimate else 0
    print(f"In all: about {tqdm.format_interval(seconds)}, before the report.")


def _require_one_way(shard: str | None, slurm: bool, shards: int | None, sbatch: list[str] | None) -> None:
    if (slurm and shard) or (not slurm and (shards is not None or sbatch)):
        raise MechuqError("Give either --shard I/N, or --slurm with --shards and --sbatch.")


def _submit_shards(command: Callable[..., None], given: dict[str, Any], out: Path) -> None:
    """Queue a command with the arguments that it was `given`, once for each shard."""
    from mechuq.runs.slurm import submit

    out = out.expanduser().resolve()
    logs = out.with_name(f"{out.name}-slurm")
    work = partial(_do_shard, command, given)
    shards = SHARDS if given["shards"] is None else given["shards"]
    jobs = submit(work, shards, logs, assignments("--sbatch", given["sbatch"]))
    print(f"Submitted job {jobs[0].job_id.partition('_')[0]}, in {len(jobs)} shards. Its logs go to {logs}.")


def _do_shard(command: Callable[..., None], given: dict[str, Any], shard: str) -> None:
    with showing_log():
        command(**given | {"shard": shard, "slurm": False, "shards": None, "sbatch": None})


def methods(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these methods.")] = None,
) -> None:
    """List the methods, with their cost and settings."""
    from mechuq.methods.config import configure

    width = min(shutil.get_terminal_size().columns, _WIDEST)
    for config in sorted(configure(names or "all", {}), key=lambda config: config.name):
        print(config.name)
        for line in _description(config.method):
            print(textwrap.fill(line, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False))
        print()
    print(_FOOTER)


def _description(method: "Method") -> list[str]:
    from mechuq.probes import probe_kind

    summary = (inspect.getdoc(method.function) or "").splitlines()[:1]
    needs_labels = method.probe is not None and probe_kind(method.probe).target is None
    labels = f"Needs labels, to train the {method.probe} probe." if needs_labels else "Needs no labels."
    settings = ", ".join(f"{key}={_as_typed(value)}" for key, value in method.defaults.items())
    return [*summary, labels, *([f"Settings: {settings}"] if settings else [])]


def _as_typed(value: object) -> str:
    """As `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
