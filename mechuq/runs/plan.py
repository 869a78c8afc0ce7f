"""Everything about a run that can be settled, or refused, before the model is loaded."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from datetime import date
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

from mechuq.data import Example, choose_shots, sample_order
from mechuq.errors import MechuqError, require_choice
from mechuq.labels import check_rule
from mechuq.labels.rules import helper_of
from mechuq.methods import fusion
from mechuq.methods.registry import Function, Request, requests
from mechuq.model import Decoding, Model, PromptStyle, configuration
from mechuq.runs.shards import Shard
from mechuq.store.folder import Folder
from mechuq.store.recipe import Recipe
from mechuq.store.run import Run
from mechuq.store.schema import example_to_json, other_model

DEFAULT_METHODS = ("dud", "perplexity", "sequence_probability", "token_entropy", "length")
T = TypeVar("T", PromptStyle, Decoding)
_SHOTS = 3
_LIBRARIES = ("mechuq", "torch", "transformers", "transformer-lens")


class Job(NamedTuple):
    """An example, its place in the seeded sample, and the methods that it still lacks."""

    rank: int
    example: Example
    requests: list[Request]


@dataclass(frozen=True)
class Plan:
    """A run's examples, shots, methods and settings, checked against each other and against its folder."""

    folder: Folder
    examples: Sequence[Example]
    shots: Sequence[Example]
    pool: Sequence[Example]
    limit: int | None
    requests: Sequence[Request]
    style: PromptStyle
    decoding: Decoding
    seed: int
    label: str | None
    unanswerable: bool
    first_shots: bool
    shard: Shard
    batch_size: int
    recipe: Recipe | None = None  # a detector's, whose choices stand in place of any made from this data
    default_rule: str = "match"

    @property
    def helper_models(self) -> list[str]:
        return list(dict.fromkeys(name for request in self.requests for name in request.helper_models))

    @property
    def hub_models(self) -> list[str]:
        """The helper models of the methods and of the label rule."""
        return [*self.helper_models, *filter(None, [self.label and helper_of(self.label)])]

    def missing(self) -> list[Job]:
        """The work of this shard that the folder does not hold yet."""
        results, answers = (self.folder.results(), self.folder.answers(["answer"])) if self.folder.exists else ({}, {})
        done = {(name, key) for name, rows in results.items() for key, row in rows.items() if row["final"]}
        answered = {key for key, row in answers.items() if not row["error"]}
        jobs, computed = [], [r for r in self.requests if not r.fuses or self.recipe]
        for rank, example in self.shard.of(list(enumerate(self.pool[: self.limit]))):
            lacking = [r for r in computed if rank < (r.limit or math.inf) and (r.name, example.id) not in done]
            if lacking or example.id not in answered:
                jobs.append(Job(rank, example, lacking))
        return jobs

    def is_complete(self) -> bool:
        """Whether collecting would leave the folder as it is."""
        if not self.folder.exists:
            return False
        manifest = self.folder.manifest()
        entered = all(manifest["methods"].get(r.name, {}).get("probe") == r.probe for r in self.requests)
        return entered and self.label in (None, manifest["label"]) and not self.missing()

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the answers, and so cannot change within a folder."""
        shots = {"shots": [shot.id for shot in self.shots], "first_shots": self.first_shots}
        return {
            "seed": self.seed,
            "unanswerable": self.unanswerable,
            **shots,
            **asdict(self.style),
            **asdict(self.decoding),
        }

    @property
    def created(self) -> date:
        """The date that prompts show, where a chat template writes one."""
        if self.folder.exists:
            return date.fromisoformat(self.folder.manifest()["created"])
        return date.fromisoformat(self.recipe.created) if self.recipe else date.today()

    def new_manifest(self, model: Model) -> dict[str, Any]:
        return {
            "created": self.created.isoformat(),
            "model": describe_model(model),
            "data": _describe_data(self.examples),
            "settings": self.settings,
            "shots": [example_to_json(shot) for shot in self.shots],
            "label": self.label,
            "default_rule": self.default_rule,
            "methods": {self.recipe.name: dict(self.recipe.method)} if self.recipe else {},
            "versions": {library: version(library) for library in _LIBRARIES},
        }

    def update(self, manifest: dict[str, Any], model: Model) -> None:
        """Bring a stored manifest up to this plan, or refuse."""
        self.require_match(manifest)
        if difference := other_model(manifest["model"], describe_model(model)):
            raise self._refusal(difference)
        manifest["data"] = _describe_data(self.examples)
        manifest["label"] = self.label or manifest["label"]

    def require_match(self, manifest: Mapping[str, Any]) -> None:
        data = manifest["data"]
        # A file grows at its end, and another run's answers grow in the order of the sample.
        orders = (self.examples, sample_order(self.examples, self.seed))
        if all(_describe_data(order[: data["count"]])["digest"] != data["digest"] for order in orders):
            raise self._refusal(
                f"other data ({data['count']} examples of {data['name']}, which may be added to but not changed)"
            )
        settings = asdict(PromptStyle()) | asdict(Decoding()) | manifest["settings"]  # an older one may lack some
        for key, value in self.settings.items():
            if (stored := settings[key]) != value:
                if key == "shots":
                    raise self._refusal(f"other shots ({len(stored)} then, {len(value)} now)")
                raise self._refusal(f"{key}={stored!r}, not {value!r}")
        if self.recipe and not self.recipe.is_like(manifest["methods"].get(self.recipe.name)):
            raise self._refusal("another detector")
        for request in self.requests:
            if stored := manifest["methods"].get(request.name):
                then, now = (
                    {"method": stored["kind"], **stored["settings"]},
                    {"method": request.kind, **request.settings},
                )
                for key in sorted(then.keys() | now.keys()):
                    if then.get(key, request.method.defaults.get(key)) != now.get(key):
                        raise MechuqError(
                            f"{self.folder.path} holds {request.name} with {key}={then.get(key)!r}, not "
                            f"{now.get(key)!r}: give the new one a name of its own, as in other={request.kind}."
                        )

    def _refusal(self, difference: str) -> MechuqError:
        return MechuqError(f"{self.folder.path} was made with {difference}: use the same, or another folder.")


def make_plan(
    examples: Sequence[Example],
    folder: Folder,
    methods: str | Iterable[str | Function] | None,
    settings: Mapping[str, Mapping[str, Any]] | None,
    limit: int | None,
    shots: int | Sequence[Example] | None,
    seed: int,
    preset: str,
    style: PromptStyle | None,
    decoding: Decoding | None,
    label: str | None,
    unanswerable: bool,
    first_shots: bool | None,
    shard: str | None,
    batch_size: int,
) -> Plan:
    require_choice("preset", preset, ("default", "paper"))
    wanted = requests(DEFAULT_METHODS if methods is None else methods, settings or {}, preset)
    if label is not None:
        check_rule(label)
    counts = (("limit", limit, 1), ("seed", seed, 0), ("number of shots", shots, 0), ("batch size", batch_size, 1))
    for name, value, least in counts:
        if isinstance(value, int) and value < least:
            raise MechuqError(f"The {name} must be at least {least}, not {value}.")
    if style and style.thinking and not (decoding and decoding.answer_after):
        raise MechuqError('With thinking, say what ends the reasoning, as in --answer-after "</think>".')
    folder.require_ours()
    manifest = folder.manifest() if folder.exists else None
    for request in [request for request in wanted if request.fuses]:
        wanted = [*_parts_to_bring(request, wanted, folder, preset), *wanted]

    default_rule = manifest.get("default_rule", "rouge_l") if manifest else "rouge_l" if preset == "paper" else "match"
    examples = [replace(one, label_rule=default_rule) if one.label_rule == "match" else one for one in examples]
    first_shots = preset == "paper" if first_shots is None else first_shots
    if shots is None or isinstance(shots, int):
        count = _default_shots(examples) if shots is None else shots
        stored = [Example(**shot) for shot in manifest["shots"]] if manifest else []
        # Shots are chosen once: data added later must not change them.
        shots = stored if len(stored) == count else choose_shots(examples, count, seed, first_shots)
    taken = {shot.group for shot in shots}
    pool = [example for example in examples if example.group not in taken and (example.answerable or unanswerable)]
    if not pool:
        raise MechuqError(f"None of the {len(examples)} examples is left to answer after {len(shots)} shots.")
    style = style or PromptStyle()
    if style.shots_in_system is None:
        style = replace(style, shots_in_system=preset == "paper")
    if unanswerable and style.instruction is None:
        style = replace(style, instruction=f'{style.instruction_for(pool[0])} If there is none, say "unanswerable".')
    plan = Plan(
        folder,
        examples,
        shots,
        sample_order(pool, seed),
        limit,
        wanted,
        style,
        decoding or Decoding(),
        seed,
        label,
        unanswerable,
        first_shots,
        Shard.parse(shard),
        batch_size,
        default_rule=default_rule,
    )
    if manifest:
        plan.require_match(manifest)
    return plan


def _parts_to_bring(fused: Request, wanted: Sequence[Request], folder: Folder, preset: str) -> list[Request]:
    """Asked for without any part, `fused` goes on with the folder's, or else with the cheapest of each family."""
    if fused.limit or fused.probe != fusion.FUSED:
        raise MechuqError(f"{fused.name} only joins its parts, so it takes no limit and no other probe.")
    asked = {request.name: request.kind for request in wanted}
    held = folder.manifest()["methods"] if folder.exists else {}
    kinds = {name: entry["kind"] for name, entry in held.items()} | asked
    if (parts := fused.settings["parts"]) is not None:
        fusion.require_parts(parts, kinds)
    elif fusion.best_parts(asked):
        parts = []
    else:
        parts = (Run(folder.path).unlimited_parts() if held else []) or fusion.DEFAULT_PARTS
    names = [name for name in parts if name not in asked]
    settings = {name: held[name]["settings"] | {"probe": held[name]["probe"]} for name in names if name in held}
    return requests([f"{name}={kinds.get(name, name)}" for name in names], settings, preset)


def _default_shots(examples: Sequence[Example]) -> int:
    """None where the examples bring their own prompts or answers, or too few have references to spare three."""
    if any(example.messages is not None or example.response is not None for example in examples):
        return 0
    return _SHOTS if len({example.group for example in examples if example.references}) > _SHOTS else 0


def from_settings(kind: type[T], settings: Mapping[str, Any]) -> T:
    """The style or the decoding in a manifest's settings."""
    return kind(**{field.name: settings[field.name] for field in fields(kind) if field.name in settings})


def describe_model(model: Model) -> dict[str, Any]:
    vocabulary = sorted(model.tokenizer.get_vocab().items())
    return {
        "name": model.name,
        "fingerprint": model.fingerprint,
        "tokenizer": _digest([vocabulary, model.tokenizer.chat_template, model.text.adds_bos, sorted(model.stop_ids)]),
        "dtype": str(model.dtype).removeprefix("torch."),
        "n_layers": model.n_layers,
        "chat": model.text.has_chat,
        "configuration": configuration.adjustable(model.lens),
    }


def _describe_data(examples: Sequence[Example]) -> dict[str, Any]:
    """The digest ignores the order of the examples and the name of their file."""
    digests = sorted(_digest(example_to_json(example) | {"dataset": None}) for example in examples)
    return {"name": examples[0].dataset if examples else "", "count": len(examples), "digest": _digest(digests)}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
