"""What the benchmarks share."""

import itertools
import os
import platform
import time
from unittest.mock import patch

import pandas as pd
import torch
from torch.profiler import ProfilerActivity, profile

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def side_by_side(contenders, repeats):
    """Seconds, with a row per round. The contenders take turns, so that a busy machine slows them all alike."""

    def timed(work):
        start = now()
        work()
        return now() - start

    return pd.DataFrame([{name: timed(work) for name, work in contenders.items()} for _ in range(repeats)])


def with_the_loops_products(work):
    """`work`, without the oneDNN products that only mechuq takes on AMD processors."""
    return patch("mechuq.engine.projection.MKL_IS_SLOW", False)(lambda: work())


def against_the_loop(work, contenders, repeats, scales=None):
    """The seconds of each round, and a summary. A plain pass is timed before and after the others, and scaled up."""
    seconds = side_by_side({"before": work.plain_pass, **contenders, "after": work.plain_pass}, repeats)
    seconds.insert(0, "plain loop", (seconds.pop("before") + seconds.pop("after")) / 2 * work.passes)
    for label, scale in (scales or {}).items():
        seconds[label] *= scale
    ratios = seconds.rdiv(seconds["plain loop"], axis=0)
    summary = {
        "seconds": seconds.median(),
        "times faster": ratios.median(),
        "least": ratios.min(),
        "most": ratios.max(),
    }
    return seconds, pd.DataFrame(summary).round(2)


def peak_megabytes(work):
    """The most that tensors take during `work`, beyond those that were there before."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 2**20


def hardware():
    processor = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", platform.machine())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} cores of {processor}"
    return f"{device}, torch {torch.__version__}"
