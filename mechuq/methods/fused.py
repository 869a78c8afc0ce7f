"""`fused`: one probe on the token likelihoods and on what other methods, its parts, have stored.

Its features are blocks, end to end: the answer's surprisal, its token likelihoods, and then one for each part.
The parts are the first that the run holds of `flue`, `flue_mean` and `flue_tuned`; of `dud_gradient`, `dud_answer` and
`dud`, whose `log_effects` it takes; and of `linear_probe` and `saplma`. `--set 'fused.parts=["flue"]'` names others.
Tokens are pooled by their mean, maximum, minimum, sum, first and last. Its cost is that of its parts together.

`run.with_fused()` and `mechuq fit --method fused` work on a run that was made without it.
A run stores nothing for it: `add_parts` plans the parts, and `Fusion` joins their results when the run is read.
A detector applies the function `fused` to each new answer. Loading this module needs no torch.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from mechuq.errors import MechuqError
from mechuq.methods.config import MethodConfig, configure
from mechuq.methods.registry import Signals, built_in

if TYPE_CHECKING:
    from mechuq.engine.case import Case

Row = dict[str, Any]
Configs = Mapping[str, MethodConfig]

# The kinds of method that can be a part, by the array that is taken from them, with the cheapest first.
# Hidden states come last, since the manifest does not say how wide they are.
_FAMILIES = {
    "measures": ("flue", "flue_mean", "flue_tuned"),
    "log_effects": ("dud_gradient", "dud_answer", "dud"),
    "features": ("linear_probe", "saplma"),
}
_ARRAY_OF = {kind: array for array, kinds in _FAMILIES.items() for kind in kinds}
_POOLS, _LIKELIHOODS, _MEASURES = 6, 2, 4
_UNIFORM_NATS = 11.0  # about the entropy of a guess from a usual vocabulary


@built_in(probe="fused", streams=True)
def fused(case: "Case", parts: Any = None) -> Signals:
    """One probe on the likelihoods, FLUE, DUD's gradient and hidden states. It costs what they cost together."""
    configs = [MethodConfig.from_json(part["name"], part) for part in case.prepared["parts"]]
    arrays = [part.apply(case)["arrays"][_ARRAY_OF[part.kind]] for part in configs]
    return Signals(features=_features(case.clean.log_probs.numpy(), case.clean.entropy.numpy(), configs, arrays))


def _features(
    log_probs: ArrayLike, entropy: ArrayLike, parts: Sequence[MethodConfig], arrays: Sequence[np.ndarray]
) -> Float[np.ndarray, " column"]:
    likelihoods = np.column_stack([np.negative(log_probs), entropy])
    blocks = [
        _pooled(array) if _ARRAY_OF[part.kind] == "measures" else array.flatten()
        for part, array in zip(parts, arrays, strict=True)
    ]
    # The strongest single signal is a block of its own, so that a few labels are enough to find it.
    surprisal = np.log1p(_never_empty(likelihoods)[:, 0].sum())
    return np.concatenate([[surprisal], _pooled(likelihoods), [len(likelihoods)], *blocks], dtype=np.float32)


def _never_empty(tokens: Float[np.ndarray, "token measure"]) -> Float[np.ndarray, "some measure"]:
    """An empty answer counts as one guessed token, so that it does not look safe."""
    return tokens if len(tokens) else np.full((1, tokens.shape[1]), _UNIFORM_NATS)


def _pooled(tokens: Float[np.ndarray, "token measure"]) -> Float[np.ndarray, " column"]:
    tokens = _never_empty(tokens)
    return np.concatenate([tokens.mean(0), tokens.max(0), tokens.min(0), tokens.sum(0), tokens[0], tokens[-1]])


def of_parts(name: str, parts: Sequence[str] | None) -> MethodConfig:
    """`fused` for a run that was made without it. With no `parts`, it takes the best that the run holds."""
    return MethodConfig(name, "fused", {"parts": None if parts is None else list(parts)}, "fused")


def add_parts(
    wanted: Sequence[MethodConfig], held: Configs, complete: Callable[[], Collection[str]], preset: str
) -> list[MethodConfig]:
    """The methods that a run is asked for, after any parts that `fused` needs and that are not among them.

    Asked for without any part, it goes on with the folder's, or else with the cheapest of each family.

    Args:
        held: The methods that the folder holds.
        complete: Gives the names of those that have scored nearly all of its answers.
    """
    asked = {config.name: config for config in wanted}
    for config in [config for config in wanted if config.kind == "fused"]:
        if config.limit or not config.is_fused:
            raise MechuqError(f"{config.name} only joins its parts, so it takes no limit and no other probe.")
        if (parts := config.settings["parts"]) is not None:
            _require_parts(parts, {**held, **asked})
        elif _best_parts(asked.values()):
            continue
        else:
            parts = _best_parts(held[name] for name in complete()) or [kinds[0] for kinds in _FAMILIES.values()]
        added = {name: held.get(name) or configure([name], {}, preset)[0] for name in parts if name not in asked}
        asked = added | asked
    return list(asked.values())


def _best_parts(configs: Iterable[MethodConfig]) -> list[str]:
    """The cheapest of each family."""
    kinds = {config.name: config.kind for config in configs}
    names = ([name for kind in family for name in kinds if kinds[name] == kind] for family in _FAMILIES.values())
    return [found[0] for found in names if found]


def _require_parts(names: object, configs: Configs) -> None:
    allowed = [name for name, config in configs.items() if config.kind in _ARRAY_OF]
    if not isinstance(names, list) or not all(name in allowed for name in names):
        raise MechuqError(f"The parts of fused are a list of the run's methods, out of {allowed}, and not {names!r}.")


class Fusion:
    """The results of `fused` in a run, as if it had stored them.

    Args:
        methods: All that the run holds.
        complete: The names of those that have scored nearly all answers. Others are parts only if these give none.
        results: Each method's rows, by id.

    Attributes:
        config: With its parts, and the columns at which their blocks start, as what it has prepared.
        rows: By id, for the answers on which all the parts were tried.
    """

    def __init__(
        self,
        config: MethodConfig,
        methods: Configs,
        complete: Collection[str],
        results: Mapping[str, Mapping[str, Row]],
        answers: Sequence[Row],
        n_layers: int,
    ) -> None:
        if (names := config.settings.get("parts")) is None:
            names = _best_parts(methods[name] for name in complete) or _best_parts(methods.values())
        _require_parts(names, methods)
        self.config = replace(config, prepared=_layout([methods[name] for name in dict.fromkeys(names)], n_layers))
        self._answers = answers
        self.rows = {
            answer["id"]: _joined(answer, {name: results[name][answer["id"]] for name in names})
            for answer in answers
            if not answer["error"] and all(answer["id"] in results[name] for name in names)
        }

    def features(self, arrays: Callable[[str, str], Sequence[Any]]) -> list[np.ndarray | None]:
        """Those of each answer. `arrays(method, name)` reads a stored array of every answer."""
        parts, scored = self.config.parts, {key for key, row in self.rows.items() if not row["error"]}
        by_part = [arrays(part.name, _ARRAY_OF[part.kind]) for part in parts]
        return [
            _features(answer["log_probs"], answer["entropy"], parts, own) if answer["id"] in scored else None
            for answer, *own in zip(self._answers, *by_part, strict=True)
        ]


def _layout(parts: Sequence[MethodConfig], n_layers: int) -> dict[str, Any]:
    ordered = sorted(parts, key=lambda part: list(_ARRAY_OF).index(part.kind))
    widths = {"measures": _POOLS * _MEASURES, "log_effects": 2 * n_layers}
    known = [widths[array] for part in ordered if (array := _ARRAY_OF[part.kind]) in widths]
    starts = list(accumulate([1, _POOLS * _LIKELIHOODS + 1, *known]))[: 1 + len(ordered)]
    return {"parts": [{"name": part.name, **part.to_json()} for part in ordered], "starts": starts}


def _joined(answer: Row, parts: Mapping[str, Row]) -> Row:
    if errors := [f"{name}: {row['error']}" for name, row in parts.items() if row["error"]]:
        return {"error": errors[0], "notes": None, "arrays": []}
    # Each part's time includes the answer's. The one pass over the answer that they share counts for each.
    answering = (answer["prompt_seconds"] or 0) + (answer["answer_seconds"] or 0)
    seconds = answering + sum(max(0, row["seconds"] - answering) for row in parts.values())
    return {"error": None, "seconds": seconds, "notes": None, "arrays": ["features"]}


def describe_parts(configs: Iterable[MethodConfig]) -> list[str]:
    """A sentence for each use of `fused` among these methods."""
    return [
        f"{config.name} learns from {', '.join(['token likelihoods', *(part.name for part in config.parts)])}."
        for config in configs
        if config.is_fused
    ]
