"""`mechuq.run`: from a model and examples to a run folder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mechuq.data import Example, read_examples
from mechuq.errors import MechuqError
from mechuq.model import Decoding, Model, PromptStyle, as_model
from mechuq.model.lens import Lens, is_lens
from mechuq.runs.collect import collect
from mechuq.runs.folder import Folder
from mechuq.runs.plan import DEFAULT_METHODS, make_plan
from mechuq.runs.registry import Function
from mechuq.runs.run import Run, open_run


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
    """
    if isinstance(examples, Run):
        source = examples.manifest["settings"]
        shots, unanswerable = examples.shots if shots is None else shots, unanswerable or source["unanswerable"]
        if style in (None, PromptStyle()):
            style = PromptStyle(source["instruction"], source["query"], source["shots_in_system"])
        label = label or examples.manifest["label"]
        examples = examples.examples()
    elif not (isinstance(examples, (list, tuple)) and all(isinstance(example, Example) for example in examples)):
        examples = read_examples(examples)
    if not examples:
        raise MechuqError("There are no examples to run.")
    plan = make_plan(
        examples,
        Folder(out),
        methods=DEFAULT_METHODS if methods is None else methods,
        settings=settings or {},
        limit=limit,
        shots=shots,
        seed=seed,
        preset=preset,
        style=style,
        decoding=decoding,
        label=label,
        unanswerable=unanswerable,
        first_shots=first_shots,
    )
    is_loader = callable(model) and not is_lens(model) and not hasattr(model, "forward")
    collect(as_model(model() if is_loader else model), plan, progress)  # type: ignore[operator]
    return open_run(out)
