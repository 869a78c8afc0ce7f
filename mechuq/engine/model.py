"""`Model`, which every function of mechuq takes, and the two ways to get one: `load` and `as_model`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.blocks import blocks_of
from mechuq.engine.cache import Past
from mechuq.engine.passes import run_sequences
from mechuq.engine.reading import log_probs
from mechuq.engine.self_test import find_shortcuts
from mechuq.errors import MechuqError
from mechuq.hooks import Hook
from mechuq.model import bridging
from mechuq.model.lens import Lens, Resid, is_lens, without_dropout
from mechuq.model.loading import load_checkpoint
from mechuq.model.network import Ids, Network

_FOR_USERS = (
    "advance", "cache", "d_model", "device", "dtype", "edited", "edits", "fast", "fingerprint", "has_site",
    "is_additive", "is_fast", "layers_with", "lens", "log_probs", "n_layers", "name", "readout", "shortcuts", "states",
    "text", "tokenizer", "window",
)  # fmt: skip


class Model(Network):
    """A TransformerLens model with its tokenizer. `mechuq.load` makes one; `lens` is the TransformerLens object.

    It also takes a plain Hugging Face model, with PEFT or quantised too. `lens` is then a twin that shares its weights.
    The model is left as it was found: no hook stays, and none of the user's is removed.

    Attributes:
        fast: Whether passes may take the fast path. Set it to False to send every pass through `lens`.
        edits: Those of the `edited` blocks that are open.
        window: The most tokens of a prompt with its answer.
        shortcuts: Which of the KV cache, batched restorations and the fast path passed their test at loading.
    """

    def __init__(self, lens: Lens, tokenizer: Any = None, name: str | None = None) -> None:
        super().__init__(lens, tokenizer, name)
        self.shortcuts = find_shortcuts(self)
        self.fast = self.shortcuts.fast

    def __repr__(self) -> str:
        return f"<mechuq.Model {self.name}: {self.n_layers} layers, {self.dtype}, on {self.device}>"

    def __dir__(self) -> list[str]:
        return [*_FOR_USERS]

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and not hasattr(Model, name) and hasattr(vars(self).get("lens"), name):
                raise AttributeError(f"{name} belongs to the TransformerLens model: use model.lens.{name}.")
            return object.__getattribute__(self, name)

    def states(
        self,
        ids: Ids,
        hooks: Sequence[Hook] = (),
        past: Past | None = None,
        last: int | None = None,
        *,
        prompt_length: int | None = None,
    ) -> Resid:
        """The final `resid_post` of whole sequences, or of their `last` positions.

        The tokens that `past` covers are skipped, and hooks see the rest. An edit's negative positions count back
        from `prompt_length`, or else from the end.
        """
        return run_sequences(self, ids, hooks, past, last, prompt_length, keep=False)[0]

    def advance(
        self,
        ids: Ids,
        hooks: Sequence[Hook] = (),
        past: Past | None = None,
        last: int | None = None,
        *,
        prompt_length: int | None = None,
    ) -> tuple[Resid, Past]:
        """As `states`, and also the keys and values of `ids`. There are none for a model that cannot cache."""
        return run_sequences(self, ids, hooks, past, last, prompt_length, keep=self.shortcuts.cache)

    def readout(self, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
        """Logits from any layer's `resid_post`: the final norm, the unembedding and the soft cap."""
        return blocks_of(self).readout(resid).float() if self.is_fast else super().readout(resid)

    def log_probs(self, resid: Resid, tokens: Int[Tensor, " pos"]) -> Float[Tensor, "batch pos"]:
        """The log-probability of one token at each position, without holding all the logits at once."""
        return log_probs(self, resid, tokens)

    @torch.no_grad()
    def cache(self, ids: Int[Tensor, " pos"], *, prompt_length: int | None = None, **options: Any) -> Any:
        """TransformerLens's `ActivationCache` of one sequence, under any edits. `options` go to `run_with_cache`."""
        batch = torch.atleast_2d(torch.as_tensor(ids)).to(self.device, torch.long)
        self.begin_pass(batch.shape[1])
        standing = self.standing_hooks(prompt_length or batch.shape[1])
        with without_dropout(self.modules), self.lens.hooks(fwd_hooks=standing):
            return self.lens.run_with_cache(batch, attention_mask=torch.ones_like(batch), **options)[1]


class Cacheable:
    """A result with the `ids` of its pass, or a list of them for several prompts.

    An answer may follow each prompt there, and edits count back from the `prompt_lengths`.
    """

    ids: Any
    prompt_lengths: Sequence[int]

    def cache(self, model: "Model | Lens", prompt: int = 0, **options: Any) -> Any:
        """TransformerLens's `ActivationCache` of a prompt's clean pass. `options` go to its `run_with_cache`."""
        listed = self.ids if isinstance(self.ids, list | tuple) else [self.ids]
        if not -len(listed) <= prompt < len(listed) or listed[prompt] is None or not len(listed[prompt]):
            raise MechuqError(f"This result does not hold the tokens of a prompt {prompt}.")
        length = self.prompt_lengths[prompt] if self.prompt_lengths else None
        return as_model(model).cache(listed[prompt], prompt_length=length, **options)


def load(
    name: str | Path,
    device: str | torch.device | dict[str, int | str] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    chat: bool = True,
    chat_template: str | Path | None = None,
) -> Model:
    """Load a causal language model by its hub name or from a folder.

    Args:
        name: Such as "HuggingFaceTB/SmolLM2-360M-Instruct". An adapter, such as a LoRA, is loaded with its base.
        device: CUDA where there is one, and otherwise the CPU. "auto" spreads the model over all GPUs,
            and a dict is a `device_map` of Hugging Face's.
            Apple's MPS has given silently wrong results, so it is used only when named.
        dtype: The checkpoint's own on CUDA, and otherwise float32. A GPU without bfloat16, such as a T4, gets
            float32 in its place if that fits in half its memory, and else float16.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run code that comes with the checkpoint.
        chat: False gives plain-text prompts to a base model that ships a chat template, as Qwen's do.
        chat_template: A Jinja template, or a file with one, for a chat model that ships none.
    """
    return load_checkpoint(Model, name, device, dtype, revision, trust_remote_code, chat, chat_template)


_twins: WeakKeyDictionary[Any, tuple[list[object], Model]] = WeakKeyDictionary()


def as_model(model: Model | Lens) -> Model:
    """Accept what `load` returns, or a model of TransformerLens or Hugging Face, alone or with its tokenizer."""
    if isinstance(model, Model):
        if model.is_outdated:
            raise MechuqError(
                "The Hugging Face model's modules, adapters, hooks or weights were replaced after this Model was made: "
                "make a new one, or give the pair (model, tokenizer), which is always up to date."
            )
        model.refresh()
        return model
    model, tokenizer = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if is_lens(model):
        return Model(model, tokenizer)
    if (inner := bridging.language_model(model)) is None:
        raise MechuqError(
            "Expected a model from mechuq.load, a causal language model of Hugging Face's, a TransformerBridge or a "
            f"HookedTransformer, not a {type(model).__name__}."
        )
    settings = [inner.config.to_dict(), inner.generation_config.to_dict()]
    settings += [tokenizer, tokenizer and (len(tokenizer), tokenizer.chat_template)]
    if inner not in _twins or _twins[inner][0] != settings or _twins[inner][1].is_outdated:
        _twins[inner] = settings, Model(inner, tokenizer)  # which takes a second or more
    twin = _twins[inner][1]
    twin.refresh()
    return twin
