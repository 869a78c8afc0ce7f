"""Store all that a design of `combined` might read, on questions that the study's main sets do not hold."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from tqdm import tqdm

import mechuq
from benchmarks.timing import LARGER
from mechuq import engine
from mechuq.engine.projection import fixed_weights
from mechuq.labels import judge
from mechuq.methods.batch import cases_of
from mechuq.runs.collect import by_passage, open_session
from mechuq.runs.start import plan_run

STORE = Path("runs/combined-features")
FILES = {
    "triviaqa": "triviaqa/unfiltered-dev.dpr.subset.tsv",
    "squad2": "squad2/dev-v2.0.subset.json",
    "nq_open": "nq_open/NQ-open.dev.jsonl",
}
XQUAD, STUDIED_TRIVIA = "squad/xquad.en.json", 1000
AT_ONCE = 128
ATTENTION = ["first", "previous", "self", "answer", "peak", "entropy", "question", "context"]


def development_plan(data, name):
    examples = mechuq.read_examples(data / FILES[name])
    if name == "squad2":
        studied = {"".join(example.context.split())[:100] for example in mechuq.read_examples(data / XQUAD)}
        examples = [one for one in examples if "".join(one.context.split())[:100] not in studied]
    options = {"shots": 1 if name == "squad2" else None, "decoding": {"max_new_tokens": 32}}
    plan = plan_run(None, examples, STORE / "unused", ["length"], **options)
    return replace(plan, pool=plan.pool[STUDIED_TRIVIA:]) if name == "triviaqa" else plan


def summarise(patterns, prompt):
    """For the prompt's last token and each of the answer's: [query, ATTENTION, head]."""
    [pattern] = patterns
    start, queries = len(prompt.ids), pattern.shape[1]
    own, previous = (pattern.diagonal(start - back, 1, 2)[:, :queries] for back in (1, 2))
    shares = [pattern[..., span.start : span.stop].sum(-1) for span in (prompt.question, prompt.context)]
    on_answer, peak = pattern[..., start:].sum(-1), pattern[..., 1:start].amax(-1)
    columns = [pattern[..., 0], previous, own, on_answer, peak, torch.special.entr(pattern).sum(-1), *shares]
    return [torch.stack(columns).permute(2, 0, 1)]


def reread(cases, change):
    """The answers' likelihoods after prompts that lack something."""
    session = cases[0].session
    prompts = [session.prompter.prompt(change(case.example)) for case in cases]
    known = session.prefix().past(prompts[0].ids[: min(one.query_start for one in prompts) - 2])
    readings = engine.read(session.model, engine.prefill(session.model, prompts, known), [c.answer.ids for c in cases])
    return [torch.stack([one.log_probs, one.entropy], 1).numpy() for one in readings]


def records(cases, layers):
    model = cases[0].model
    rows = [
        engine.Row(
            ids := torch.cat([case.prompt.ids[-1:], case.answer.ids]),
            case.prefill.past.first(len(case.prompt.ids) - 1),
            last=len(ids),
            summary=partial(summarise, prompt=case.prompt),
        )
        for case in cases
    ]
    bare = reread(cases, lambda example: replace(example, question="?", context=example.context and "?"))
    has_passage = cases[0].example.context is not None
    closed = reread(cases, lambda example: replace(example, context="?")) if has_passage else bare
    for case, output, alone, unaided in zip(cases, engine.forward(model, rows), bare, closed, strict=True):
        example, clean, text = case.example, case.clean, case.answer.text
        every = model.readout(clean.states[None, :, -1])[0].log_softmax(-1)
        yield {
            "group": example.group,
            "wrong": not judge("match", [text], [example.references], [example.question])[0],
            "tokens": model.text.pieces(case.answer.ids.tolist()),
            "ids": case.answer.ids.numpy(),
            "prompt_ids": case.prompt.ids.numpy(),
            "question": example.question,
            "context": example.context,
            "log_probs": clean.log_probs.numpy(),
            "entropy": torch.special.entr(every.exp()).sum(-1).numpy(),
            "top": every.topk(4).values.numpy(),
            "states": (clean.states[:, layers].float() / 16).half().numpy(),  # the last layer's would overflow
            "attention": torch.stack([layer[0] for layer in output.summaries], 2).half().numpy(),
            "without_question": alone,
            "without_passage": unaided,
        }


@torch.no_grad()
def main(data: Path, sets: list[str], model: str = LARGER):
    """DATA has the FILES. SETS are such as triviaqa:1200."""
    reader = mechuq.load(model, dtype="bfloat16")
    layers = sorted({int(layer) for layer in np.linspace(reader.n_layers - 1, 0, 8, endpoint=False)})
    STORE.mkdir(parents=True, exist_ok=True)
    for name, count in (entry.split(":") for entry in sets):
        plan, found = development_plan(data, name), []
        session, examples = open_session(reader, plan), by_passage(plan.pool[: int(count)])
        with fixed_weights():
            for start in tqdm(range(0, len(examples), AT_ONCE), desc=name):
                cases = cases_of(session, examples[start : start + AT_ONCE])
                found += records([case for case in cases if case.clean], layers)  # each batch is answered in its turn
        torch.save(found, STORE / f"{name}-{model.split('-')[1]}.pt")
        print(f"{name}: {sum(not one['wrong'] for one in found)} of {len(found)} right")


if __name__ == "__main__":
    typer.run(main)
