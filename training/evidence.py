"""Does a sentence's evidence matter? Delete it from the source, and see how much less likely the sentence becomes.

The controls delete the source's sentence that shares the most words with it, and another of the nearest length.
"""

import random

import numpy as np
import pandas as pd
import torch
import typer
from tqdm import tqdm

import mechuq
from mechuq.data.segmenting import sentence_spans
from mechuq.detector.checking import evidence_of
from mechuq.engine import PrefixCache
from mechuq.engine.cache import common_length
from mechuq.engine.projection import fixed_weights
from mechuq.evaluation.intervals import interval, resample
from mechuq.methods.contrast import in_parts, response_ids
from mechuq.methods.source import Source, most_overlapping
from training.readings import READER, by_source, folder_of, is_development, stored, task_of
from training.results import TASKS, save

LEAST_TOKENS = 8


def prompt_of(model, source, response_tokens):
    [part] = in_parts(model, source, model.text.encode(model.text.escape(source.text))[0], response_tokens)
    return part.prompt


def without(source, sentence):
    start, end = source.sentences[sentence]
    return Source(source.text[:start] + source.text[end:].lstrip(), source.question)


@torch.no_grad()
def drops(model, source, ids, span, deleted):
    """In nats for each token of the sentence."""
    prefix, whole = PrefixCache(model), prompt_of(model, source, len(ids))

    def log_prob(prompt):
        past = prefix.past(whole[: min(common_length(whole, prompt), len(prompt) - 1)])
        states = model.states(torch.cat([prompt, ids[: span.stop - 1]]), past=past, last=span.stop - span.start)
        return model.log_probs(states, ids[span]).mean().item()

    clean = log_prob(whole)
    after = {index: log_prob(prompt_of(model, without(source, index), len(ids))) for index in {*deleted.values()}}
    return {name: clean - after[index] for name, index in deleted.items()}


def trial(model, folder, examples, draw):
    source, which = Source.of(examples[0]), draw.randrange(len(examples))
    tokens, found = stored(folder, examples)[which]
    spans = sentence_spans(tokens)
    span = draw.choice([one for one in spans if one.stop - one.start >= LEAST_TOKENS] or spans)
    [evidence], overlap = evidence_of(source, tokens, found, [span]), most_overlapping(source, "".join(tokens[span]))
    lengths = np.diff(source.sentences)[:, 0]
    others = [index for index in range(len(lengths)) if index != evidence]
    other = min(others, key=lambda index: abs(lengths[index] - lengths[evidence]))
    deleted = {"evidence": evidence, "word overlap": overlap, "other text": other}
    ids = response_ids(model, examples[which].response)
    return {"task": task_of(examples[0]), "same": evidence == overlap, **drops(model, source, ids, span, deleted)}


def main(data: str, work: str = "runs/check", sources: int = 30):
    """One random sentence for each of SOURCES held-out sources of each task."""
    model, draw = mechuq.load(READER, dtype="bfloat16"), random.Random(0)
    held_out = [examples for examples in by_source(data) if not is_development(examples[0])]
    chosen = [some for task in TASKS for some in [own for own in held_out if task_of(own[0]) == task][-sources:]]
    with fixed_weights():
        found = pd.DataFrame([trial(model, folder_of(work, READER), examples, draw) for examples in tqdm(chosen)])
    found["evidence minus word overlap"] = found["evidence"] - found["word overlap"]
    table = []
    for task, rows in [*found.groupby("task"), ("All", found)]:
        for name in rows.columns[1:]:
            values = rows[name].to_numpy(float)
            low, high = interval(resample(lambda some, values=values: values[some].mean(), range(len(rows)), 0))
            table.append(
                {"task": task, "n": len(rows), "deleted": name, "mean": values.mean(), "low": low, "high": high}
            )
    save(table, "evidence")
    print(pd.DataFrame(table).round(2).to_string())


if __name__ == "__main__":
    typer.run(main)
