"""The NLI model's reading of every response, kept on disk source by source, so that probes need no model."""

from pathlib import Path

import numpy as np
import typer
from tqdm import tqdm

from mechuq.detector.entailment import NLI_MODEL, Entailer
from mechuq.detector.markup import Plain
from mechuq.detector.support import Answer, entailments, reading
from mechuq.engine.projection import fixed_weights
from mechuq.storing import digest
from training.edits import free_labels
from training.sets import labelled_by_people

WORK = "runs/check"


def every_item(data):
    items = labelled_by_people(data)
    return sorted([*items, *free_labels(items, data)], key=lambda item: not item.is_development)


def answers_of(item):
    return [Answer.of(item.source, Plain.of(response.text).text) for response in item.responses]


def path_of(work, answers):
    """Named after what the model reads, so that a change to the claims or their evidence reads anew."""
    claims = [[one.tokens, [[claim.text, claim.premise] for claim in one.claims]] for one in answers]
    return Path(work) / f"{digest([NLI_MODEL, claims])}.npz"


def stored(work, answers):
    found = [{} for _ in answers]
    with np.load(path_of(work, answers)) as arrays:
        for key, block in arrays.items():
            number, name = key.split("/")
            found[int(number)][name] = block
    return found


def read(entailer, work, item):
    if not (path := path_of(work, answers := answers_of(item))).exists():
        found = map(reading, answers, entailments(entailer, answers))
        arrays = {f"{number}/{name}": block for number, own in enumerate(found) for name, block in own.items()}
        np.savez(unfinished := path.with_suffix(".unfinished.npz"), **arrays)
        unfinished.replace(path)


def main(data: str, work: str = WORK, shard: int = 0, shards: int = 1):
    """Read DATA, the development sources first. It resumes, and several processes can each take a shard."""
    entailer = Entailer(NLI_MODEL)
    Path(work).mkdir(parents=True, exist_ok=True)
    with fixed_weights():
        for item in tqdm(every_item(data)[shard::shards]):
            read(entailer, work, item)


if __name__ == "__main__":
    typer.run(main)
