"""What a run holds and lacks, in sentences."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mechuq.runs.run import Run

_LEFT_OUT = {
    "shot": "as shots",
    "with_shot": "for sharing a {leaves} with a shot",
    "unanswerable": "as unanswerable",
    "limit": "by the limit",
}


def summary(run: "Run") -> str:
    correct = run.table["correct"].dropna()
    lines = [f"{run.path} holds {len(run)} examples; {correct.sum()} of {len(correct)} labelled answers are right."]
    if acting := run.manifest["model"]["interventions"]:
        lines.append(f"Acting on the model: {', '.join(acting)}.")
    lines += filter(None, [run.unfinished(), *run.left_out(), *_columns(run), *run.fusions()])
    if shortened := run.answers["shortened"].sum():
        lines.append(f"{shortened} had their context shortened.")
    errors = {"Answering": run.table["error"], **{name: run.results(name)["error"] for name in run.methods}}
    for name, column in errors.items():
        if len(reasons := column.dropna()):
            lines.append(f"{name} failed on {len(reasons)}, first with: {reasons.iloc[0]}")
    return "\n".join(lines)


def unfinished(run: "Run") -> str | None:
    planned = run.manifest["planned"]
    if len(run) < planned["examples"]:
        return f"This run is unfinished: it holds {len(run)} of {planned['examples']} examples."
    unanswered, behind = run.answers["error"].notna(), []
    for name, count in planned["methods"].items():
        if name in run.methods and (done := (run.results(name)["tried"] | unanswered).sum()) < count:
            behind.append(f"{name} has done {done} of {count} examples")
    return f"This run is unfinished: {', '.join(behind)}." if behind else None


def left_out(run: "Run") -> list[str]:
    counts, leaves = run.manifest["left_out"], run.manifest["shots_leave_with"]
    lines = []
    if reasons := [f"{counts[key]} {why.format(leaves=leaves)}" for key, why in _LEFT_OUT.items() if key in counts]:
        rows = run.manifest["data"]["count"]
        lines.append(f"Of the data's {rows} rows, {sum(counts.values())} are left out: {', '.join(reasons)}.")
    if leaves != "group" and (kept := run.answers["group"].isin([shot.group for shot in run.shots]).sum()):
        lines.append(
            f"{kept} examples share a group with a shot, and are too many to leave out: "
            "if a shot could give away their answers, use no shots."
        )
    return lines


def _columns(run: "Run") -> list[str]:
    columns, lines = run.manifest["columns"], []
    if used := [name if name == role else f"{name} as {role}" for role, name in columns.get("used", {}).items()]:
        lines.append(f"Columns used: {', '.join(used)}.")
    if ignored := columns.get("ignored"):
        lines.append(f"Columns ignored: {', '.join(ignored)}.")
    return lines
