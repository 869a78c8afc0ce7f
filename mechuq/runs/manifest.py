"""Entering a plan in its folder's manifest, and refusing one whose results would not belong there."""

from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from mechuq.data import sample_order
from mechuq.errors import MechuqError
from mechuq.model.fingerprint import same_weights
from mechuq.runs.code import describe_code, without_state
from mechuq.runs.describing import describe_data, describe_model
from mechuq.runs.edits import edit_to_json
from mechuq.runs.interventions import Interventions, is_same_effect
from mechuq.runs.plan import Plan, other_setting
from mechuq.runs.schema import example_to_json, other_model
from mechuq.runs.setup import Setup
from mechuq.runs.shots import taken_by

_LIBRARIES = ("mechuq", "torch", "transformers", "transformer-lens")


def new_manifest(plan: Plan, acting: Interventions) -> dict[str, Any]:
    setup = plan.setup
    return {
        "created": plan.created.isoformat(),
        "model": describe_model(acting.model) | acting.describe(),
        "data": describe_data(plan.examples),
        "settings": setup.settings,
        "preset": setup.preset,
        "shots": [example_to_json(shot) for shot in setup.shots],
        "shots_leave_with": setup.leaves,
        "label": plan.label,
        "default_rule": setup.default_rule,
        "methods": {plan.recipe.name: dict(plan.recipe.method)} if plan.recipe else {},
        "versions": {library: version(library) for library in _LIBRARIES},
    }


def update_manifest(manifest: dict[str, Any], plan: Plan, acting: Interventions) -> None:
    """Bring a stored manifest up to the plan, or refuse. The results that are to be computed again are discarded."""
    require_match(manifest, plan)
    require_model(manifest, plan, acting)
    manifest["model"] = acting.model.describe_weights() | manifest["model"]  # an older one has only a sample's hash
    if plan.edits and not manifest["edits"]:
        manifest["edits"] = [edit_to_json(edit) for edit in plan.edits]
    renewed = [name for name in plan.code if name not in manifest["code"] or plan.is_edited(name, manifest)]
    for name in plan.discarded(manifest):
        plan.folder.discard_results(name)
        del manifest["methods"][name]
    manifest["data"] = describe_data(plan.examples)
    manifest["label"] = plan.label or manifest["label"]
    manifest["code"] = manifest["code"] | {name: plan.code[name] for name in renewed}
    manifest["columns"] = dict(plan.columns) or manifest["columns"]
    _count_rows(manifest, plan)


def record_observed(manifest: dict[str, Any], plan: Plan, acting: Interventions) -> None:
    """Enter what the user's hooks and methods were seen to do, or refuse the results that they gave meanwhile."""
    if not same_weights(manifest["model"], acting.model.describe_weights()):
        raise MechuqError("A hook or a method of yours has changed the model's weights, and has not put them back.")
    _require_same_interventions(manifest, plan, acting)
    before = manifest["model"]["interventions"]
    manifest["model"] |= acting.updated(manifest["model"])
    if manifest["model"]["interventions"] != before:
        manifest["hooks_effect"] = acting.effect(manifest["model"])
    for request in (request for request in plan.requests if request.name in plan.code):
        now = describe_code(request.method.function, request.method.prepare)
        manifest["code"][request.name] = without_state(manifest["code"][request.name], plan.code[request.name], now)


def require_model(manifest: Mapping[str, Any], plan: Plan, acting: Interventions) -> None:
    if difference := other_model(manifest["model"], describe_model(acting.model)):
        raise _refusal(plan, difference)
    _require_same_interventions(manifest, plan, acting)
    if not (then := manifest["hooks_effect"]):
        if any(hook["code"] is None for hook in manifest["model"]["hooks"]):
            raise _refusal(plan, "hooks that it holds too little about to recognise them")
    elif (now := acting.effect(manifest["model"])) and not is_same_effect(then, now, acting.model.dtype):
        raise _refusal(plan, "hooks in the same places, but with another effect on the model")


def _require_same_interventions(manifest: Mapping[str, Any], plan: Plan, acting: Interventions) -> None:
    if difference := acting.difference(manifest["model"]):
        then, now = difference
        raise _refusal(plan, f"another model ({manifest['model']['name']}, with {then} acting on it, not {now})")


def require_match(manifest: Mapping[str, Any], plan: Plan) -> None:
    """The checks that need no model."""
    data = manifest["data"]
    # A file grows at its end, and another run's answers grow in the order of the sample.
    orders = (plan.examples, sample_order(plan.examples, plan.setup.seed))
    if all(describe_data(order[: data["count"]])["digest"] != data["digest"] for order in orders):
        held = f"{data['count']} examples of {data['name']}, which may be added to but not changed"
        raise _refusal(plan, f"other data ({held})")
    stored = Setup.of(manifest).settings
    for key, value in plan.setup.settings.items():
        if stored[key] != value:
            counts = key == "shots" and f"other shots ({len(stored[key])} then, {len(value)} now)"
            raise _refusal(plan, counts or f"{key}={stored[key]!r}, not {value!r}")
    if plan.recipe and not plan.recipe.is_like(manifest["methods"].get(plan.recipe.name)):
        raise _refusal(plan, "another detector")
    _require_same_methods(manifest, plan)


def _require_same_methods(manifest: Mapping[str, Any], plan: Plan) -> None:
    discarded, harmless = plan.discarded(manifest), plan.options.get("harmless") or ()
    for request in plan.requests:
        if (name := request.name) not in manifest["methods"] or name in discarded:
            continue
        if difference := other_setting(request, manifest):
            raise MechuqError(
                f"{plan.folder.path} holds {name} with {difference}: give the new one a name of its own, "
                f"as in other={request.kind}, or replace it with the option recompute."
            )
        if name not in harmless and plan.is_edited(name, manifest) and _has_results(plan, name):
            if plan.recipe:
                raise _refusal(plan, f"other code for {name}")
            raise MechuqError(
                f"The code of {name} has changed since {plan.folder.path} stored its results: "
                f"pass recompute=[{name!r}] to compute them again, or harmless=[{name!r}] if they would be the same."
            )


def _has_results(plan: Plan, name: str) -> bool:
    """A method that has only failed so far can be mended freely."""
    return any(row["final"] for row in plan.folder.results().get(name, {}).values())


def _count_rows(manifest: dict[str, Any], plan: Plan) -> None:
    """How many examples the run and each method will hold once all shards are done, and why the others are left out."""
    held = {example.id for example in plan.sample} | set(plan.folder.answers(["answer"]) if plan.folder.exists else ())
    by_method = {request.name: len(plan.sample[: request.limit]) for request in plan.computed}
    earlier = manifest["planned"]["methods"]
    manifest["planned"] = {"examples": len(held), "methods": earlier | by_method}

    pool, shots = {example.id for example in plan.pool}, {shot.id for shot in plan.setup.shots}
    taken, reasons = taken_by(plan.examples, plan.setup.shots, plan.setup.leaves), Counter[str]()
    for key in (example.id for example in plan.examples if example.id not in held):
        if key in pool:
            reasons["limit"] += 1
        elif key in taken:
            reasons["shot" if key in shots else "with_shot"] += 1
        else:
            reasons["unanswerable"] += 1
    manifest["left_out"] = dict(reasons)


def _refusal(plan: Plan, difference: str) -> MechuqError:
    advice = "delete it to start again" if plan.recipe else "use the same, or another folder"
    return MechuqError(f"{plan.folder.path} was made with {difference}: {advice}.")
