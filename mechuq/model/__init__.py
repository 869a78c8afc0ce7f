"""Loading a model, and checking it. This is the only part that knows TransformerLens versions."""

from importlib import import_module
from typing import Any

from mechuq.model.decoding import Answer, Decoding
from mechuq.model.loading import load
from mechuq.model.model import Model, as_model
from mechuq.model.prompts import Prompt, Prompter
from mechuq.model.tasks import PromptStyle

__all__ = ["Answer", "Decoding", "Model", "Prompt", "PromptStyle", "Prompter", "as_model", "load"]


def __getattr__(name: str) -> Any:
    if name != "PrefixCache":  # which programs import from here, though it is the engine's
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("mechuq.engine").PrefixCache
