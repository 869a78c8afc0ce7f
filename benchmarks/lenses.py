"""The logit lens, mechuq's tuned lens and TransformerLens's Jacobian lens: the time to fit, and what each names."""

import time

import pandas as pd
import torch
import typer
from transformer_lens.tools.analysis import JacobianLens

import mechuq
from benchmarks.timing import SMALL, hardware
from mechuq.flue.tuned import named

WRITING = mechuq.Decoding(32, multiline=True)


def timed(fit):
    start = time.process_time()
    return fit(), time.process_time() - start


def main(model: str = SMALL, layers: int = 3, prompts: int = 4, answers: int = 12):
    """The Jacobian lens gets so many PROMPTS of 32 tokens, and only the last LAYERS, which cost least."""
    reader = mechuq.load(model, dtype="float32")
    below = list(range(reader.n_layers - 1 - layers, reader.n_layers - 1))
    chats = [[{"role": "user", "content": example.question}] for example in mechuq.read_examples("demo")]
    with torch.no_grad():
        cases = [mechuq.Case.alone(reader, chat, decoding=WRITING) for chat in chats[: answers + prompts]]
        states = torch.cat([case.clean.states[:-1] for case in cases[:answers]])[:, below[0] :]
        texts = [f"{chat[0]['content']} {case.answer.text}" for chat, case in zip(chats, cases, strict=False)][answers:]
    options = {"source_layers": below, "max_seq_len": 32, "skip_first_positions": 4, "show_progress": False}
    jacobian, jacobian_seconds = timed(lambda: JacobianLens.fit(reader.lens, texts, corpus="answers", **options))
    tuned, tuned_seconds = timed(lambda: mechuq.TunedLens.fit(reader))
    moved = [jacobian.transport(states[:, at], layer) for at, layer in enumerate(below)]
    found = {
        "logit": (states, 0),
        "tuned, all layers": (tuned.translate(states, [*below, reader.n_layers - 1]), tuned_seconds),
        "Jacobian": (torch.stack([*moved, states[:, -1]], dim=1), jacobian_seconds),
    }
    rows = {name: [*named(reader, read)[:-1].tolist(), seconds] for name, (read, seconds) in found.items()}
    print(f"{len(states)} tokens; {hardware()}")
    print(pd.DataFrame(rows, index=[*(f"named by layer {layer}" for layer in below), "seconds"]).T.round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
