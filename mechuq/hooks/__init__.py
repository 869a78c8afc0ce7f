"""Hook factories for plain TransformerLens. Each returns a list of `(name, function)` pairs, so they add with `+`."""

from mechuq.hooks.edits import Edit
from mechuq.hooks.mixing import MEASURES, LayerMixture, Mixer, mix_layers
from mechuq.hooks.sites import MODULES, Hook, hook_name
from mechuq.hooks.tracing import fork, noise, record, restore

__all__ = [
    "MEASURES",
    "MODULES",
    "Edit",
    "Hook",
    "LayerMixture",
    "Mixer",
    "fork",
    "hook_name",
    "mix_layers",
    "noise",
    "record",
    "restore",
]
