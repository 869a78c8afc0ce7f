"""Sharing a command's work between processes: by hand with --shard, or as a Slurm job array."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from mechuq.cli.options import assignments, option
from mechuq.errors import MechuqError

SHARDS = 4

Shard = Annotated[str | None, option("Do only this share of the examples.", metavar="I/N")]
Slurm = Annotated[bool, option("Submit the shards as a Slurm job array.", "--slurm")]
Shards = Annotated[int | None, option(f"How many shards to submit. [default: {SHARDS}]")]
Sbatch = Annotated[list[str] | None, option("An option of sbatch, such as gpus=1.", metavar="OPTION=VALUE")]


def require_one_way(shard: str | None, slurm: bool, shards: int | None, sbatch: list[str] | None) -> None:
    if (slurm and shard) or (not slurm and (shards is not None or sbatch)):
        raise MechuqError("Give either --shard I/N, or --slurm with --shards and --sbatch.")


def submit_shards(command: Callable[..., None], given: dict[str, Any], out: Path) -> None:
    """Queue a command with the arguments that it was `given`, once for each shard."""
    from mechuq.runs.slurm import submit

    out = out.expanduser().resolve()
    logs = out.with_name(f"{out.name}-slurm")
    work = partial(partial(command, **given), slurm=False, shards=None, sbatch=None)
    shards = SHARDS if given["shards"] is None else given["shards"]
    jobs = submit(work, shards, logs, assignments("--sbatch", given["sbatch"]))
    print(f"Submitted job {jobs[0].job_id.partition('_')[0]}, in {len(jobs)} shards. Its logs go to {logs}.")
