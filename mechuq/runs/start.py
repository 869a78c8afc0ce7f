"""`mechuq.run` and its dry run: from a model and examples to a run folder."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mechuq.data import Example, read_examples
from mechuq.data.limits import require_usable
from mechuq.errors import MechuqError
from mechuq.methods.registry import Function
from mechuq.model import Decoding, Model, PromptStyle, as_model
from mechuq.model.lens import Lens, is_lens
from mechuq.runs.collect import collect
from mechuq.runs.estimate import Estimate, estimate
from mechuq.runs.plan import Plan, from_settings, make_plan
from mechuq.store.folder import Folder
from mechuq.store.run import Run, open_run


def run(
    model: Model | Lens | Callable[[], Model],
    examples: Sequence[Example] | Run | Any,
    out: str | Path,
    methods: str | Iterable[str | Function] | None = None,
    *,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    limit: int | None = None,
    shots: int | Sequence[Example] | None = None,
    seed: int = 0,
    preset: str = "default",
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    label: str | None = None,
    unanswerable: bool = False,
    first_shots: bool | None = None,
    progress: bool = True,
    shard: str | None = None,
    batch_size: int = 8,
) -> Run:
    """Answer the examples, apply the methods, and store it all in `out`. Running again computes only what is missing.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer. A function that loads one is called
            only once everything else has been checked.
        examples: A list of examples, or anything that `read_examples` reads. Given a `Run`, this model scores
            that run's answers as a proxy, by default with its shots, prompt and label rule.
        out: The run folder.
        methods: Names, or "all". `"loud=dud"` runs `dud` under another name, to give it other settings.
            The default is `dud`, the three likelihood scores and `length`.
        settings: By name, as in `{"loud": {"noise": 0.3}}`. Every method also takes `limit` and `probe`.
        limit: Take a seeded sample of this size. A larger one contains a smaller one.
        shots: A number of worked examples, which leave the pool with their groups, or the examples themselves.
            The default is 3, or none for data that brings its own prompts or answers or lacks references.
        seed: Fixes the sample, the shots and every method's randomness.
        preset: "paper" selects the papers' settings where ours differ.
        style: The words around the questions.
        decoding: Where an answer ends.
        label: The rule that says which answers are right. The default suits the dataset.
        unanswerable: Keep questions that have no answer, for which a refusal is right.
        first_shots: Take the first examples as shots, as the paper preset does, and not a seeded choice.
        progress: Show a progress bar.
        shard: Such as "2/8": do only that share of the examples. Other processes can do the rest at the same time.
        batch_size: The most answers to write at once.
    """
    plan = _plan(**locals())
    collect(loaded(model), plan, progress)
    return open_run(out)


def dry_run(model: Model | Lens | Callable[[], Model], *arguments: Any, **options: Any) -> Estimate:
    """Take what `run` takes, time a few examples, and say what the rest would cost. Nothing is stored.

    It fetches every model and dataset that the run needs, which then works offline.
    """
    return estimate(partial(loaded, model), plan_run(model, *arguments, **options))


def plan_run(*arguments: Any, **options: Any) -> Plan:
    """Take what `run` takes, and make the checks that need no model."""
    given = inspect.signature(run).bind(*arguments, **options)
    given.apply_defaults()
    return _plan(**given.arguments)


def _plan(model: object, examples: Any, out: str | Path, progress: bool, **options: Any) -> Plan:
    if isinstance(examples, Run):
        options |= _as_in(examples, **options)
        examples = examples.examples()
    return make_plan(as_examples(examples), Folder(out), **options)


def as_examples(source: Any) -> Sequence[Example]:
    """A list of examples as it is, or what `read_examples` reads."""
    is_list = isinstance(source, (list, tuple)) and all(isinstance(example, Example) for example in source)
    if not is_list:
        return read_examples(source)
    if not source:
        raise MechuqError("There are no examples to run.")
    if repeated := [key for key, count in Counter(example.id for example in source).items() if count > 1]:
        raise MechuqError(f"Examples need ids of their own, but {repeated[0]!r} is repeated.")
    for example in source:
        require_usable(example, f"Example {example.id!r:.60}")
    return source


def _as_in(
    source: Run, shots: Any, style: PromptStyle | None, label: str | None, unanswerable: bool, **others: Any
) -> dict[str, Any]:
    """The options of a run whose answers are to be scored, where the caller has given none."""
    settings = source.manifest["settings"]
    if style in (None, PromptStyle()):
        style = replace(from_settings(PromptStyle, settings), thinking=False)  # the answers come without reasoning
    return {
        "shots": source.shots if shots is None else shots,
        "style": style,
        "label": label or source.manifest["label"],
        "unanswerable": unanswerable or settings["unanswerable"],
    }


def loaded(model: Any) -> Model:
    """From a model, or from a function that loads one."""
    is_loader = callable(model) and not is_lens(model) and not hasattr(model, "forward")
    return as_model(model() if is_loader else model)
