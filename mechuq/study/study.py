"""Making a study's runs, one after another."""

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from mechuq.drawing.look import Look, Style
from mechuq.errors import MechuqError, require_choice
from mechuq.hub import require_model
from mechuq.labels.rules import helper_of
from mechuq.model.loading import load
from mechuq.model.model import Model
from mechuq.report import write_report
from mechuq.report.export import FORMATS
from mechuq.report.publishing import publish_some
from mechuq.runs import Run, add_label, open_run
from mechuq.runs.estimate import Estimate, estimate
from mechuq.runs.folder import Folder
from mechuq.runs.joining import has_label
from mechuq.runs.plan import Plan
from mechuq.runs.shards import Shard
from mechuq.runs.start import carry_out, loading_as_stored, plan_run
from mechuq.study.entry import REPORT, Entry


@dataclass(frozen=True)
class Study:
    """Runs that belong together. Each has a folder of its name in `out`, beside their report's.

    `style` has the `width`, `font` and `names` of their figures.
    """

    entries: Sequence[Entry]
    out: Path
    trust_remote_code: bool = False
    style: Style = field(default_factory=Style)

    def __post_init__(self) -> None:
        Look.of(**self.style)
        for index, entry in enumerate(self.entries):
            earlier = [other.name for other in self.entries[:index]]
            if entry.name.lower() in map(str.lower, earlier):
                raise MechuqError(f"Two runs are named {entry.name}.")
            if entry.answers_of is not None and entry.answers_of not in earlier:
                raise MechuqError(f"Run {entry.name}: answers_of must name a run that comes before it.")

    def overridden(self, limit: int | None = None, device: str | None = None) -> "Study":
        """The same study with at most `limit` examples a run, or on another device."""

        def changed(options: dict[str, Any]) -> dict[str, Any]:
            if limit is not None:
                options["limit"] = min(limit, options.get("limit", limit))
            return options | ({"device": device} if device else {})

        return replace(self, entries=[replace(one, options=changed(dict(one.options))) for one in self.entries])

    def check(self, only: Collection[str] = (), shard: str | None = None) -> dict[str, Plan]:
        """Read the data and reach every model that is still needed, so that a fault shows now and not in hours.

        Returns the runs' plans, but for those of proxies, which depend on answers yet to be written.
        """
        plans = {}
        for entry in self._chosen(only):
            with blaming(entry.name):
                if entry.answers_of is None:
                    plans[entry.name] = plan = self._plan(entry, shard)
                else:  # any examples will do to check its options
                    plan = plan_run(None, "demo", self.out / entry.name / ".check", **entry.running)
                if not self._is_complete(entry, plans.get(entry.name)):
                    require_model(entry.model, entry.options.get("revision"))
                    for name in [*plan.hub_models, *filter(None, map(helper_of, entry.labels))]:
                        require_model(name)
        return plans

    def run(self, only: Collection[str] = (), shard: str | None = None, progress: bool = True) -> list[Run]:
        """Compute what the runs lack, and return those that were worked on or found complete.

        Args:
            only: The names of some runs. The default is all.
            shard: Such as "2/8". A shard leaves proxies and further labels to a later call without one.
            progress: Show progress bars, and a summary of each run.
        """
        plans, models, done = self.check(only, shard), _Models(self.out, self.trust_remote_code), []
        is_whole = Shard.parse(shard).count == 1
        for entry in self._chosen(only):
            if entry.answers_of and not is_whole:
                continue
            with blaming(entry.name):
                plan = plans.get(entry.name) or self._plan(entry, shard)
                if not _is_stored(entry, plan):
                    carry_out(plan, models.of(entry), progress)
                run = open_run(plan.folder.path, device=entry.options.get("device"))
                for rule in entry.labels if is_whole else ():
                    if not has_label(run, rule):
                        run = add_label(run, rule).reopen(run.label)
            if progress:
                tqdm.write(run.summary())
            done.append(run)
        return done

    def dry_run(self, only: Collection[str] = (), shard: str | None = None) -> Iterator[tuple[str, Estimate | None]]:
        """What each unfinished run would cost. A proxy's is None until the answers that it scores exist."""
        plans, models = self.check(only, shard), _Models(self.out, self.trust_remote_code)
        for entry in self._chosen(only):
            with blaming(entry.name):
                plan = plans.get(entry.name) or (self._plan(entry, shard) if self._has_answers(entry) else None)
                if plan is None:
                    models.of(entry)  # fetches it, so that the study then works offline
                    yield entry.name, None
                elif not _is_stored(entry, plan):
                    yield entry.name, estimate(partial(models.of, entry), plan)

    def report(self, runs: Sequence[Run], formats: Sequence[str] = FORMATS, figures: str | Path | None = None) -> Path:
        """Write the report of what `run` returned, and return its page. `figures` is a folder to `publish` it in."""
        names = {entry.name for entry in self.entries if entry.transfer}
        transfer = [run for run in runs if run.path.name in names]
        page = write_report(runs, self.out / REPORT, formats, transfer=transfer, **self.style)
        if figures is not None:
            self.publish(runs, figures, ["svg"] if formats else [])
        return page

    def publish(self, runs: Sequence[Run], figures: str | Path, formats: Sequence[str] = ("svg",)) -> None:
        """Add what `run` returned to a published folder. The study's other runs stay there, and any others go."""
        folders = {entry.name: self.out / entry.name for entry in self.entries}
        for run in runs:
            require_choice("run", run.path.name, folders)
        among = [entry.name for entry in self.entries if entry.transfer]
        publish_some({run.path.name: run for run in runs}, folders, among, figures, formats, **self.style)

    def _chosen(self, only: Collection[str]) -> list[Entry]:
        for name in only:
            require_choice("run", name, [entry.name for entry in self.entries])
        return [entry for entry in self.entries if not only or entry.name in only]

    def _plan(self, entry: Entry, shard: str | None) -> Plan:
        source = entry.examples() if entry.answers_of is None else open_run(self.out / entry.answers_of)
        return plan_run(None, source, self.out / entry.name, shard=shard, **entry.running)

    def _has_answers(self, proxy: Entry) -> bool:
        return any((self.out / str(proxy.answers_of)).glob("answers/*.parquet"))

    def _is_complete(self, entry: Entry, plan: Plan | None) -> bool:
        if plan is None and self._has_answers(entry):
            plan = self._plan(entry, None)
        return plan is not None and _is_stored(entry, plan)


def _is_stored(entry: Entry, plan: Plan) -> bool:
    """Whether the model need not even be loaded. Only loading shows if a folder, revision or template has changed."""
    may_change = Path(entry.model).expanduser().is_dir() or entry.options.keys() & {"revision", "chat_template"}
    if may_change or not plan.is_complete():
        return False
    stored, asked = plan.folder.manifest()["model"], entry.loading
    return all(stored[key] == asked[key] for key in ("name", "dtype", "chat") if key in asked)


class _Models:
    """Holds one model at a time, for as long as runs in a row use it."""

    def __init__(self, out: Path, trust_remote_code: bool) -> None:
        self.out, self.trust_remote_code = out, trust_remote_code
        self.held: tuple[dict[str, Any], Model] | None = None

    def of(self, entry: Entry) -> Model:
        loading = loading_as_stored(Folder(self.out / entry.name)) | entry.loading
        if self.held is None or self.held[0] != loading:
            self.held = None
            gc.collect()  # a bridge refers to itself, and would keep its memory
            self.held = loading, load(**loading, trust_remote_code=self.trust_remote_code)
        return self.held[1]


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except MechuqError as error:
        raise MechuqError(f"Run {name}: {error}") from error
