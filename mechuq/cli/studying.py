"""`mechuq study`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mechuq.cli.options import Device, DryRun, Formats, TrustRemoteCode, listed, option, resumable
from mechuq.cli.sharing import Sbatch, Shard, Shards, Slurm, require_one_way, submit_shards

if TYPE_CHECKING:
    from mechuq.study import Study

_FINISH = "Once all is done, the command without --only, --shard and --slurm does the rest and writes the report."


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
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
    dry_run: DryRun = False,
    shard: Shard = None,
    slurm: Slurm = False,
    shards: Shards = None,
    sbatch: Sbatch = None,
) -> None:
    """Make the runs that a file lists, and their report. Running again computes only what is missing."""
    given = dict(locals())
    require_one_way(shard, slurm, shards, sbatch)
    from mechuq.report.export import require_formats
    from mechuq.study import read_study

    require_formats(listed(formats))
    whole = read_study(file, out, data_folder).overridden(limit, device)
    whole, names = replace(whole, trust_remote_code=trust_remote_code), listed(only)
    if dry_run:
        _print_estimates(whole, names, shard)
    elif slurm:
        whole.check(names)
        submit_shards(study, given, whole.out)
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
