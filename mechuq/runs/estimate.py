"""What a run would cost, from a few of its examples done in a scratch folder."""

import math
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import psutil
import torch
from tqdm.auto import tqdm

from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.methods.batch import cases_of
from mechuq.model.device import gpus_in_use
from mechuq.runs.collect import Collector, measure_prompts, open_session, running
from mechuq.runs.folder import MANIFEST, PREPARED, Folder
from mechuq.runs.plan import Job, Plan

# A whole batch is timed, or as much of one as would take so long one by one, but never fewer than a few.
_TRIAL_SECONDS, _FEW = 60, 3


@dataclass(frozen=True)
class Estimate:
    """The cost of what a run folder, or one shard of it, still lacks.

    Attributes:
        examples: How many are left to do.
        timed: How many were timed.
        seconds: For all that are left.
        start_seconds: What a process spends before the first one.
        memory: The process's peak, in bytes.
        gpu_memory: The peak of each GPU that was used.
        disk: What the folder grows by.
        failures: The first reason of each method that failed in the trial.
    """

    examples: int
    timed: int
    seconds: float
    start_seconds: float
    memory: int
    gpu_memory: dict[str, int]
    disk: int
    failures: dict[str, str]

    def __str__(self) -> str:
        if not self.examples:
            return "Nothing is left to do."
        memory = [_size(self.memory), *(f"{_size(size)} on {name}" for name, size in self.gpu_memory.items())]
        lines = [
            f"Examples: {self.examples} to do, of which {self.timed} were timed. Nothing was stored.",
            f"Time: about {tqdm.format_interval(self.seconds)} ({self.seconds / self.examples:.2g} s each), "
            f"after {self.start_seconds:.0f} s to start.",
            f"Memory: {', and '.join(memory)}.",
            f"Disk: about {_size(self.disk)}.",
        ]
        return "\n".join(lines + [f"{name} failed in the trial: {why}" for name, why in self.failures.items()])


@torch.no_grad()
def estimate(load: Callable[[], Model], plan: Plan) -> Estimate:
    with PeakMemory() as peak, TemporaryDirectory() as scratch, ExitStack() as stack:
        began, jobs, trial = time.perf_counter(), plan.missing(), replace(plan, folder=Folder(scratch))
        model = load()
        acting = stack.enter_context(running(model, plan))
        session = open_session(model, plan)
        lengths = measure_prompts(session, plan).lengths
        by_length = sorted((job for job in jobs if job.example.id in lengths), key=lambda job: lengths[job.example.id])
        if plan.folder.exists:
            shutil.copy(plan.folder.path / MANIFEST, scratch)
            with suppress(FileNotFoundError):
                shutil.copytree(plan.folder.path / PREPARED, Path(scratch, PREPARED), copy_function=shutil.copyfile)
        collector = Collector(trial, session, acting)
        collector.longest_streak = math.inf  # the estimate names what fails
        start_seconds = time.perf_counter() - began

        def cost(some: Sequence[Job]) -> np.ndarray:
            before = np.array([session.clock(), _bytes(trial.folder.path)])
            collector.fill(some, progress=False)
            return np.array([session.clock(), _bytes(trial.folder.path)]) - before

        # Examples differ in what they lack, after a method's own limit or an earlier run.
        kinds = defaultdict(list)
        for job in by_length:
            kinds[job.example.id in session.answers, *job.methods].append(job)
        total, timed = np.zeros(2), 0
        for members in kinds.values():
            # The peak of memory comes while a batch of the longest prompts waits for its methods.
            first = next(cases_of(session, (job.example for job in reversed(members))))
            with suppress(MechuqError):  # which the trial records
                _ = first.clean
            longest, _ = cost(members[-1:])  # also fills the caches that later ones find
            in_batch = 1 + len(first.batch.waiting if first.batch else ())
            count = min(len(members), max(_FEW, min(in_batch, int(_TRIAL_SECONDS / max(longest, 1e-3)))))
            del first
            middles = [members[int((part + 0.5) * len(members) / count)] for part in range(count)]
            total, timed = total + cost(middles) * len(members) / count, timed + count
        failures = _failures(trial.folder)
    return Estimate(len(jobs), timed, float(total[0]), start_seconds, peak.process, peak.gpus, int(total[1]), failures)


def _failures(folder: Folder) -> dict[str, str]:
    parts = {"Answering": folder.answers(), **folder.results()}
    reasons = {name: [row["error"] for row in rows.values() if row["error"]] for name, rows in parts.items()}
    return {name: found[0] for name, found in reasons.items() if found}


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")


class PeakMemory:
    """The most bytes that this process holds, and its tensors on each GPU, while inside."""

    def __enter__(self) -> Self:
        self.process, self._done = 0, threading.Event()
        self.gpus: dict[str, int] = {}
        for index in gpus_in_use():
            torch.cuda.reset_peak_memory_stats(index)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._watcher.join()
        peaks = {f"cuda:{index}": torch.cuda.max_memory_allocated(index) for index in gpus_in_use()}
        self.gpus = {name: size for name, size in peaks.items() if size}

    def _watch(self) -> None:
        process = psutil.Process()
        while not self._done.wait(0.02):
            self.process = max(self.process, process.memory_info().rss)
