"""Entering a plan in its folder's manifest, and refusing one whose results would not belong there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from mechuq.data import Example, sample_order
from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.model import configuration
from mechuq.model.fingerprint import other_model, same_weights
from mechuq.runs.code import without_state
from mechuq.runs.config import taken_by
from mechuq.runs.folder import example_to_json
from mechuq.runs.interventions import Interventions, is_same_effect
from mechuq.runs.plan import Plan, other_setting
from mechuq.storing import digest

_LIBRARIES = ("mechuq", "torch", "transformers", "transformer-lens")


def describe_model(model: Model) -> dict[str, Any]:
    """`other_model` compares it all, but for the name."""
    vocabulary = sorted(model.tokenizer.get_vocab().items())
    return {
        "name": model.name,
        **model.describe_weights(),
        "tokenizer": digest([vocabulary, model.tokenizer.chat_template, model.text.adds_bos, sorted(model.stop_ids)]),
        "dtype": str(model.dtype).removeprefix("torch."),
        "n_layers": model.n_layers,
        "chat": model.text.has_chat,
        "chat_template": model.given_template,
        "configuration": configuration.adjustable(model.lens),
        "settings": configuration.all_settings(model.lens),
    }


def describe_data(examples: Sequence[Example]) -> dict[str, Any]:
    """The digest ignores the order of the examples and the name of their file."""
    digests = sorted(digest(example_to_json(example) | {"dataset": None}) for example in examples)
    return {"name": examples[0].dataset if examples else "", "count": len(examples), "digest": digest(digests)}


def new_manifest(plan: Plan, acting: Interventions) -> dict[str, Any]:
    return {
        "model": describe_model(acting.model) | acting.describe(),
        "data": describe_data(plan.examples),
        **plan.config.to_json(),
        "label": plan.label,
        "methods": {},
        "versions": {library: version(library) for library in _LIBRARIES},
    }


def update_manifest(manifest: dict[str, Any], plan: Plan, acting: Interventions) -> None:
    """Bring a stored manifest up to the plan, or refuse. The results that are to be computed again are discarded."""
    require_match(manifest, plan)
    require_model(manifest, plan, acting)
    if "weights" not in manifest["model"]:  # an older one has only a sample's hash
        manifest["model"] = acting.model.describe_weights() | manifest["model"]
    manifest["edits"] = manifest["edits"] or plan.config.to_json()["edits"]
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
    for name, now in plan.describe_code().items():
        manifest["code"][name] = without_state(manifest["code"][name], plan.code[name], now)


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
    orders = (plan.examples, sample_order(plan.examples, plan.config.seed))
    if all(describe_data(order[: data["count"]])["digest"] != data["digest"] for order in orders):
        held = f"{data['count']} examples of {data['name']}, which may be added to but not changed"
        raise _refusal(plan, f"other data ({held})")
    stored = manifest["settings"]
    for key, value in plan.config.settings.items():
        if stored[key] != value:
            counts = key == "shots" and f"other shots ({len(stored[key])} then, {len(value)} now)"
            raise _refusal(plan, counts or f"{key}={stored[key]!r}, not {value!r}")
    _require_same_methods(manifest, plan)


def _require_same_methods(manifest: Mapping[str, Any], plan: Plan) -> None:
    discarded = plan.discarded(manifest)
    for method in plan.methods:
        if (name := method.name) not in manifest["methods"] or name in discarded:
            continue
        if difference := other_setting(method, manifest):
            raise MechuqError(
                f"{plan.folder.path} holds {name} with {difference}: give the new one a name of its own, "
                f"as in other={method.kind}, or replace it with the option recompute."
            )
        if name not in plan.harmless and plan.is_edited(name, manifest) and _has_results(plan, name):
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
    by_method = {method.name: len(plan.sample[: method.limit]) for method in plan.computed}
    earlier = manifest["planned"]["methods"]
    manifest["planned"] = {"examples": len(held), "methods": earlier | by_method}

    pool, shots = {example.id for example in plan.pool}, {shot.id for shot in plan.config.shots}
    taken, reasons = taken_by(plan.examples, plan.config.shots, plan.config.shots_leave_with), Counter[str]()
    for key in (example.id for example in plan.examples if example.id not in held):
        if key in pool:
            reasons["limit"] += 1
        elif key in taken:
            reasons["shot" if key in shots else "with_shot"] += 1
        else:
            reasons["unanswerable"] += 1
    manifest["left_out"] = dict(reasons)


def _refusal(plan: Plan, difference: str) -> MechuqError:
    return MechuqError(f"{plan.folder.path} was made with {difference}: use the same, or another folder.")
