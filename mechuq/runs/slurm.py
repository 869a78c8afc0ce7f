"""The shards of a run as a Slurm job array."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import submitit

from mechuq.errors import MechuqError

# A short job is scheduled sooner, and one that reaches its limit goes back in the queue.
_MINUTES, _MOST_REQUEUES = 60, 100
_UNLIMITED_MINUTES = 365 * 24 * 60


class ShardTask(submitit.helpers.Checkpointable):
    """Queued again when it is preempted or out of time. The run folder is its checkpoint."""

    def __init__(self, work: Callable[..., object]) -> None:
        self.work = work

    def __call__(self, shard: str) -> None:
        self.work(shard=shard)


def submit(work: Callable[..., object], shards: int, logs: Path, options: Mapping[str, str]) -> list[Any]:
    """Queue `work(shard="I/N")` for each shard, and return submitit's jobs. `options` are those of sbatch."""
    if shards < 1:
        raise MechuqError(f"The number of shards must be at least 1, not {shards}.")
    flags: dict[str, str | bool] = {"requeue": True}
    for key, value in options.items():
        # They become lines of a shell script.
        if not (re.fullmatch(r"-{0,2}[a-z][a-z_-]*", key) and value.isprintable()):
            raise MechuqError(f"{key!r}={value!r} is not an option of sbatch with a value of one line.")
        flags[key.lstrip("-").replace("-", "_")] = value or True
    if "t" in flags:
        flags["time"] = flags.pop("t")
    # submitit tells a job that is out of time from one that is preempted by this.
    minutes = minutes_of(str(flags.get("time", _MINUTES)))
    if "%" in str(logs.resolve()) or not str(logs.resolve()).isprintable():
        raise MechuqError(f"Slurm cannot write its logs to {str(logs)!r}: choose a path without % or line ends.")
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_REQUEUES)
    except RuntimeError as error:
        raise MechuqError("Slurm's commands are not on this machine: start each --shard I/N yourself.") from error
    executor.update_parameters(job_name="mechuq", time=minutes, additional_parameters=flags)
    try:
        return executor.map_array(ShardTask(work), [f"{index}/{shards}" for index in range(shards)])
    except submitit.core.utils.FailedJobError as error:
        raise MechuqError(f"Slurm refused the job: {' '.join(str(error).split())}") from error


def minutes_of(limit: str) -> int:
    """From any of the ways in which sbatch takes a time limit."""
    if limit.strip().lower() in ("infinite", "unlimited", "-1"):
        return _UNLIMITED_MINUTES
    if not re.fullmatch(r"(\d{1,9}-)?\d{1,9}(:\d{1,9}){0,2}", limit.strip()):
        raise MechuqError(f"A time limit is written as in 90, 2:00:00 or 1-12, and not {limit!r}.")
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 24 * 3600 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) or _UNLIMITED_MINUTES
