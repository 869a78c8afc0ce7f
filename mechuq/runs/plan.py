"""Everything about a run that can be settled, or refused, before the model is loaded."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from mechuq.data import Example, Examples, read_examples, sample_order
from mechuq.data.example import BadRecord, report_errors, require_usable
from mechuq.errors import MechuqError, require_choice
from mechuq.labels import check_rule
from mechuq.labels.rules import helper_of
from mechuq.methods import fused
from mechuq.methods.config import MethodConfig, configure
from mechuq.methods.registry import Function
from mechuq.options import RunOptions, among
from mechuq.runs.code import Code, describe_code, is_same_code
from mechuq.runs.config import RunConfig, first_config, settle, with_default_rule
from mechuq.runs.folder import Folder, Row, example_to_row
from mechuq.runs.interventions import as_edits
from mechuq.runs.results import complete_methods
from mechuq.runs.run import Run
from mechuq.runs.shards import Shard

DEFAULT_METHODS = ("combined", "dud", "perplexity", "sequence_probability", "token_entropy", "length")
Methods = str | Iterable[str | Function] | None
_LEAST = {"limit": ("limit", 1), "seed": ("seed", 0), "shots": ("number of shots", 0), "batch_size": ("batch size", 1)}


class Job(NamedTuple):
    """An example, and the names of the methods that it still lacks."""

    example: Example
    methods: list[str]


@dataclass(frozen=True)
class Plan:
    """The work of a run: its two configurations, applied to some examples.

    Attributes:
        examples: All the data, in its own order.
        pool: The examples that the run can take, in the order of the seeded sample.
        columns: Those of the data that were used and ignored.
        label, limit, shard, batch_size, recompute, harmless: The options of `mechuq.run`.
    """

    folder: Folder
    config: RunConfig
    methods: Sequence[MethodConfig]
    examples: Sequence[Example]
    pool: Sequence[Example]
    columns: Mapping[str, Any]
    shard: Shard
    label: str | None = None
    limit: int | None = None
    batch_size: int | None = None
    recompute: Sequence[str] = ()
    harmless: Sequence[str] = ()

    @property
    def sample(self) -> Sequence[Example]:
        return self.pool[: self.limit]

    @property
    def computed(self) -> list[MethodConfig]:
        """The methods that store results of their own."""
        return [method for method in self.methods if not method.is_derived]

    @property
    def helper_models(self) -> list[str]:
        return list(dict.fromkeys(name for method in self.methods for name in method.helper_models))

    @property
    def hub_models(self) -> list[str]:
        """The helper models of the methods and of the label rule."""
        return [*self.helper_models, *filter(None, [self.label and helper_of(self.label)])]

    @cached_property
    def code(self) -> dict[str, Code]:
        """The digests of the user's own methods, as they were before the run called them."""
        return self.describe_code()

    def describe_code(self) -> dict[str, Code]:
        own = {config.name: config.method for config in self.methods if not config.method.is_built_in}
        return {name: describe_code(method.function, method.prepare) for name, method in own.items()}

    def missing(self) -> list[Job]:
        """The work of this shard that the folder does not hold yet."""
        results, answers = (self.folder.results(), self.folder.answers(["answer"])) if self.folder.exists else ({}, {})
        for name in self.discarded(self.folder.manifest()) if self.folder.exists else ():
            results.pop(name, None)
        done = {(name, key) for name, rows in results.items() for key, row in rows.items() if row["final"]}
        answered = {key for key, row in answers.items() if not row["error"]}
        jobs, computed = [], self.computed
        for rank, example in self.shard.of(list(enumerate(self.sample))):
            due = [method for method in computed if rank < (method.limit or math.inf)]
            lacking = [method.name for method in due if (method.name, example.id) not in done]
            if not example.error and (lacking or example.id not in answered):
                jobs.append(Job(example, lacking))
        return jobs

    def unreadable_rows(self) -> list[Row]:
        """The rows that are yet to be stored for this shard's examples that could not be read."""
        ids = {example.id for example in self.shard.of(self.sample) if example.error}
        if ids and self.folder.exists:
            ids -= self.folder.answers(["answer"]).keys()
        return [example_to_row(one) | {"position": index} for index, one in enumerate(self.examples) if one.id in ids]

    def is_complete(self) -> bool:
        """Whether collecting would leave the folder's answers and results as they are."""
        if not self.folder.exists:
            return False
        manifest = self.folder.manifest()
        entered = all(manifest["methods"].get(one.name, {}).get("probe") == one.probe for one in self.methods)
        is_same = entered and self.label in (None, manifest["label"]) and not self.discarded(manifest)
        return is_same and not self.missing() and not self.unreadable_rows()

    def discarded(self, manifest: Mapping[str, Any]) -> list[str]:
        """The methods to compute again. A shard keeps what another shard has already computed again."""
        asked = [one for one in self.methods if one.name in self.recompute and one.name in manifest["methods"]]
        if self.shard.count > 1:
            asked = [one for one in asked if other_setting(one, manifest) or self.is_edited(one.name, manifest)]
        return [method.name for method in asked]

    def is_edited(self, name: str, manifest: Mapping[str, Any]) -> bool:
        """Whether the stored digest of a user's method differs from its code."""
        then = manifest["code"].get(name)
        return then is not None and name in self.code and not is_same_code(then, self.code[name])


def other_setting(asked: MethodConfig, manifest: Mapping[str, Any]) -> str | None:
    """How the stored method of that name differs from the one asked for, if it does."""
    stored = manifest["methods"][asked.name]
    then, now = {"method": stored["kind"], **stored["settings"]}, {"method": asked.kind, **asked.settings}
    for key in sorted(then.keys() | now.keys()):
        if then.get(key, asked.method.defaults.get(key)) != now.get(key):
            return f"{key}={then.get(key)!r}, not {now.get(key)!r}"
    return None


def make_plan(data: Any, folder: Folder, methods: Methods, options: RunOptions) -> Plan:
    """`data` is what `mechuq.run` takes as its examples."""
    options, source = _checked(options), None
    if isinstance(data, Run):
        options["label"] = options.get("label") or data.manifest["label"]
        data, source = data.examples(), RunConfig.from_json(data.manifest)
    read = as_examples(data)
    folder.require_ours()
    start = RunConfig.from_json(folder.manifest()) if folder.exists else first_config(options.get("preset"), source)
    examples = with_default_rule(read, start.default_rule)
    config = settle(start, examples, options, is_stored=folder.exists, source=source)
    return Plan(
        folder,
        config,
        _methods(methods, options, config.preset, folder),
        examples,
        pool=sample_order(config.pool(examples), config.seed),
        columns={"used": read.columns_used, "ignored": read.columns_ignored} if isinstance(read, Examples) else {},
        shard=Shard.parse(options.get("shard")),
        **among(["label", "limit", "batch_size", "recompute", "harmless"], options),
    )


def _methods(names: Methods, given: RunOptions, preset: str, folder: Folder) -> list[MethodConfig]:
    """The methods asked for, with the folder's values for the settings that were left out."""
    entries = folder.manifest()["methods"] if folder.exists else {}
    held = {name: MethodConfig.from_json(name, entry) for name, entry in entries.items()}
    asked = configure(DEFAULT_METHODS if names is None else names, given.get("settings") or {}, preset)
    asked = [_as_held(method, held.get(method.name), given) for method in asked]
    asked = fused.add_parts(
        asked, held, lambda: complete_methods(folder.results(), folder.answers().values()) if held else [], preset
    )
    for option, listed in among(["recompute", "harmless"], given).items():
        for name in listed:
            require_choice(f"method in {option}", name, [method.name for method in asked])
    return asked


def _as_held(asked: MethodConfig, held: MethodConfig | None, given: RunOptions) -> MethodConfig:
    is_ours = asked.method.is_built_in
    is_rewritten = not is_ours and asked.name in (given.get("recompute") or ())  # its new defaults are wanted
    if held is None or held.kind != asked.kind or is_rewritten:
        return asked
    chosen = {*(given.get("settings") or {}).get(asked.name, {})}
    if given.get("preset"):
        chosen |= {*asked.method.paper}
    left_out = {key: value for key, value in held.settings.items() if key in asked.settings and key not in chosen}
    # A user's method names its probe in its decorator.
    probe = held.probe if is_ours and "probe" not in chosen else asked.probe
    return replace(asked, settings=asked.settings | left_out, probe=probe)


def as_examples(source: Any) -> Sequence[Example]:
    """A list of examples as it is, or what `read_examples` reads."""
    is_list = isinstance(source, (list, tuple)) and all(isinstance(example, Example) for example in source)
    if not is_list:
        return read_examples(source)
    if not source:
        raise MechuqError("There are no examples to run.")
    if repeated := [key for key, count in Counter(example.id for example in source).items() if count > 1]:
        raise MechuqError(f"Examples need ids of their own, but {repeated[0]!r} is repeated.")
    usable = [_usable(example) for example in source]
    if any(checked is not example for checked, example in zip(usable, source, strict=True)):
        report_errors(usable)
        return usable
    return source


def _usable(example: Example) -> Example:
    """The example, or one that holds the reason why it could not be stored."""
    try:
        require_usable(example, f"Example {example.id!r:.60}")
    except MechuqError as error:
        return BadRecord(str(error), example.question, example.id).as_example(example.dataset, example.label_rule)
    return example


def _checked(given: RunOptions) -> RunOptions:
    options: Any = dict(given)
    for key, (name, least) in _LEAST.items():
        if isinstance(value := options.get(key), int) and value < least:
            raise MechuqError(f"The {name} must be at least {least}, not {value}.")
    for key in ("recompute", "harmless"):
        if isinstance(names := options.get(key), str):
            options[key] = [name.strip() for name in names.split(",")]
    if options.get("edits") is not None:
        options["edits"] = as_edits(options["edits"])
    if options.get("label") is not None:
        check_rule(options["label"])
    Shard.parse(options.get("shard"))
    return options
