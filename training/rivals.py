"""Every method with token values, on a sample of RAGTruth's QA sources. DUD corrupts the context, and gets fewer."""

from pathlib import Path

import typer

import mechuq
from mechuq.data.benchmarks import DESCRIBE, SUMMARISE
from training.readings import WORK
from training.results import save
from training.sets import is_development

READER = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = "perplexity,token_entropy,flue_mean,flue,dud,token_probe"


def main(data: str, work: str = WORK, sources: int = 30, traced: int = 48, methods: str = METHODS):
    answers = [
        one for one in mechuq.read_examples(Path(data) / "ragtruth") if one.question not in (SUMMARISE, DESCRIBE)
    ]
    groups = sorted({one.group for one in answers if not is_development(one.group)})[:sources]
    settings = {"dud": {"span": "context", "limit": traced}, "flue": {"sweeps": False}, "flue_mean": {"sweeps": False}}
    settings = {name: values for name, values in settings.items() if name in methods.split(",")}
    examples = [one for group in groups for one in answers if one.group == group]
    model = mechuq.load(READER, dtype="bfloat16")
    run = mechuq.run(model, examples, f"{work}/rivals", methods, shots=0, settings=settings)
    save(table := mechuq.evaluation.spans(run), "rivals")
    print(table.round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
