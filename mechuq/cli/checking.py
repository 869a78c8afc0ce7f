"""`mechuq check`."""

from pathlib import Path
from typing import Annotated, Any

import mechuq
from mechuq.cli.options import TrustRemoteCode, is_run_folder, option, parsed, read_data, resumable, with_flags
from mechuq.errors import MechuqError
from mechuq.options import ALL, LOADING, READING, among


@with_flags({name: ALL[name] for name in (*READING, *LOADING)})
def check(
    data: Annotated[str, option("A file or log with responses and their passages or tool results, or a run folder.")],
    out: Annotated[Path, option("The JSONL or CSV file for the scores.")],
    page: Annotated[str | None, option("Where to write the page, or none. [default: beside --out]")] = None,
    model: Annotated[str | None, option("The model that reads the answers. Another gives uncalibrated scores.")] = None,
    detector: Annotated[Path | None, option("Your own detector, from `mechuq fit --method token_probe`.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    **flags: Any,
) -> None:
    """Mark the words of answers that their sources do not support.

    It takes any system's answers, and needs no labels. If it is stopped, the same command resumes.
    """
    from mechuq.checking import files
    from mechuq.drawing.pages import require_replaceable

    shown = None if page == "none" else Path(page or out.with_suffix(".html")).expanduser()
    out, work = out.expanduser(), out.expanduser().with_name(f"{out.name}.unfinished")
    if len({path.expanduser().resolve() for path in (Path(data), out, shown or work)}) < 3:
        raise MechuqError("--data, --out and --page must be three different files.")
    files.require_ours(out)
    if shown:
        require_replaceable(shown)
    values = parsed(flags)
    examples = _with_responses(data, out, values)
    checker = mechuq.Checker(model, detector, trust_remote_code=trust_remote_code, **among(LOADING, values))
    with resumable():
        records = checker.check_file(examples, work)
    files.write_scores(out, records)
    if shown:
        files.write_marked_page(shown, records, examples, [checker.summary()])
    work.unlink(missing_ok=True)

    checked = [record for record in records if record["risk"] is not None]
    marked = sum(bool(record["spans"]) for record in checked)
    print(f"Checked {len(checked)} of {len(records)} answers, and marked words in {marked}: see {shown or out}.")
    for warning in dict.fromkeys(warning for record in checked for warning in record["warnings"]):
        print(f"For {sum(warning in record['warnings'] for record in checked)} of them: {warning}")
    if failures := [record["error"] for record in records if record["error"]]:
        print(f"{len(failures)} could not be checked, the first with: {failures[0]}")
    if not checked:
        raise MechuqError("No answer could be checked.")


def _with_responses(data: str, out: Path, values: dict[str, Any]) -> list["mechuq.Example"]:
    from mechuq.checking.inputs import to_check

    if is_run_folder(data):
        return mechuq.open_run(data).examples()
    examples, notes = to_check(lambda columns: read_data(data, out, values | {"columns": columns}), values["columns"])
    for note in notes:
        print(note)
    return examples
