"""Every method with token values, on a sample of RAGTruth's QA sources. DUD corrupts the context, and gets fewer."""

import typer

import mechuq
from training.readings import SMALLER, by_source, is_development, task_of
from training.results import save

METHODS = "perplexity,token_entropy,flue_mean,flue,dud,token_probe"


def main(data: str, work: str = "runs/check", sources: int = 30, traced: int = 48, methods: str = METHODS):
    held_out = [some for some in by_source(data) if task_of(some[0]) == "QA" and not is_development(some[0])]
    settings = {"dud": {"span": "context", "limit": traced}, "flue": {"sweeps": False}, "flue_mean": {"sweeps": False}}
    settings = {name: values for name, values in settings.items() if name in methods.split(",")}
    examples = [example for some in held_out[:sources] for example in some]
    model = mechuq.load(SMALLER, dtype="bfloat16")
    run = mechuq.run(model, examples, f"{work}/rivals", methods, shots=0, settings=settings)
    save(table := mechuq.evaluation.spans(run), "rivals")
    print(table.round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
