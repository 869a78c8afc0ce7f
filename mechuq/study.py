"""A study: several runs and their report, from one TOML file.

The file has options for all runs at the top, and a table `[runs.NAME]` for each. It describes its results: a run folder
that holds more, or something else, is refused.
"""

import gc
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from mechuq.data import Example, read_examples
from mechuq.data.sources import NAMES
from mechuq.drawing.look import Look, ReportStyle
from mechuq.engine.model import Model, load
from mechuq.errors import MechuqError, require_choice
from mechuq.labels import check_rule
from mechuq.labels.rules import helper_of
from mechuq.methods.registry import require_name
from mechuq.model.hub import is_checkpoint, require_model
from mechuq.options import ALL, LOADING, READING, among, run_arguments
from mechuq.plots.export import FORMATS
from mechuq.plots.publishing import publish_some
from mechuq.plots.report import write_report
from mechuq.runs import Run, open_run
from mechuq.runs.collect import collect
from mechuq.runs.estimate import Estimate, estimate
from mechuq.runs.joining import EXTERNAL, add_label, has_label
from mechuq.runs.plan import Plan
from mechuq.runs.shards import ReadOnlyError, Shard
from mechuq.runs.start import plan_run
from mechuq.storing import digest

OPTIONS: dict[str, Any] = {name: option.kind for name, option in ALL.items()}
OWN: dict[str, type] = {"model": str, "data": str, "answers_of": str, "labels": list, "transfer": bool}
_CALLED = {str: "a text", bool: "true or false", int: "a whole number", list: "a list of texts", dict: "a table"}
REPORT = "report"
_NOWHERE = ".check"  # a folder that is planned for and never made
_LOADING, _LABELS = "study_loading", "study_labels"  # keys of the manifest


@dataclass(frozen=True)
class Entry:
    """A run that is yet to be made.

    Attributes:
        name: That of its folder.
        model: A hub name or a folder.
        data: A file, or a dataset's name.
        answers_of: In place of data, the name of an earlier run, whose answers this model scores as a proxy.
        labels: Further rules, such as "nli", whose labels are stored once the run is complete.
        transfer: Whether the report carries probes between this run and the others of its model.
        options: Those of `mechuq run`, with underscores. `--set` is `settings`, as in `mechuq.run`.
    """

    name: str
    model: str
    data: str | None = None
    answers_of: str | None = None
    labels: list[str] = field(default_factory=list)
    transfer: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_name(self.name, "a run", taken=[self.name] if self.name.lower() == REPORT else [])
        if (self.data is None) == (self.answers_of is None):
            raise MechuqError("Give either data or answers_of.")
        for key, kind in OWN.items():
            if (value := getattr(self, key)) is not None:
                _require_type(key, value, kind)
        for rule in self.labels:
            check_rule(rule)
        for key, value in self.options.items():
            require_choice("option", key, OPTIONS)
            _require_type(key, value, OPTIONS[key])
        for key, kind in (("settings", dict), ("columns", str)):
            for name, value in self.options.get(key, {}).items():
                _require_type(f"{key}.{name}", value, kind)

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments of `mechuq.load`."""
        return {"name": self.model, **among(LOADING, self.options)}

    @property
    def running(self) -> dict[str, Any]:
        """The options of `mechuq.run`."""
        return run_arguments(self.options)

    def examples(self) -> list[Example]:
        return read_examples(self.data, **among(READING, self.options))


def _require_type(key: str, value: Any, kind: type) -> None:
    items = value if isinstance(value, list) else []
    if type(value) is not kind or not all(isinstance(item, str) for item in items):
        raise MechuqError(f"{key} takes {_CALLED[kind]}, not {value!r:.60}.")


@dataclass(frozen=True)
class Study:
    """Runs that belong together. Each has a folder of its name in `out`, beside their report's.

    `style` is that of their figures. A run must hold what its entry says and no more, though in a `trial` it may hold
    more examples.
    """

    entries: Sequence[Entry]
    out: Path
    trust_remote_code: bool = False
    style: ReportStyle = field(default_factory=ReportStyle)
    trial: bool = False

    def __post_init__(self) -> None:
        Look.of_report(**self.style)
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

        entries = [replace(one, options=changed(dict(one.options))) for one in self.entries]
        return replace(self, entries=entries, trial=self.trial or limit is not None)

    def check(self, only: Collection[str] = (), shard: str | None = None) -> dict[str, Plan]:
        """Read the data and reach every model that is still needed, so that a fault shows now and not in hours.

        Returns the runs' plans, but for those of proxies, which depend on answers yet to be written.
        """
        plans = {}
        for entry in self._chosen(only):
            with _blaming(entry.name):
                if entry.answers_of is None:
                    plans[entry.name] = plan = self._plan(entry, shard)
                else:  # any examples will do to check its options
                    plan = plan_run(None, "demo", self.out / entry.name / _NOWHERE, **entry.running)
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
        plans, models, done = self.check(only, shard), _Models(self.trust_remote_code), []
        is_whole = Shard.parse(shard).count == 1
        for entry in self._chosen(only):
            if entry.answers_of and not is_whole:
                continue
            with _blaming(entry.name):
                plan = plans.get(entry.name) or self._plan(entry, shard)
                if not _is_stored(entry, plan):
                    collect(models.of(entry), plan, progress)
                _record(entry, plan)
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
        plans, models = self.check(only, shard), _Models(self.trust_remote_code)
        for entry in self._chosen(only):
            with _blaming(entry.name):
                plan = plans.get(entry.name) or (self._plan(entry, shard) if self._has_answers(entry) else None)
                if plan is None:
                    models.of(entry)  # fetches it, so that the study then works offline
                    yield entry.name, None
                elif not _is_stored(entry, plan):
                    yield entry.name, estimate(partial(models.of, entry), plan)

    def report(
        self,
        runs: Sequence[Run],
        formats: Sequence[str] = FORMATS,
        figures: str | Path | None = None,
        replace: Collection[str] = (),
    ) -> Path:
        """Write the report of what `run` returned, and return its page. `figures` is a folder to `publish` it in."""
        names = {entry.name for entry in self.entries if entry.transfer}
        transfer = [run for run in runs if run.path.name in names]
        page = write_report(runs, self.out / REPORT, formats, transfer=transfer, **self.style)
        if figures is not None:
            self.publish(runs, figures, ["svg"] if formats else [], replace)
        return page

    def publish(
        self, runs: Sequence[Run], figures: str | Path, formats: Sequence[str] = ("svg",), replace: Collection[str] = ()
    ) -> None:
        """Add what `run` returned to a published folder, in which the study's other runs stay.

        It is refused if a published run would be lost or would shrink, unless `replace` names that run.
        """
        folders = {entry.name: self.out / entry.name for entry in self.entries}
        for run in runs:
            require_choice("run", run.path.name, folders)
        among = [entry.name for entry in self.entries if entry.transfer]
        publish_some({run.path.name: run for run in runs}, folders, among, figures, formats, replace, **self.style)

    def _chosen(self, only: Collection[str]) -> list[Entry]:
        for name in only:
            require_choice("run", name, [entry.name for entry in self.entries])
        return [entry for entry in self.entries if not only or entry.name in only]

    def _plan(self, entry: Entry, shard: str | None) -> Plan:
        source = entry.examples() if entry.answers_of is None else open_run(self.out / entry.answers_of)
        plan = plan_run(None, source, self.out / entry.name, shard=shard, **entry.running)
        if plan.folder.exists:
            # A run takes what is left out from its folder, and a study must not. A new folder shows what the file says.
            stated = plan_run(None, source, self.out / entry.name / _NOWHERE, **entry.running)
            surplus = [*_inherited(plan, stated), *_deleted_labels(entry, plan)]
            surplus += [] if self.trial else _beyond_limits(plan)
            if surplus:
                advice = "say so in the study again, or move that folder away to start anew"
                raise MechuqError(f"{plan.folder.path} holds {surplus[0]}: {advice}.")
        return plan

    def _has_answers(self, proxy: Entry) -> bool:
        return any((self.out / str(proxy.answers_of)).glob("answers/*.parquet"))

    def _is_complete(self, entry: Entry, plan: Plan | None) -> bool:
        if plan is None and self._has_answers(entry):
            plan = self._plan(entry, None)
        return plan is not None and _is_stored(entry, plan)


def _inherited(plan: Plan, stated: Plan) -> Iterator[str]:
    """Each option or method that a run folder holds, and its entry does not give."""
    # Data that is added later does not change the shots, so only their number counts.
    held, said = (
        {"preset": one.preset, **one.settings, "shots": len(one.shots), "edits": len(one.edits)}
        for one in (plan.config, stated.config)
    )
    yield from _differences("answers", held, said)
    asked = {method.name: method for method in stated.methods}
    for name, stored in plan.folder.manifest()["methods"].items():
        if name not in asked and stored["kind"] != EXTERNAL:
            yield f"results of {name}, which is not among the run's methods"
    for method in plan.methods:
        if method.name in asked:
            held, said = (one.settings | {"probe": one.probe} for one in (method, asked[method.name]))
            yield from _differences(f"results of {method.name}", held, said)


def _differences(what: str, held: Mapping[str, Any], said: Mapping[str, Any]) -> Iterator[str]:
    for key in said:
        if digest(held[key]) != digest(said[key]):
            yield f"{what} with {key}={held[key]!r}, where the study now means {said[key]!r}"


def _deleted_labels(entry: Entry, plan: Plan) -> Iterator[str]:
    for rule in plan.folder.manifest().get(_LABELS, ()):
        if rule not in entry.labels and has_label(open_run(plan.folder.path), rule):
            yield f"labels by {rule}, which is not among the run's labels"


def _beyond_limits(plan: Plan) -> Iterator[str]:
    """What a run folder holds of examples that a limit now leaves out."""
    results = plan.folder.results()
    held: dict[str, tuple[Mapping[str, Any], int | None]] = {"answers": (plan.folder.answers(["answer"]), None)}
    held |= {f"results of {method.name}": (results.get(method.name, {}), method.limit) for method in plan.computed}
    for what, (by_id, limit) in held.items():
        if beyond := by_id.keys() - {example.id for example in plan.sample[:limit]}:
            yield f"{len(by_id)} {what}, of which {len(beyond)} lie beyond the limit"


def _is_stored(entry: Entry, plan: Plan) -> bool:
    """Whether the model need not even be loaded. Only loading shows if a folder, revision or template has changed."""
    may_change = Path(entry.model).expanduser().is_dir() or entry.options.keys() & {"revision", "chat_template"}
    if may_change or not plan.is_complete():
        return False
    manifest, asked = plan.folder.manifest(), entry.loading
    if manifest["model"].get("chat_template") or any(key not in asked for key in manifest.get(_LOADING, ())):
        return False
    return all(manifest["model"][key] == asked[key] for key in ("name", "dtype", "chat") if key in asked)


def _record(entry: Entry, plan: Plan) -> None:
    """Store the entry's label rule, also if that is none, its further labels, and the options that load its model.

    Nothing else would show that one was deleted: a user may add labels too, and loading has defaults by the machine.
    """
    if plan.folder.manifest()["label"] != plan.label:
        with plan.folder.editing() as manifest:
            manifest["label"] = plan.label
    stated = {_LOADING: sorted(entry.loading.keys() - {"name", "device"}), _LABELS: sorted(entry.labels)}
    if any(plan.folder.manifest().get(key, []) != value for key, value in stated.items()):
        with suppress(ReadOnlyError), plan.folder.editing() as manifest:
            manifest |= stated


class _Models:
    """Holds one model at a time, for as long as runs in a row use it."""

    def __init__(self, trust_remote_code: bool) -> None:
        self.trust_remote_code = trust_remote_code
        self.held: tuple[dict[str, Any], Model] | None = None

    def of(self, entry: Entry) -> Model:
        loading = entry.loading
        if self.held is None or self.held[0] != loading:
            self.held = None
            gc.collect()  # a bridge refers to itself, and would keep its memory
            self.held = loading, load(**loading, trust_remote_code=self.trust_remote_code)
        return self.held[1]


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except MechuqError as error:
        raise MechuqError(f"Run {name}: {error}") from error


def read_study(path: str | Path, out: str | Path | None = None, data_folder: str | Path | None = None) -> Study:
    """Read a study from a TOML file.

    Args:
        path: The file.
        out: Where its run folders and report go. The default is `runs/<the file's name>`.
        data_folder: Where the data files that it names lie. The default is the file's own folder.
    """
    path = Path(path).expanduser()
    try:
        shared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise MechuqError(f"{path} cannot be read as a study file, which is TOML in UTF-8: {error}.") from error
    tables = shared.pop("runs", None)
    if not (tables and isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise MechuqError(f"{path} needs a table for each run, with a heading such as [runs.squad].")
    style: Any = {key: shared.pop(key) for key in ReportStyle.__annotations__ if key in shared}
    data_folder = Path(data_folder or path.parent).expanduser()
    made: dict[str, list[Entry]] = {}
    for name, table in tables.items():
        with _blaming(name):
            made[name] = list(_entries(name, _options(shared, table, data_folder), path.parent, made))
    entries = [entry for found in made.values() for entry in found]
    models = [entry.model for entry in entries]
    entries.sort(key=lambda entry: (entry.answers_of is not None, models.index(entry.model)))  # each loads once
    return Study(entries, Path(out or Path("runs", path.stem)).expanduser(), style=style)


def _options(shared: Mapping[str, Any], own: Mapping[str, Any], data_folder: Path) -> dict[str, Any]:
    options = {**shared, **own}
    for key in options:
        require_choice("option", key, OWN | OPTIONS)
    if "answers_of" in own and "data" not in own:
        options.pop("data", None)
    if isinstance(data := options.get("data"), str) and data.lower() not in NAMES:
        options["data"] = str(data_folder / Path(data).expanduser())
    if isinstance(requests := options.get("requests"), str):
        options["requests"] = str(data_folder / Path(requests).expanduser())
    for key in [key for key, value in options.items() if OPTIONS.get(key) is list and isinstance(value, str)]:
        options[key] = [name.strip() for name in options[key].split(",")]
    return options


def _entries(name: str, options: dict[str, Any], folder: Path, earlier: Mapping[str, list[Entry]]) -> Iterator[Entry]:
    """A run for each of a list of models, and for each run of the table whose answers are to be scored."""
    own = {key: options.pop(key) for key in OWN if key in options}
    if isinstance(template := options.get("chat_template"), str) and "{{" not in template:
        options["chat_template"] = str(folder / Path(template).expanduser())
    if not (model := own.pop("model", None)):
        raise MechuqError("It names no model.")
    models = {f"-{_short(each)}": each for each in model} if isinstance(model, list) else {"": model}
    if isinstance(model, list) and len(models) < len(model):
        raise MechuqError("Two of its models have the same last name: give each a table of its own.")
    sources: dict[str, dict[str, str]] = {"": {}}
    if isinstance(table := own.get("answers_of"), str) and table in earlier:
        sources = {entry.name.removeprefix(table): {"answers_of": entry.name} for entry in earlier[table]}
    for (suffix, each), (of_source, source) in product(models.items(), sources.items()):
        is_beside = isinstance(each, str) and is_checkpoint(folder / each)
        found = str((folder / each).resolve()) if is_beside else each
        yield Entry(name + suffix + of_source, found, **own | source, options=options)


def _short(model: object) -> str:
    return re.sub(r"[^a-z0-9-]", "_", Path(str(model)).name.lower())
