"""Loading a helper model, and feeding it texts in batches."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from mechuq.model.hub import Source, blaming, require_vocabulary
from mechuq.placing import chosen_device

T = TypeVar("T", str, tuple[str, str])
BATCH_SIZE = 32


class Pretrained:
    """A Hugging Face encoder in float32, with its tokenizer. By default it goes on the GPU if there is one."""

    def __init__(self, auto_class: str, name: str, device: str | None, **tokenizer_options: Any) -> None:
        import torch
        import transformers

        device, verbosity = chosen_device(device, can_spread=False), transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # an encoder's unused head would print a table of warnings
        try:
            with blaming(f"The helper model {name!r} could not be loaded", Source(name)):
                model, loading = getattr(transformers, auto_class).from_pretrained(
                    name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
                )
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    name, trust_remote_code=False, **tokenizer_options
                )
        finally:
            transformers.logging.set_verbosity(verbosity)
        self.model, self.tokenizer = model.to(device).eval(), require_vocabulary(tokenizer)
        self.untrained_weights = loading["missing_keys"]

    @property
    def window(self) -> int:
        """The most tokens that the model reads."""
        stated = self.tokenizer.model_max_length
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        return stated if stated <= positions else positions - 2  # RoBERTa reserves two positions

    def batches(self, texts: Sequence[T]) -> Iterator[tuple[list[T], Any]]:
        """Each distinct text or pair once, with its batch's tensors. Sorting by length keeps the padding small."""
        distinct = sorted(dict.fromkeys(texts), key=lambda text: len("".join(text)))
        for start in range(0, len(distinct), BATCH_SIZE):
            batch = distinct[start : start + BATCH_SIZE]
            inputs = self.tokenizer(
                batch, padding=True, padding_side="right", truncation=True, max_length=self.window, return_tensors="pt"
            )
            yield batch, inputs.to(self.model.device)
