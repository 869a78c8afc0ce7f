"""A small study that needs nothing but this package: a small model, the bundled questions, and a report."""

from pathlib import Path

from mechuq.study import Entry, Study

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = 80  # about five minutes on two cores


def demo(out: Path, model: str = MODEL, limit: int = QUESTIONS) -> Path:
    """Run DUD and the likelihood scores, and return the path of the report's page."""
    study = Study([Entry("run", str(model), "demo", options={"limit": limit, "max_new_tokens": 12})], out)
    return study.report(study.run())
