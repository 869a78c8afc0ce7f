"""`mechuq run`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import mechuq
from mechuq.cli.options import (
    BatchSize,
    Columns,
    Context,
    Device,
    DryRun,
    Dtype,
    Encoding,
    Label,
    Pairs,
    Revision,
    Split,
    TrustRemoteCode,
    assignments,
    literal,
    option,
    read_data,
    resumable,
)
from mechuq.cli.sharing import Sbatch, Shard, Shards, Slurm, require_one_way, submit_shards


def run(
    model: Annotated[str, option("A hub name or a folder.")],
    data: Annotated[str, option("A file, a dataset's name, or a run folder whose answers are to be scored.")],
    out: Annotated[Path, option("The run folder. Running again computes only what it lacks.")],
    limit: Annotated[int | None, option("Take a seeded sample of this size.")] = None,
    methods: Annotated[str | None, option("Names with commas between, or all. NAME=METHOD renames one.")] = None,
    settings: Annotated[
        list[str] | None, option("Such as dud.noise=0.3 or sar.limit=50.", "--set", metavar="NAME.KEY=VALUE")
    ] = None,
    shots: Annotated[int | None, option("Worked examples in the prompt. [default: 3]")] = None,
    seed: Annotated[int, option("Fixes the sample, the shots and all randomness.")] = 0,
    preset: Annotated[str, option("default, or paper for the papers' settings.")] = "default",
    label: Label = None,
    context: Context = None,
    pairs: Pairs = False,
    unanswerable: Annotated[bool, option("Keep questions that have no answer.", "--unanswerable")] = False,
    split: Split = None,
    columns: Columns = None,
    encoding: Encoding = "utf-8-sig",
    instruction: Annotated[str | None, option("Your own system message.")] = None,
    query: Annotated[str | None, option("Your own format, with {question} and perhaps {context}.")] = None,
    shots_in_system: Annotated[bool | None, option("Put the shots in the system message. [default: by preset]")] = None,
    first_shots: Annotated[bool | None, option("Take the first examples as shots. [default: by preset]")] = None,
    max_prompt_tokens: Annotated[int | None, option("Shorten the context of a longer prompt, and flag it.")] = None,
    max_new_tokens: Annotated[int, option("The longest answer.")] = 32,
    multiline: Annotated[bool, option("Do not end an answer at a line end.", "--multiline")] = False,
    thinking: Annotated[bool, option("Turn on the chat template's switch for reasoning.", "--thinking")] = False,
    answer_after: Annotated[str | None, option("The text that ends the reasoning, such as </think>.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    chat: Annotated[bool, option("Use the model's chat template, if it has one.")] = True,
    batch_size: BatchSize = 8,
    dry_run: DryRun = False,
    shard: Shard = None,
    slurm: Slurm = False,
    shards: Shards = None,
    sbatch: Sbatch = None,
) -> None:
    """Answer questions with a model, apply methods, and store the results."""
    given = dict(locals())
    require_one_way(shard, slurm, shards, sbatch)
    by_method: dict[str, dict[str, Any]] = {}
    for target, value in assignments("--set", settings).items():
        name, _, key = target.partition(".")
        by_method.setdefault(name, {})[key] = literal(value)
    examples = read_data(data, out, context, pairs, split, columns, encoding)
    arguments = partial(mechuq.load, model, device, dtype, revision, trust_remote_code, chat), examples, out, methods
    options: dict[str, Any] = {
        "settings": by_method,
        "limit": limit,
        "shots": shots,
        "seed": seed,
        "preset": preset,
        "style": mechuq.PromptStyle(instruction, query, shots_in_system, thinking, max_prompt_tokens),
        "decoding": mechuq.Decoding(max_new_tokens, multiline, answer_after),
        "label": label,
        "unanswerable": unanswerable,
        "first_shots": first_shots,
        "shard": shard,
        "batch_size": batch_size,
    }
    if dry_run:
        print(mechuq.dry_run(*arguments, **options))
    elif slurm:
        from mechuq.hub import require_model
        from mechuq.runs.start import plan_run

        helper_models = plan_run(*arguments, **options).hub_models
        require_model(model, revision)
        for name in helper_models:
            require_model(name)
        submit_shards(run, given, out)
    else:
        with resumable():
            print(mechuq.run(*arguments, **options).summary())
