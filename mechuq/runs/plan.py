"""Everything about a run that can be settled, or refused, before the model is loaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from mechuq.data import Example
from mechuq.hooks import Edit
from mechuq.labels.rules import helper_of
from mechuq.methods.config import Request
from mechuq.options import RunOptions
from mechuq.runs.code import Code, describe_code, is_same_code
from mechuq.runs.edits import edit_from_json
from mechuq.runs.folder import Folder, Row
from mechuq.runs.recipe import Recipe
from mechuq.runs.schema import example_to_row
from mechuq.runs.setup import Setup
from mechuq.runs.shards import Shard


class Job(NamedTuple):
    """An example, its place in the seeded sample, and the methods that it still lacks."""

    rank: int
    example: Example
    requests: list[Request]


@dataclass(frozen=True)
class Plan:
    """The work of a run.

    Attributes:
        examples: All the data, in its own order.
        pool: The examples that the run can take, in the order of the seeded sample.
        options: As the caller gave them.
        columns: Those of the data that were used and ignored.
        recipe: A detector's, whose choices stand in place of any made from this data.
    """

    folder: Folder
    examples: Sequence[Example]
    pool: Sequence[Example]
    requests: Sequence[Request]
    setup: Setup
    options: RunOptions
    columns: Mapping[str, Any] = field(default_factory=dict)
    recipe: Recipe | None = None

    @property
    def sample(self) -> Sequence[Example]:
        return self.pool[: self.options.get("limit")]

    @property
    def label(self) -> str | None:
        return self.options.get("label")

    @property
    def shard(self) -> Shard:
        return Shard.parse(self.options.get("shard"))

    @property
    def batch_size(self) -> int | None:
        return self.options.get("batch_size")

    @property
    def computed(self) -> list[Request]:
        """The methods that store results. `fused` only reads those of its parts, unless a detector brings them."""
        return [request for request in self.requests if not request.fuses or self.recipe]

    @property
    def helper_models(self) -> list[str]:
        return list(dict.fromkeys(name for request in self.requests for name in request.helper_models))

    @property
    def hub_models(self) -> list[str]:
        """The helper models of the methods and of the label rule."""
        return [*self.helper_models, *filter(None, [self.label and helper_of(self.label)])]

    @property
    def created(self) -> date:
        """The date that prompts show, where a chat template writes one."""
        if self.folder.exists:
            return date.fromisoformat(self.folder.manifest()["created"])
        return date.fromisoformat(self.recipe.created) if self.recipe else date.today()

    @cached_property
    def edits(self) -> Sequence[Edit]:
        if (given := self.options.get("edits")) is not None:
            return given
        stored = self.folder.manifest()["edits"] if self.folder.exists else []
        return [edit_from_json(edit) for edit in stored]

    @cached_property
    def code(self) -> dict[str, Code]:
        """That of the user's own methods, by name."""
        own = {request.name: request.method for request in self.requests if not request.method.is_built_in}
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
            lacking = [r for r in computed if rank < (r.limit or math.inf) and (r.name, example.id) not in done]
            if not example.error and (lacking or example.id not in answered):
                jobs.append(Job(rank, example, lacking))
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
        entered = all(manifest["methods"].get(r.name, {}).get("probe") == r.probe for r in self.requests)
        is_same = entered and self.label in (None, manifest["label"]) and not self.discarded(manifest)
        return is_same and not self.missing() and not self.unreadable_rows()

    def discarded(self, manifest: Mapping[str, Any]) -> list[str]:
        """The methods to compute again. A shard keeps what another shard has already computed again."""
        asked = [request for request in self.requests if request.name in (self.options.get("recompute") or ())]
        return [
            request.name
            for request in asked
            if request.name in manifest["methods"]
            and (self.shard.count == 1 or other_setting(request, manifest) or self.is_edited(request.name, manifest))
        ]

    def is_edited(self, name: str, manifest: Mapping[str, Any]) -> bool:
        """An older run has no record of its methods' code."""
        then = manifest["code"].get(name)
        return then is not None and name in self.code and not is_same_code(then, self.code[name])


def other_setting(request: Request, manifest: Mapping[str, Any]) -> str | None:
    """How the stored method of that name differs from the one asked for, if it does."""
    stored = manifest["methods"][request.name]
    then, now = {"method": stored["kind"], **stored["settings"]}, {"method": request.kind, **request.settings}
    for key in sorted(then.keys() | now.keys()):
        if then.get(key, request.method.defaults.get(key)) != now.get(key):
            return f"{key}={then.get(key)!r}, not {now.get(key)!r}"
    return None
