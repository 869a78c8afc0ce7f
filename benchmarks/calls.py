"""Every public call, on a short and a long input: "Every call" in the README here.

It uses only what the manual shows, so `PYTHONPATH=<another checkout> python benchmarks/calls.py` times that one.
"""

import csv
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mechuq

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The harbour town kept a lighthouse on its northern point. Its first keeper was Anna Berg, a former cook, who "
    "wrote down the weather each morning and the name of every ship that passed. After a storm broke the lamp in "
    "1891, the town replaced oil with gas, and later with electricity. Her notebooks now lie in the town library, "
    "where they are used to study how the climate of the coast has changed."
)
METHODS = ["perplexity", "combined"]
QUESTIONS = 4


class Input(NamedTuple):
    """`examples` is the size of the run that is analysed, and a tenth of that of the file that is read."""

    question: str
    context: str
    answer: str
    new_tokens: int
    examples: int

    @property
    def text(self):
        return f"{self.context} {self.question}"

    @property
    def chat(self):
        return [{"role": "user", "content": self.text}]


INPUTS = {
    "Short": Input("Who kept it?", "Anna kept it.", "Anna", 4, 100),
    "Long": Input(
        "Who kept it, and what then?", PASSAGE, "Anna Berg kept it, and her notes are in the library.", 32, 1000
    ),
}


class Bench:
    def __init__(self, name, folder):
        self.name, self.folder, self.model = name, folder, mechuq.load(name)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.plain, self.analysed = cache(self._plain), cache(self._analysed)
        self.detector = cache(self._detector)

    def fresh(self):
        return Path(mkdtemp(dir=self.folder), "out")

    def plain_pass(self, given, name):
        """Hugging Face's model on the chat with its answer: the unit of the table."""
        chat = [*given.chat, {"role": "assistant", "content": given.answer}]
        ids = self.tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"].to(self.model.device)
        return torch.no_grad()(partial(self.plain(name), ids))

    def on_one_answer(self, given):
        """By name, a function that sets a call up and returns it."""
        model, asked = self.model, (given.question, given.context, given.answer)
        metric, other = mechuq.metrics.logit_difference(" Anna", " Maria"), given.text.replace("Anna", "Maria")
        decoding = mechuq.Decoding(given.new_tokens, multiline=True)
        story = f"{given.context} Retell this as a long story."
        batch = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": story}], add_generation_prompt=True, return_tensors="pt"
        )
        examples = [
            mechuq.Example(str(n), given.question, f"{n}. {given.context}", ["Anna"], response=given.answer)
            for n in range(QUESTIONS)
        ]

        def generate():
            return self.plain(self.name).generate(
                **batch.to(model.device), max_new_tokens=given.new_tokens, do_sample=False
            )

        def watch(detector):
            with detector.watch(self.plain(self.name), self.tokenizer) as seen:
                return seen.verdicts(generate())

        def run():
            return mechuq.run(model, examples, self.fresh(), METHODS, shots=0, progress=False)

        return {
            "`trace`": lambda: partial(mechuq.trace, model, *asked),
            '`trace(method="gradient")`': lambda: partial(mechuq.trace, model, *asked, method="gradient"),
            "`sample_layers`": lambda: partial(mechuq.sample_layers, model, *asked),
            "`explain`": lambda: partial(mechuq.explain, model, *asked),
            "`patch`": lambda: partial(mechuq.patch, model, given.text, other, metric),
            "`Detector.score`": lambda: partial(self.detector().score, model, *asked),
            "Hugging Face's `generate`": lambda: generate,
            "`generate`": lambda: partial(mechuq.generate, model, story, decoding=decoding),
            "`Detector.stream`": lambda: lambda: list(self.detector().stream(model, story, decoding=decoding)),
            "`Detector.watch`": lambda: partial(watch, self.detector()),
            f"`run`, {QUESTIONS} answers": lambda: run,
            f"`Detector.score_file`, {QUESTIONS} answers": lambda: partial(
                self.detector().score_file, model, examples, progress=False
            ),
        }

    def on_a_run(self, given):
        """Each call opens the run anew, so that none finds what another has computed."""

        def on_run(call):
            path = self.analysed(given.examples).path
            return lambda: call(mechuq.open_run(path))

        def scores(run):
            return {key: float(row % 7) for row, key in enumerate(run.table["id"])}

        calls = {
            "`open_run`": lambda run: run.table,
            "`evaluate`": partial(mechuq.evaluate, progress=False),
            "`compare`": lambda run: mechuq.compare(run, *METHODS),
            "`Detector.fit`": lambda run: mechuq.Detector.fit(run, "combined"),
            "`write_report`": lambda run: mechuq.write_report(run, self.fresh(), formats=["svg"], progress=False),
            "`add_scores`": lambda run: mechuq.add_scores(run, f"s{time.monotonic_ns()}", scores(run)),
        }
        reading = {"`read_examples`": lambda: partial(mechuq.read_examples, self._file(10 * given.examples))}
        return reading | {name: partial(on_run, call) for name, call in calls.items()}

    def _plain(self, name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=self.model.dtype).to(self.model.device)

    def _file(self, count):
        path = self.fresh().with_suffix(".csv")
        with path.open("w", newline="") as file:
            rows = ([f"{n}?", "yes", ["yes", "no"][n % 2]] for n in range(count))
            csv.writer(file).writerows([["question", "answer", "response"], *rows])
        return path

    def _detector(self):
        """Its labels are made up, since a detector's time does not depend on them."""
        run = mechuq.run(self.model, self._file(40), self.fresh(), ["combined"], shots=0, progress=False)
        return mechuq.Detector.fit(run, "combined", compare=False)

    def _analysed(self, count):
        """By a tiny random model, since only the run's size matters here."""
        shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
        config, folder = AutoConfig.for_model("llama", vocab_size=len(self.tokenizer), **shape), self.fresh()
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return mechuq.run(mechuq.load(folder), self._file(count), self.fresh(), METHODS, shots=0, progress=False)


def seconds(call, clock):
    """The least of up to three timings, as long as they take under two seconds together."""
    found = []
    while len(found) < 3 and sum(found) < 2:
        began = clock()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        found.append(clock() - began)
    return min(found)


def rounded(number):
    return f"{float(f'{number:.2g}'):g}"


def main(name: str = SMALL, only: str = "", cpu_time: bool = False):
    """ONLY is a part of the calls' names. CPU time leaves out what else a busy machine does."""
    warnings.simplefilter("ignore")
    timed = partial(seconds, clock=time.process_time if cpu_time else time.perf_counter)
    for public in mechuq.__all__:  # which load on first use
        getattr(mechuq, public)
    with TemporaryDirectory() as folder:
        bench = Bench(name, folder)
        unit = cache(lambda given, name: timed(bench.plain_pass(given, name)))
        print(f"{Path(mechuq.__file__).parent}: {bench.model}, {torch.get_num_threads()} threads", file=sys.stderr)
        print("| Call | Short, s | Plain passes | Long, s | Plain passes |\n|---|---|---|---|---|")

        def show(call, cells):
            print(f"| {call} | {' | '.join(cells)} |", flush=True)

        show("A plain pass", [cell for given in INPUTS.values() for cell in (rounded(unit(given, name)), "1")])
        if only in "`load`":
            show("`load`", [rounded(timed(partial(mechuq.load, name))), "", "", ""])
        for calls, has_passes in ((bench.on_one_answer, True), (bench.on_a_run, False)):
            by_input = {given: calls(given) for given in INPUTS.values()}
            for call in (call for call in by_input[INPUTS["Short"]] if only in call):
                reader, cells = bench.checker().model.name if "check" in call else name, []
                for given, own in by_input.items():
                    taken = timed(own[call]())
                    cells += [rounded(taken), rounded(taken / unit(given, reader)) if has_passes else ""]
                show(call, cells)


if __name__ == "__main__":
    typer.run(main)
