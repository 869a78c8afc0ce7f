"""The time of `mechuq.check` for one answer, in plain passes of Hugging Face's model over its source and response."""

import pandas as pd
import torch
import typer
from transformers import AutoModelForCausalLM

import mechuq
from benchmarks.timing import hardware, side_by_side, with_the_loops_products

SENTENCE = "The harbour library opened in {} and lends books, maps and records to the people of the town. "
# The tokens of RAGTruth's sources and responses, roughly.
SHAPES = {"QA": (350, 170), "Summaries": (750, 150), "Data-to-text": (750, 220)}


@torch.no_grad()
def main(repeats: int = 3):
    checker, table = mechuq.Checker(), {}
    model, each = checker.model, len(checker.model.text.encode(SENTENCE.format(1900))[0])
    plain = AutoModelForCausalLM.from_pretrained(model.name, dtype=model.dtype).to(model.device)
    for task, counts in SHAPES.items():
        source, response = ("".join(SENTENCE.format(1900 + n) for n in range(round(count / each))) for count in counts)
        chat = [{"role": "user", "content": f"{source}\n\nWhen?"}, {"role": "assistant", "content": response}]
        ids = model.tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"].to(model.device)

        def check(source=source, response=response):
            return checker.check("When?", response, source)

        contenders = {
            "plain pass": lambda ids=ids: plain(ids),
            "check": check,
            "check, MKL": with_the_loops_products(check),
        }
        seconds = side_by_side(contenders, repeats)
        table[task] = {"seconds": seconds["check"].median(), **seconds.div(seconds.pop("plain pass"), axis=0).median()}
    print(f"{model.name}, {model.dtype}, {hardware()}\n{pd.DataFrame(table).T.round(2)}")


if __name__ == "__main__":
    typer.run(main)
