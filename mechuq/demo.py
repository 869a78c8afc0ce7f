"""A small study that needs nothing but this package: a small model, the bundled questions, and a report."""

from functools import partial
from pathlib import Path

from mechuq.model import Decoding, load
from mechuq.report import write_report
from mechuq.runs.start import run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = 80  # about five minutes on two cores


def demo(out: Path, model: str = MODEL, limit: int = QUESTIONS) -> Path:
    """Run DUD and the likelihood scores, and return the path of the report's page."""
    finished = run(partial(load, model), "demo", out / "run", limit=limit, decoding=Decoding(12))
    return write_report(finished, out / "report")
