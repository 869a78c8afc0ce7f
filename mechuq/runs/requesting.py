"""The methods that a run is asked for, with the settings that its folder holds for those left out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechuq.errors import MechuqError, require_choice
from mechuq.methods import fusion
from mechuq.methods.config import Request, requests
from mechuq.methods.registry import Function
from mechuq.options import RunOptions
from mechuq.runs.folder import Folder
from mechuq.runs.run import Run

DEFAULT_METHODS = ("combined", "dud", "perplexity", "sequence_probability", "token_entropy", "length")
Methods = str | Iterable[str | Function] | None


def requested(methods: Methods, given: RunOptions, preset: str, folder: Folder) -> list[Request]:
    held = folder.manifest()["methods"] if folder.exists else {}
    wanted = requests(DEFAULT_METHODS if methods is None else methods, given.get("settings") or {}, preset)
    wanted = [_as_held(request, held.get(request.name), given) for request in wanted]
    for request in [request for request in wanted if request.fuses]:
        wanted = [*_parts_to_bring(request, wanted, folder, preset), *wanted]
    for option, names in (("recompute", given.get("recompute")), ("harmless", given.get("harmless"))):
        for name in names or ():
            require_choice(f"method in {option}", name, [request.name for request in wanted])
    return wanted


def _as_held(request: Request, held: Mapping[str, Any] | None, given: RunOptions) -> Request:
    is_ours = request.method.is_built_in
    is_rewritten = not is_ours and request.name in (given.get("recompute") or ())  # its new defaults are wanted
    if held is None or held["kind"] != request.kind or is_rewritten:
        return request
    chosen = {*(given.get("settings") or {}).get(request.name, {})}
    if given.get("preset"):
        chosen |= {*request.method.paper}
    left_out = {key: value for key, value in held["settings"].items() if key in request.settings and key not in chosen}
    # A user's method names its probe in its decorator.
    probe = held["probe"] if is_ours and "probe" not in chosen else request.probe
    return replace(request, settings=request.settings | left_out, probe=probe)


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
