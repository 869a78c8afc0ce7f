"""The command line. It parses arguments, and imports the rest only once they are known to be sound."""

import json
import signal
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import mechuq
from mechuq.errors import MechuqError

SHARDS = 4
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _option(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, **details)


RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Encoding = Annotated[str, _option("Of a text file.")]
Column = Annotated[str | None, _option("The column of --file to read. [default: NAME]")]
Label = Annotated[str | None, _option("What makes an answer right, such as rouge_l:0.3 or exact_match.")]


@app.callback()
def mechuq_command() -> None:
    """How likely is a language model's answer to be wrong, and where in the network does that show?"""


@app.command()
def demo(out: Annotated[Path, _option("Where to put the run and its report.")] = Path("mechuq-demo")) -> None:
    """Run a small model on the bundled questions, and write a report."""
    from mechuq.demo import demo

    print(demo(out).resolve())


@app.command()
def run(
    model: Annotated[str, _option("A hub name or a folder.")],
    data: Annotated[str, _option("A file, a dataset's name, or a run folder whose answers are to be scored.")],
    out: Annotated[Path, _option("The run folder. Running again computes only what it lacks.")],
    limit: Annotated[int | None, _option("Take a seeded sample of this size.")] = None,
    methods: Annotated[str | None, _option("Names with commas between, or all. NAME=METHOD renames one.")] = None,
    settings: Annotated[
        list[str] | None, _option("Such as dud.noise=0.3 or sar.limit=50.", "--set", metavar="NAME.KEY=VALUE")
    ] = None,
    shots: Annotated[int | None, _option("Worked examples in the prompt. [default: 3]")] = None,
    seed: Annotated[int, _option("Fixes the sample, the shots and all randomness.")] = 0,
    preset: Annotated[str, _option("default, or paper for the papers' settings.")] = "default",
    label: Label = None,
    context: Annotated[bool | None, _option("Give or withhold passages. [default: by dataset]")] = None,
    pairs: Annotated[bool, _option("Score HaluEval's written answers.", "--pairs")] = False,
    unanswerable: Annotated[bool, _option("Keep questions that have no answer.", "--unanswerable")] = False,
    split: Annotated[str | None, _option("Of a dataset from the hub.")] = None,
    columns: Annotated[list[str] | None, _option("Such as question=Frage.", "--columns", metavar="ROLE=NAME")] = None,
    encoding: Encoding = "utf-8-sig",
    instruction: Annotated[str | None, _option("Your own system message.")] = None,
    query: Annotated[str | None, _option("Your own format, with {question} and perhaps {context}.")] = None,
    shots_in_system: Annotated[
        bool | None, _option("Put the shots in the system message. [default: by preset]")
    ] = None,
    first_shots: Annotated[bool | None, _option("Take the first examples as shots. [default: by preset]")] = None,
    max_new_tokens: Annotated[int, _option("The longest answer.")] = 32,
    multiline: Annotated[bool, _option("Do not end an answer at a line end.", "--multiline")] = False,
    device: Annotated[str | None, _option("Such as cpu, cuda:1 or auto. [default: CUDA if there is one]")] = None,
    dtype: Annotated[str | None, _option("float32, bfloat16 or float16.")] = None,
    revision: Annotated[str | None, _option("The model's branch, tag or commit.")] = None,
    trust_remote_code: Annotated[bool, _option("Run code that comes with the model.", "--trust-remote-code")] = False,
    chat: Annotated[bool, _option("Use the model's chat template, if it has one.")] = True,
    batch_size: Annotated[int, _option("The most answers to write at once.")] = 8,
    dry_run: Annotated[bool, _option("Only print the time, memory and disk that it needs.", "--dry-run")] = False,
    shard: Annotated[str | None, _option("Do only this share of the examples.", metavar="I/N")] = None,
    slurm: Annotated[bool, _option("Submit the shards as a Slurm job array.", "--slurm")] = False,
    shards: Annotated[int | None, _option(f"How many to submit. [default: {SHARDS}]")] = None,
    sbatch: Annotated[list[str] | None, _option("Such as gpus=1 or time=2:00:00.", metavar="OPTION=VALUE")] = None,
) -> None:
    """Answer questions with a model, apply methods, and store the results."""
    given = dict(locals())
    if (slurm and shard) or (not slurm and (shards is not None or sbatch)):
        raise MechuqError("Give either --shard I/N, or --slurm with --shards and --sbatch.")
    by_method: dict[str, dict[str, Any]] = {}
    for target, value in _assignments("--set", settings).items():
        name, _, key = target.partition(".")
        by_method.setdefault(name, {})[key] = _literal(value)
    examples: Any
    if (Path(data) / "manifest.json").is_file():
        examples = mechuq.open_run(data)
    else:
        named = _assignments("--columns", columns)
        examples = mechuq.read_examples(
            data, context=context, pairs=pairs, split=split, columns=named, encoding=encoding
        )
    arguments = partial(mechuq.load, model, device, dtype, revision, trust_remote_code, chat), examples, out, methods
    options: dict[str, Any] = {
        "settings": by_method,
        "limit": limit,
        "shots": shots,
        "seed": seed,
        "preset": preset,
        "style": mechuq.PromptStyle(instruction, query, shots_in_system),
        "decoding": mechuq.Decoding(max_new_tokens, multiline),
        "label": label,
        "unanswerable": unanswerable,
        "first_shots": first_shots,
        "shard": shard,
        "batch_size": batch_size,
    }
    if dry_run:
        print(mechuq.dry_run(*arguments, **options))
    elif slurm:
        from mechuq.runs.start import plan_run

        _submit(given, plan_run(*arguments, **options).hub_models)
    else:
        print(mechuq.run(*arguments, **options).summary())


def _submit(given: dict[str, Any], helper_models: list[str]) -> None:
    """Queue the `run` command that was `given`, once for each shard."""
    from mechuq.hub import require_model
    from mechuq.runs.slurm import submit

    require_model(given["model"], given["revision"])
    for name in helper_models:
        require_model(name)
    out = given["out"].expanduser().resolve()
    logs, work = (
        out.with_name(f"{out.name}-slurm"),
        partial(run, **given | {"slurm": False, "shards": None, "sbatch": None}),
    )
    shards = SHARDS if given["shards"] is None else given["shards"]
    jobs = submit(work, shards, logs, _assignments("--sbatch", given["sbatch"]))
    print(f"Submitted job {jobs[0].job_id.partition('_')[0]}, in {len(jobs)} shards. Its logs go to {logs}.")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[Path, _option("The report's folder.")],
    label: Label = None,
    formats: Annotated[str, _option("Of the exported figures, or none.")] = "pdf,svg,png",
) -> None:
    """Write index.html, metrics.csv, figures/ and tables/ for one or more runs."""
    opened = [mechuq.open_run(path, label) for path in runs]
    print(mechuq.write_report(opened, out, [] if formats == "none" else formats.split(",")).resolve())


@app.command("label")
def add_label(
    folder: RunFolder,
    name: Annotated[str, typer.Argument(help="A rule such as bertscore or nli, or a name for the labels in --file.")],
    file: Annotated[Path | None, _option("Your own labels: an id column, and a column of true or false.")] = None,
    column: Column = None,
    model: Annotated[str | None, _option("The helper model of bertscore or nli.")] = None,
    encoding: Encoding = "utf-8-sig",
) -> None:
    """Store other labels in a run. `report --label NAME` then uses them."""
    from mechuq.runs.joining import read_column

    relabelled = mechuq.add_label(
        mechuq.open_run(folder), name, file and read_column(file, column or name, encoding), model
    )
    print(f"Stored the label {relabelled.label}. {relabelled.summary()}")


@app.command()
def join(
    folder: RunFolder,
    name: Annotated[str, typer.Argument(help="A name for the method.")],
    file: Annotated[Path, _option("An id column, and scores for which higher means more likely wrong.")],
    column: Column = None,
    probability: Annotated[bool, _option("They are chances of a wrong answer already.", "--probability")] = False,
    encoding: Encoding = "utf-8-sig",
) -> None:
    """Add another tool's scores to a run, by id."""
    from mechuq.runs.joining import read_column

    joined = mechuq.add_scores(mechuq.open_run(folder), name, read_column(file, column or name, encoding), probability)
    print(f"{name} has scores for {joined.results(name)['scored'].sum()} of {len(joined)} examples.")


def _assignments(flag: str, given: list[str] | None) -> dict[str, str]:
    for entry in given or ():
        if "=" not in entry:
            raise MechuqError(f"{flag} takes a name, = and a value, not {entry!r}.")
    return dict(entry.split("=", 1) for entry in given or ())


def _literal(value: str) -> Any:
    """A number, true, false or a list where the text is one in JSON, and otherwise the text."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a run saves its work, as on Ctrl-C
    warnings.formatwarning = lambda message, *where, **details: f"Warning: {message}\n"
    try:
        app(prog_name="mechuq")
    except (MechuqError, OSError) as error:
        sys.exit(f"Error: {error}")
