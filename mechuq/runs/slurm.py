"""The shards of a run as a Slurm job array."""

import math
import re
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit

from mechuq.errors import MechuqError

# A short job is scheduled sooner, and one that reaches its limit goes back in the queue.
_MINUTES, _MOST_REQUEUES = 60, 100
_UNLIMITED_MINUTES = 365 * 24 * 60
# A cluster's own default is often one core and a gigabyte or two, in which a model cannot even be loaded.
_CORES, _MEGABYTES, _LEAST_MEGABYTES = 4, 32 * 1024, 2 * 1024
_LONG_NAMES = {"t": "time", "c": "cpus_per_task", "p": "partition"}
# The srun of Slurm 22.05 does not inherit the job's cores, and torch would start a thread for each of the node's.
_SETUP = ['[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK']
_SETUP += ["export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}}"]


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
        name = key.lstrip("-").replace("-", "_")
        flags[_LONG_NAMES.get(name, name)] = value or True
    # submitit tells a job that is out of time from one that is preempted by this.
    minutes = minutes_of(str(flags.get("time", _MINUTES)))
    if "%" in str(logs.resolve()) or not str(logs.resolve()).isprintable():
        raise MechuqError(f"Slurm cannot write its logs to {str(logs)!r}: choose a path without % or line ends.")
    try:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_REQUEUES)
    except RuntimeError as error:
        raise MechuqError("Slurm's commands are not on this machine: start each --shard I/N yourself.") from error
    flags |= _resources(flags)
    executor.update_parameters(job_name="mechuq", time=minutes, setup=_SETUP, additional_parameters=flags)
    try:
        return executor.map_array(ShardTask(work), [f"{index}/{shards}" for index in range(shards)])
    except submitit.core.utils.FailedJobError as error:
        raise MechuqError(f"Slurm refused the job: {' '.join(str(error).split())}") from error


def _resources(flags: Mapping[str, str | bool]) -> dict[str, str]:
    """The cores and memory to ask for where the user has not. Slurm would refuse more than a node has."""
    cores, megabytes = _largest_node(str(flags.get("partition", "")))
    cores, megabytes = min(_CORES, cores), min(_MEGABYTES, megabytes * 3 // 4)  # the system keeps some
    asked = {}
    if flags.keys().isdisjoint({"cpus_per_task", "cpus_per_gpu", "exclusive"}):
        asked["cpus_per_task"] = str(cores)
    # A cluster that does not share out memory gives its nodes one megabyte.
    if flags.keys().isdisjoint({"mem", "mem_per_cpu", "mem_per_gpu"}) and megabytes >= _LEAST_MEGABYTES:
        asked["mem"] = f"{megabytes}M"
    return asked


def _largest_node(partitions: str) -> tuple[int, int]:
    """Its cores and megabytes, in these partitions or else the default one, which sinfo marks with a star."""
    listed = ""
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.check_output(["sinfo", "--noheader", "--exact", "--format=%P %c %m"], text=True, timeout=60)
    nodes = [
        (int(cores), int(megabytes))
        for name, star, cores, megabytes in re.findall(r"([^\s*]+)(\*?) (\d+) (\d+)", listed)
        if (name in partitions.split(",") if partitions else star)
    ]
    return max(nodes, key=lambda node: node[1], default=(_CORES, 2 * _MEGABYTES))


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
