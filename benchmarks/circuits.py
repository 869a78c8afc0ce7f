"""The prompts of the field's two standard experiments: IOI's templates, and ROME's known facts."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import torch

from mechuq import Marked, Noise, metrics
from mechuq.engine import Row, forward


class Experiment(NamedTuple):
    """The first arguments of `mechuq.patch`, after the model."""

    clean: list[Marked]
    corrupt: object
    metric: metrics.Metric


def ioi(data, count, seed=0, template=None, flip=False, names=slice(None)):
    """The corrupted prompts have three other names, as in the paper's ABC distribution.

    With `flip` they are MIB's, in which the other person is the giver.
    """
    lists, draw = json.loads((Path(data) / "ioi/ioi_templates.json").read_text()), random.Random(seed)
    clean, corrupt, right, wrong = [], [], [], []
    for index in range(count):
        text = (draw.choice(lists["BABA_TEMPLATES"]) if template is None else lists["BABA_TEMPLATES"][template])[:-4]
        text = text.replace("[PLACE]", draw.choice(lists["PLACES"])).replace("[OBJECT]", draw.choice(lists["OBJECTS"]))
        text = text.replace("[A]", "{}").replace("[B]", "{}")
        io, s, *others = draw.sample(lists["NAMES"][names], 5)
        first = (s, io) if index % 2 else (io, s)
        clean.append(Marked(text.format(*first, s), IO=io, S1=(s, 0), S2=(s, 1)))
        corrupt.append(text.format(*first, io) if flip else text.format(*others))
        right.append(f" {io}")
        wrong.append(f" {s}")
    return Experiment(clean, corrupt, metrics.logit_difference(right, wrong))


@torch.no_grad()
def facts(model, data, count, seed=0, draws=1):
    """Those that the model knows, with noise of three times the embeddings' spread on the subject, as in the paper."""
    records = json.loads((Path(data) / "known_1000/known_1000.json").read_text())
    clean, answers = [], []
    for record in random.Random(seed).sample(records, len(records)):
        [output] = forward(model, [Row(torch.tensor(model.text.encode(record["prompt"])[0]))])
        answer = model.readout(output.final[None]).argmax().item()
        if answer == model.text.encode(f" {record['attribute']}")[0][0]:
            clean.append(Marked(record["prompt"], subject=(record["subject"], 0)))
            answers.append(answer)
        if len(clean) == count:
            break
    return Experiment(clean, Noise(3, relative=True, draws=draws, on="subject"), metrics.probability(answers))
