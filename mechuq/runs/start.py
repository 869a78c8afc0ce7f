"""`mechuq.run` and its dry run: from a model and examples to a run folder."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack, get_args

from mechuq.data import Example
from mechuq.engine.model import Model, as_model
from mechuq.model.lens import Lens, is_lens
from mechuq.options import RUN_OPTIONS, RunOptions
from mechuq.runs.collect import collect
from mechuq.runs.estimate import Estimate, estimate
from mechuq.runs.folder import Folder
from mechuq.runs.manifest import require_match
from mechuq.runs.plan import Methods, Plan, make_plan
from mechuq.runs.run import Run, open_run

F = TypeVar("F", bound=Callable[..., Any])


def _spelling_out_options(function: F) -> F:
    """Put each of `**options` in a function's signature and docstring, for `help` and for notebooks."""
    signature, keyword = inspect.signature(function), partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    *parameters, _ = signature.parameters.values()
    lines = []
    for name, hint in RunOptions.__annotations__.items():
        kind = get_args(hint)[0]
        parameters.append(keyword(name, default=None, annotation=getattr(kind, "__forward_arg__", kind)))
        lines.append(f"{name}: {RUN_OPTIONS[name].help}")
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", textwrap.indent("\n".join(lines), "    ")])
    return function


@_spelling_out_options
def run(
    model: Model | Lens | Callable[[], Model],
    examples: Sequence[Example] | Run | Any,
    out: str | Path,
    methods: Methods = None,
    **options: Unpack[RunOptions],
) -> Run:
    """Answer the examples, apply the methods, and store it all in `out`. Running again computes only what is missing.

    An option that is left out takes the value that `out` holds, if it is a run already, and otherwise its default.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer. A function that loads one is called
            only once everything else has been checked.
        examples: A list of examples, or anything that `read_examples` reads. Given a `Run`, this model scores
            that run's answers as a proxy, by default with its shots, prompt and label rule.
        out: The run folder.
        methods: Names, or "all". `"loud=dud"` runs `dud` under another name, to give it other settings, as in
            `settings={"loud": {"noise": 0.3}}`. The default is `combined`, `dud`, three likelihood scores and `length`.
    """
    plan = plan_run(model, examples, out, methods, **options)
    collect(wrapped := loaded(model), plan, options.get("progress") in (None, True))
    return open_run(out, device=str(wrapped.device))


def dry_run(model: Model | Lens | Callable[[], Model], *arguments: Any, **options: Any) -> Estimate:
    """Take what `run` takes, time a few examples, and say what the rest would cost. Nothing is stored.

    It fetches every model and dataset that the run needs, which then works offline.
    """
    return estimate(partial(loaded, model), plan_run(model, *arguments, **options))


def plan_run(
    model: object, examples: Any, out: str | Path, methods: Methods = None, **options: Unpack[RunOptions]
) -> Plan:
    """Take what `run` takes, and make the checks that need no model."""
    if unknown := [name for name in options if name not in RUN_OPTIONS]:
        raise TypeError(f"run() got an unexpected keyword argument {unknown[0]!r}")
    plan = make_plan(examples, Folder(out), methods, options)
    if plan.folder.exists:
        require_match(plan.folder.manifest(), plan)
    return plan


def loaded(model: Any) -> Model:
    """From a model, or from a function that loads one."""
    is_loader = callable(model) and not is_lens(model) and not hasattr(model, "forward")
    return as_model(model() if is_loader else model)


def loading_as_stored(folder: Folder) -> dict[str, Any]:
    """The arguments of `mechuq.load` that a run folder holds, for a caller who has left them out."""
    stored = folder.manifest()["model"] if folder.exists else {}
    return {key: stored[key] for key in ("dtype", "chat", "chat_template") if stored.get(key) is not None}
