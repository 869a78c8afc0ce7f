"""`fused`, which learns from what other methods have stored, and so computes and stores nothing of its own.

Its features are blocks, end to end: the answer's surprisal, its token likelihoods, and then one for each part.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from mechuq.errors import MechuqError
from mechuq.storing import Row

FUSED = "fused"
# The kinds of method that can be a part, by the array that is taken from them, with the cheapest first.
# Hidden states come last, since the manifest does not say how wide they are.
FAMILIES = {
    "measures": ("flue", "flue_mean"),
    "log_effects": ("dud_gradient", "dud_answer", "dud"),
    "features": ("linear_probe", "saplma"),
}
ARRAY_OF = {kind: array for array, kinds in FAMILIES.items() for kind in kinds}
DEFAULT_PARTS = [kinds[0] for kinds in FAMILIES.values()]
_POOLS, _LIKELIHOODS, _MEASURES = 6, 2, 4
_UNIFORM_NATS = 11.0  # about the entropy of a guess from a usual vocabulary


def is_fusion(kind: str, probe: str) -> bool:
    """A user's own method may have the name too, but not with this probe."""
    return kind == probe == FUSED


def best_parts(kinds: Mapping[str, str]) -> list[str]:
    """One of each family, among methods with these names and kinds."""
    names = (
        [name for wanted in family for name, kind in kinds.items() if kind == wanted] for family in FAMILIES.values()
    )
    return [found[0] for found in names if found]


def require_parts(names: object, kinds: Mapping[str, str]) -> None:
    allowed = [name for name, kind in kinds.items() if kind in ARRAY_OF]
    if not isinstance(names, list) or not all(name in allowed for name in names):
        raise MechuqError(f"The parts of fused are a list of the run's methods, out of {allowed}, and not {names!r}.")


def layout(parts: Mapping[str, dict[str, Any]], n_layers: int) -> dict[str, Any]:
    """From the manifest's entries by name: the parts in order, and the columns at which their blocks start."""
    order, widths = list(ARRAY_OF), {"measures": _POOLS * _MEASURES, "log_effects": 2 * n_layers}
    ordered = sorted(({"name": name, **part} for name, part in parts.items()), key=lambda p: order.index(p["kind"]))
    known = [widths[array] for part in ordered if (array := ARRAY_OF[part["kind"]]) in widths]
    return {"parts": ordered, "starts": list(accumulate([1, _POOLS * _LIKELIHOODS + 1, *known]))[: 1 + len(ordered)]}


def describe(name: str, prepared: Mapping[str, Any]) -> str:
    return f"{name} learns from {', '.join(['token likelihoods', *(part['name'] for part in prepared['parts'])])}."


def features(
    log_probs: ArrayLike, entropy: ArrayLike, arrays: Sequence[tuple[str, np.ndarray]]
) -> Float[np.ndarray, " column"]:
    """Of one answer. `arrays` has each part's kind and array."""
    likelihoods = np.column_stack([np.negative(log_probs), entropy])
    blocks = [_pooled(array) if ARRAY_OF[kind] == "measures" else array.flatten() for kind, array in arrays]
    # The strongest single signal is a block of its own, so that a few labels are enough to find it.
    surprisal = np.log1p(_never_empty(likelihoods)[:, 0].sum())
    return np.concatenate([[surprisal], _pooled(likelihoods), [len(likelihoods)], *blocks], dtype=np.float32)


def _never_empty(tokens: Float[np.ndarray, "token measure"]) -> Float[np.ndarray, "some measure"]:
    """An empty answer counts as one guessed token, so that it does not look safe."""
    return tokens if len(tokens) else np.full((1, tokens.shape[1]), _UNIFORM_NATS)


def _pooled(tokens: Float[np.ndarray, "token measure"]) -> Float[np.ndarray, " column"]:
    tokens = _never_empty(tokens)
    return np.concatenate([tokens.mean(0), tokens.max(0), tokens.min(0), tokens.sum(0), tokens[0], tokens[-1]])


def results(answers: Sequence[Row], parts: Mapping[str, Mapping[str, Row]]) -> dict[str, Row]:
    """Rows as if it were a stored method, for the answers on which all the parts were tried."""
    found: dict[str, Row] = {}
    for answer in answers:
        key = answer["id"]
        if answer["error"] or not all(key in rows for rows in parts.values()):
            continue
        if failed := [name for name, rows in parts.items() if rows[key]["error"]]:
            found[key] = {"error": f"{failed[0]}: {parts[failed[0]][key]['error']}", "notes": None, "arrays": []}
            continue
        # Each part's time includes the answer's. The one pass over the answer that they share counts for each.
        answering = (answer["prompt_seconds"] or 0) + (answer["answer_seconds"] or 0)
        seconds = answering + sum(max(0, rows[key]["seconds"] - answering) for rows in parts.values())
        found[key] = {"error": None, "seconds": seconds, "notes": None, "arrays": ["features"]}
    return found
