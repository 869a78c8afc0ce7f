"""`mechuq run`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import mechuq
from mechuq.cli.options import DryRun, TrustRemoteCode, option, parsed, read_data, resumable, with_flags
from mechuq.cli.sharing import Sbatch, Shard, Shards, Slurm, require_one_way, submit_shards
from mechuq.options import ALL, LOADING, among, run_arguments


@with_flags(ALL)
def run(
    model: Annotated[str, option("A hub name or a folder.")],
    data: Annotated[str, option("A file, a dataset's name, or a run folder whose answers are to be scored.")],
    out: Annotated[Path, option("The run folder. Running again computes only what it lacks.")],
    trust_remote_code: TrustRemoteCode = False,
    dry_run: DryRun = False,
    shard: Shard = None,
    slurm: Slurm = False,
    shards: Shards = None,
    sbatch: Sbatch = None,
    **flags: Any,
) -> None:
    """Answer questions, apply methods, and store the results.

    An option that is left out takes the value that the run folder holds, or else the default of the data's task.
    """
    given = {name: value for name, value in locals().items() if name != "flags"} | flags
    require_one_way(shard, slurm, shards, sbatch)
    values = parsed(flags)
    examples = read_data(data, out, values)
    from mechuq.hub import require_model
    from mechuq.runs.folder import Folder
    from mechuq.runs.start import loading_as_stored, plan_run

    loading = loading_as_stored(Folder(out)) | among(LOADING, values)
    load = partial(mechuq.load, model, trust_remote_code=trust_remote_code, **loading)
    options: dict[str, Any] = run_arguments(values) | {"shard": shard}
    if dry_run:
        print(mechuq.dry_run(load, examples, out, **options))
    elif slurm:
        helper_models = plan_run(load, examples, out, **options).hub_models
        require_model(model, values.get("revision"))
        for name in helper_models:
            require_model(name)
        submit_shards(run, given, out)
    else:
        with resumable():
            print(mechuq.run(load, examples, out, **options).summary())
