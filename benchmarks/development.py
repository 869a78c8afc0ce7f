"""Make the runs on which `fused` and the default DUD probe are chosen. Neither is tested on these questions."""

from pathlib import Path

import typer

import mechuq
from benchmarks.timing import SMALL

CHEAP = ["dud_gradient", "flue", "linear_probe", "sequence_probability"]
NOISES = {"quiet": {"noise": 0.05}, "loud": {"noise": 0.45}, "question_noise": {"span": "question"}}


def without(examples, published):
    seen = {text.strip() for example in published for text in (example.question, example.context) if text}
    return [e for e in examples if e.question.strip() not in seen and (e.context or "").strip() not in seen]


def main(
    squad2: Path,
    nq_open: Path,
    hotpot_train: Path,
    published: list[Path],
    out: Path = Path("runs"),
    shard: str | None = None,
):
    """PUBLISHED are the files of our results, whose questions and passages are left out."""
    model = mechuq.load(SMALL, dtype="float32")
    held_out = [example for path in published for example in mechuq.read_examples(path)]

    def run(name, path, limit, methods, **settings):
        examples, settings["flue"] = without(mechuq.read_examples(path), held_out), {"sweeps": False}
        mechuq.run(model, examples, out / name, [*CHEAP, *methods], settings=settings, limit=limit, shard=shard)

    tracers = ["dud_answer", *(f"{name}=dud_gradient" for name in NOISES)]
    limited = {name: setting | {"limit": 90} for name, setting in (NOISES | {"dud_answer": {}}).items()}
    run("squad2", squad2, 300, tracers, **limited)
    run("nq_open", nq_open, 400, ["dud_answer"])
    run("hotpotqa", hotpot_train, 100, ["dud_answer"])


if __name__ == "__main__":
    typer.run(main)
