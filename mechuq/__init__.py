"""How likely is a language model's answer to be wrong, and where in the network does that show?

Names load on first use, so that importing the package does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mechuq import dud, evaluation, flue, hooks, labels, metrics, plots, probes
    from mechuq.data import Example, read_examples
    from mechuq.detector import Detector, Verdict
    from mechuq.detector.checking import Checker, check
    from mechuq.dud import Noise, Trace, trace
    from mechuq.engine.case import Case
    from mechuq.engine.model import Model, load
    from mechuq.errors import MechuqError
    from mechuq.evaluation import compare, evaluate
    from mechuq.explaining.direct import DirectEffects, direct_effects
    from mechuq.explaining.entropy import entropy_neurons
    from mechuq.explaining.explainer import explain, generate
    from mechuq.explaining.result import Explanation
    from mechuq.flue.sampler import LayerSample, sample_layers
    from mechuq.flue.tuned import TunedLens
    from mechuq.hooks import Edit
    from mechuq.labels.llm import Judge
    from mechuq.methods.registry import NoScore, Signals, method
    from mechuq.model.decoding import Decoding
    from mechuq.model.tasks import PromptStyle
    from mechuq.patching import Marked, Patch, measure, patch, read_pairs
    from mechuq.patching.circuits import Circuit, circuit
    from mechuq.plots.publishing import publish, redraw
    from mechuq.plots.report import write_report
    from mechuq.runs import Run, open_run
    from mechuq.runs.joining import add_label, add_scores, rows_to_label
    from mechuq.runs.start import dry_run, run
    from mechuq.study import Study, read_study

_PARTS = ("dud", "evaluation", "flue", "hooks", "labels", "metrics", "plots", "probes")
_NAMES = {
    "data": ("Example", "read_examples"),
    "detector": ("Detector", "Verdict"),
    "detector.checking": ("Checker", "check"),
    "dud": ("Noise", "Trace", "trace"),
    "engine.case": ("Case",),
    "engine.model": ("Model", "load"),
    "errors": ("MechuqError",),
    "evaluation": ("compare", "evaluate"),
    "explaining.direct": ("DirectEffects", "direct_effects"),
    "explaining.entropy": ("entropy_neurons",),
    "explaining.explainer": ("explain", "generate"),
    "explaining.result": ("Explanation",),
    "flue.sampler": ("LayerSample", "sample_layers"),
    "flue.tuned": ("TunedLens",),
    "hooks": ("Edit",),
    "labels.llm": ("Judge",),
    "methods.registry": ("NoScore", "Signals", "method"),
    "model.decoding": ("Decoding",),
    "model.tasks": ("PromptStyle",),
    "patching": ("Marked", "Patch", "measure", "patch", "read_pairs"),
    "patching.circuits": ("Circuit", "circuit"),
    "plots.publishing": ("publish", "redraw"),
    "plots.report": ("write_report",),
    "runs": ("Run", "open_run"),
    "runs.joining": ("add_label", "add_scores", "rows_to_label"),
    "runs.start": ("dry_run", "run"),
    "study": ("Study", "read_study"),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}

__all__ = [
    "Case", "Checker", "Circuit", "Decoding", "Detector", "DirectEffects", "Edit", "Example", "Explanation", "Judge",
    "LayerSample", "Marked", "MechuqError", "Model", "NoScore", "Noise", "Patch", "PromptStyle", "Run", "Signals",
    "Study", "Trace", "TunedLens", "Verdict", "add_label", "add_scores", "check", "circuit", "compare",
    "direct_effects", "dry_run", "dud", "entropy_neurons", "evaluate", "evaluation", "explain", "flue", "generate",
    "hooks", "labels", "load", "measure", "method", "metrics", "open_run", "patch", "plots", "probes", "publish",
    "read_examples", "read_pairs", "read_study", "redraw", "rows_to_label", "run", "sample_layers", "trace",
    "write_report",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _PARTS:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
