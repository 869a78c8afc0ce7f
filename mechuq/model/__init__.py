"""Loading, prompts, generation and read-out. This is the only part that knows TransformerLens versions."""

from mechuq.model.loading import load
from mechuq.model.model import Model, as_model
from mechuq.model.prefix import PrefixCache
from mechuq.text.prompts import Prompt, Prompter, PromptStyle
from mechuq.text.stopping import Answer, Decoding

__all__ = ["Answer", "Decoding", "Model", "PrefixCache", "Prompt", "PromptStyle", "Prompter", "as_model", "load"]
