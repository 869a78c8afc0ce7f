"""What the benchmarks share."""

import os
import platform
import time

import pandas as pd
import torch

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def side_by_side(contenders, repeats):
    """Seconds, with a row per round. The contenders take turns, so that a busy machine slows them all alike."""

    def now():
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def timed(work):
        start = now()
        work()
        return now() - start

    return pd.DataFrame([{name: timed(work) for name, work in contenders.items()} for _ in range(repeats)])


def hardware():
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} {platform.machine()} cores"
    )
    return f"{device}, torch {torch.__version__}"
