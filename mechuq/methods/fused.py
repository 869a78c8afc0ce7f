"""`fused` as a detector applies it to a new answer. A run takes its features from those of its parts."""

from dataclasses import replace
from typing import Any

from mechuq.engine.case import Case
from mechuq.methods import fusion
from mechuq.methods.registry import Method, Request, Signals, method, requests
from mechuq.methods.results import result_row


@method(probe="fused")
def fused(case: Case, parts: Any = None) -> Signals:
    """One probe on the likelihoods, FLUE, DUD's gradient and hidden states. It costs what they cost together."""
    arrays = []
    for part in case.prepared["parts"]:
        row = result_row(case.seen_by(case.method, part["prepared"]), _request(part))
        arrays.append((part["kind"], row["arrays"][fusion.ARRAY_OF[part["kind"]]]))
    return Signals(features=fusion.features(case.clean.log_probs.numpy(), case.clean.entropy.numpy(), arrays))


def with_parts(whole: Method, prepared: dict[str, Any]) -> Method:
    """It keeps the activations that its parts need, and streams if they all do."""
    methods = [_request(part).method for part in prepared["parts"]]
    sites = [site for found in methods for site in found.sites]
    return replace(whole, sites=sites, streams=all(found.streams for found in methods))


def _request(part: dict[str, Any]) -> Request:
    return requests([f"{part['name']}={part['kind']}"], {part["name"]: part["settings"]}, "default")[0]
