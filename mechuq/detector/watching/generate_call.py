"""What the arguments of one call of Hugging Face's `generate` ask for, and whether a watch can follow that."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool
from transformers import StoppingCriteriaList

from mechuq.errors import MechuqError

# Each of these makes passes that are not one step of the rows that come back. Its value when it is off follows.
_UNFOLLOWED: dict[str, tuple[str, Any]] = {
    "num_beams": ("beam search", 1),
    "constraints": ("constrained beam search", None),
    "force_words_ids": ("constrained beam search", None),
    "penalty_alpha": ("contrastive search", 0),
    "assistant_model": ("assisted decoding", None),
    "assistant_early_exit": ("assisted decoding", None),
    "prompt_lookup_num_tokens": ("prompt lookup decoding", None),
    "use_mtp": ("multi-token prediction", False),
    "dola_layers": ("DoLa decoding", None),
    "guidance_scale": ("classifier-free guidance", 1),
    "token_healing": ("token healing", False),
    "custom_generate": ("a custom decoding loop", None),
    "inputs_embeds": ("a prompt of embeddings", None),
    "pixel_values": ("a prompt with images", None),
    "adapter_names": ("an adapter for each row", None),
}


class GenerateCall:
    """`options` has every argument by name."""

    def __init__(self, inner: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        _, *names = inspect.signature(type(inner).generate).parameters
        self.options = dict(zip(names, arguments, strict=False)) | dict(options)
        self._configs = [self.options.get("generation_config"), inner.generation_config]
        for name, (what, off) in _UNFOLLOWED.items():
            if (value := self.setting(name)) is not None and (off is None or value != off):
                raise MechuqError(f"watch cannot follow {what} ({name}): generate without it, or use score afterwards.")
        if self.setting("cache_implementation") == "paged":
            raise MechuqError("watch cannot follow continuous batching (a paged cache): use score afterwards.")
        self.is_real = self._real_tokens()
        if not self.is_real[:, -1].all():
            raise MechuqError('watch cannot follow right padding: set tokenizer.padding_side to "left".')

    def setting(self, name: str) -> Any:
        """The argument, or else the value in the given configuration, or else the model's."""
        if name in self.options:
            return self.options[name]
        return next((value for config in self._configs if (value := getattr(config, name, None)) is not None), None)

    def followed_by(self, follower: Any) -> dict[str, Any]:
        """The arguments, with one more stopping criterion."""
        criteria = StoppingCriteriaList([*(self.options.get("stopping_criteria") or ()), follower])
        # With a static cache, `generate` may compile its steps, which then skip hooks.
        may_compile = self.setting("cache_implementation") or self.options.get("past_key_values") is not None
        return self.options | {"stopping_criteria": criteria} | ({"disable_compile": True} if may_compile else {})

    @property
    def stop_ids(self) -> set[int]:
        return self._ids("eos_token_id")

    @property
    def padding(self) -> set[int]:
        """What follows a row that a stop string or criterion has ended, with no stop token between."""
        return (
            self._ids("pad_token_id")
            if self.setting("stop_strings") or self.options.get("stopping_criteria")
            else set()
        )

    def ended_early(self, steps: int) -> bool:
        """Whether the last rows ended before the limit on their length, and so were not cut off."""
        return steps < (self.setting("max_new_tokens") or (self.setting("max_length") or 0) - self.is_real.shape[1])

    def _ids(self, name: str) -> set[int]:
        value = self.setting(name)
        return set() if value is None else set(np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist())

    def _real_tokens(self) -> Bool[np.ndarray, "row column"]:
        """Which tokens of the prompts are not padding. Without a mask, `generate` guesses as this does."""
        prompts = next(
            (self.options[key] for key in ("inputs", "input_ids") if self.options.get(key) is not None), None
        )
        if prompts is None:
            raise MechuqError("watch needs a prompt: give generate its input_ids.")
        if (mask := self.options.get("attention_mask")) is None:
            is_real = ~np.isin(prompts.cpu().numpy(), [*self._ids("pad_token_id") - self._ids("eos_token_id")])
        elif mask.shape != prompts.shape:
            raise MechuqError("watch needs all of each prompt in input_ids, even the part that is already cached.")
        else:
            is_real = mask.cpu().numpy() != 0
        return is_real.repeat(self.setting("num_return_sequences") or 1, axis=0)
