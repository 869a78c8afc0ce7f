"""From what a caller gives to a plan that is checked against its folder."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mechuq.data import Example, Examples, read_examples, sample_order
from mechuq.data.example import BadRecord, report_errors, require_usable
from mechuq.errors import MechuqError
from mechuq.labels import check_rule
from mechuq.methods.config import Request
from mechuq.options import RunOptions
from mechuq.runs.edits import as_edits
from mechuq.runs.folder import Folder
from mechuq.runs.manifest import require_match
from mechuq.runs.plan import Plan
from mechuq.runs.recipe import Recipe
from mechuq.runs.requesting import Methods, requested
from mechuq.runs.run import Run
from mechuq.runs.setup import Setup, as_in_run, first_setup, settle
from mechuq.runs.shards import Shard

_LEAST = {"limit": ("limit", 1), "seed": ("seed", 0), "shots": ("number of shots", 0), "batch_size": ("batch size", 1)}


def make_plan(data: Any, folder: Folder, methods: Methods, options: RunOptions) -> Plan:
    """`data` is what `mechuq.run` takes as its examples."""
    options, source = _checked(options), None
    if isinstance(data, Run):
        options["label"] = options.get("label") or data.manifest["label"]
        data, source = data.examples(), Setup.of(data.manifest)
    examples, stored = as_examples(data), _stored_setup(folder)
    start = stored or first_setup(options.get("preset"), source)
    ruled = as_in_run(examples, start.default_rule)
    setup = settle(start, ruled, options, is_stored=stored is not None, source=source)
    pool, requests = sample_order(setup.pool(ruled), setup.seed), requested(methods, options, setup.preset, folder)
    return _matched(Plan(folder, ruled, pool, requests, setup, options, _columns(examples)))


def scoring_plan(
    data: Any, folder: Folder, recipe: Recipe, request: Request, setup: Setup, options: RunOptions
) -> Plan:
    """A detector's plan: every example is taken, and nothing is chosen from the data."""
    examples, stored = as_examples(data), _stored_setup(folder)
    ruled = as_in_run(examples, (stored or setup).default_rule)
    setup = replace(setup, unanswerable=True, first_shots=False)
    return _matched(Plan(folder, ruled, ruled, [request], setup, _checked(options), _columns(examples), recipe))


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


def _stored_setup(folder: Folder) -> Setup | None:
    folder.require_ours()
    return Setup.of(folder.manifest()) if folder.exists else None


def _columns(examples: Sequence[Example]) -> dict[str, Any]:
    if not isinstance(examples, Examples):
        return {}
    return {"used": examples.columns_used, "ignored": examples.columns_ignored}


def _matched(plan: Plan) -> Plan:
    if plan.folder.exists:
        require_match(plan.folder.manifest(), plan)
    return plan
