"""What a detector adds to generation: in Hugging Face's own `generate`, under `watch`, and in a run."""

import warnings
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import mechuq
from benchmarks.calls import PASSAGE
from benchmarks.timing import SMALL, hardware, now, side_by_side
from mechuq.detector.applying import Applier
from mechuq.detector.watching import Follower, Watch

CHAT = [{"role": "user", "content": f"{PASSAGE}\nRetell this story at length."}]
WATCHED = ["linear_probe", "combined", "flue_mean"]
IN_A_RUN = ["combined", "linear_probe", "harp", "rauq", "lookback_lens", "lap_eigvals", "flue_mean"]


def detectors_and_run_costs(model):
    """The labels are made up, since a detector's time does not depend on them."""
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        settings = {"flue_mean": {"calibration_examples": 4}}
        run = mechuq.run(model, "demo", folder, list({*WATCHED, *IN_A_RUN, "length"}), limit=40, settings=settings)
        seconds = pd.Series({name: run.results(name)["seconds"].mean() for name in run.methods})
        run = mechuq.add_label(run, "odd", {key: row % 2 for row, key in enumerate(run.table["id"])})
        return {name: mechuq.Detector.fit(run, name) for name in WATCHED}, seconds[IN_A_RUN] / seconds["length"]


@contextmanager
def timing_our_code(seconds):
    """On a busy machine two calls differ by more than a watch adds, so its own parts are also timed within one."""

    def timed(function):
        def call(*arguments, **options):
            began = now()
            result = function(*arguments, **options)
            seconds.append(now() - began)
            return result

        return call

    parts = [(Applier, "session"), (Follower, "_keep_state"), (Follower, "__call__"), (Watch, "_score")]
    with ExitStack() as patches:
        for owner, name in parts:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield


def ratios(plain, tokenizer, detectors, rows, tokens, repeats):
    batch = tokenizer.apply_chat_template([CHAT] * rows, add_generation_prompt=True, return_tensors="pt")

    def generate():
        return plain.generate(**batch.to(plain.device), max_new_tokens=tokens, min_new_tokens=tokens)

    def watched(name):
        began, own = now(), []
        with timing_our_code(own), detectors[name].watch(plain, tokenizer) as seen:
            written = generate()
        assert all(len(verdict.tokens) == tokens for verdict in seen.verdicts(written))
        within_call[name].append(1 / (1 - sum(own) / (now() - began)))

    within_call = defaultdict(list)
    contenders = {"generate": generate} | {name: partial(watched, name) for name in detectors}
    answers = generate()[:, -tokens:]
    contenders["score afterwards"] = partial(detectors["linear_probe"].score, (plain, tokenizer), batch, answer=answers)
    for detector in detectors.values():
        detector.watch(plain, tokenizer)  # the first one on a model takes seconds
    seconds = side_by_side(contenders, repeats)
    seconds["score afterwards"] += seconds["generate"]
    found = seconds.div(seconds["generate"], axis=0).agg(["median", "min", "max"]).T
    return found.assign(within_a_call=pd.DataFrame(within_call).median(), seconds=seconds.median()).round(3)


def main(name: str = SMALL, tokens: int = 64, repeats: int = 5, rows: list[int] = [1, 4]):  # noqa: B006
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain = AutoModelForCausalLM.from_pretrained(name, dtype="auto" if device == "cuda" else torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    detectors, in_a_run = detectors_and_run_costs((plain, tokenizer))
    print(f"{name} on {hardware()}\nIn a run, over generating alone:\n{in_a_run.round(3).to_string()}")
    for count in rows:
        print(f"{count} rows of {tokens} tokens:\n{ratios(plain, tokenizer, detectors, count, tokens, repeats)}")


if __name__ == "__main__":
    typer.run(main)
