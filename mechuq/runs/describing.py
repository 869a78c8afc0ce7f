"""What a manifest records of a model and of the data, so that others can be told from them."""

from collections.abc import Sequence
from typing import Any

from mechuq.data import Example
from mechuq.engine.model import Model
from mechuq.model import configuration
from mechuq.runs.schema import example_to_json
from mechuq.storing import digest


def describe_model(model: Model) -> dict[str, Any]:
    """`other_model` compares it all, but for the name."""
    vocabulary = sorted(model.tokenizer.get_vocab().items())
    return {
        "name": model.name,
        **model.describe_weights(),
        "tokenizer": digest([vocabulary, model.tokenizer.chat_template, model.text.adds_bos, sorted(model.stop_ids)]),
        "dtype": str(model.dtype).removeprefix("torch."),
        "n_layers": model.n_layers,
        "chat": model.text.has_chat,
        "chat_template": model.given_template,
        "configuration": configuration.adjustable(model.lens),
        "settings": configuration.all_settings(model.lens),
    }


def describe_data(examples: Sequence[Example]) -> dict[str, Any]:
    """The digest ignores the order of the examples and the name of their file."""
    digests = sorted(digest(example_to_json(example) | {"dataset": None}) for example in examples)
    return {"name": examples[0].dataset if examples else "", "count": len(examples), "digest": digest(digests)}
