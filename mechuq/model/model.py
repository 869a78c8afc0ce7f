"""A language model as the rest of the package sees it, whichever TransformerLens object is inside."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import hooks as hook_library
from mechuq.errors import MechuqError
from mechuq.hooks import Edit, Hook
from mechuq.model import configuration, plain
from mechuq.model import lens as lenses
from mechuq.model.adapters import reconnect_adapters
from mechuq.model.checks import require_supported
from mechuq.model.devices import device_of
from mechuq.model.fingerprint import Description
from mechuq.model.lens import Lens, Resid
from mechuq.model.tokens import Text
from mechuq.model.weights import describe_weights

if TYPE_CHECKING:
    from mechuq.engine import Blocks, Past, Shortcuts

Ids = Int[Tensor, "*batch pos"]
_CPU_LOGITS, _GPU_LOGITS = 2**23, 2**26


class Model:
    """A TransformerLens model with its tokenizer. `mechuq.load` makes one; `lens` is the TransformerLens object.

    It also takes a plain Hugging Face model, with PEFT or quantised too. `lens` is then a twin that shares its weights.
    The model is left as it was found: no hook stays, and none of the user's is removed.

    Attributes:
        fast: Whether passes may take the fast path. Set it to False to send every pass through `lens`.
        edits: Those of the `edited` blocks that are open.
        window: The most tokens of a prompt with its answer.
        given_template: The chat template that `load` was given, if any.
        saved_as: The description of the checkpoint's weights, if `load` rounded its weights to float16.
    """

    def __init__(self, lens: Lens, tokenizer: Any = None, name: str | None = None) -> None:
        if (inner := plain.language_model(lens)) is not None:
            tokenizer = plain.saved_tokenizer(inner) if tokenizer is None else tokenizer
            lens, name = plain.bridged_twin(inner, tokenizer), name or plain.name_of(inner)
        self.lens, self._tokenizer = lens, tokenizer
        self.name: str = name or lens.cfg.model_name
        self.n_layers: int = lens.cfg.n_layers
        self.d_model: int = lens.cfg.d_model
        self.window = configuration.window(lens)
        self.given_template: str | None = None
        self.saved_as: Description | None = None
        if reconnect_adapters(lens):
            warnings.warn("This bridge left out part of its model's adapter, and now computes it.", stacklevel=2)
        self.modules = lenses.all_modules(lens)
        self.edits: tuple[Edit, ...] = ()
        with torch.autocast(self.device.type, enabled=False):  # whose rounding would fail the trials
            require_supported(lens, self.device)
            self.shortcuts: Shortcuts = _engine().find_shortcuts(self)
        self.fast = self.shortcuts.fast
        configuration.warn_of_ignored_settings(lens)

    def __repr__(self) -> str:
        return f"<mechuq.Model {self.name}: {self.n_layers} layers, {self.dtype}, on {self.device}>"

    @property
    def device(self) -> torch.device:
        """Where token ids go. An offloaded model takes them on the CPU."""
        device = device_of(self.lens.embed)
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.lens.embed.parameters()).dtype

    @cached_property
    def n_weights(self) -> int:
        return sum(weight.numel() for weight in (lenses.hugging_face_model(self.lens) or self.lens).parameters())

    @property
    def has_user_hooks(self) -> bool:
        return lenses.has_user_hooks(self.modules)

    @cached_property
    def text(self) -> Text:
        if self._tokenizer is not None:
            return Text.of_tokenizer(self._tokenizer)
        if self.lens.tokenizer is None:
            raise MechuqError("This model has no tokenizer: wrap it as mechuq.Model(lens, tokenizer) to use text.")
        return Text.of_lens(self.lens)

    @property
    def tokenizer(self) -> Any:
        return self.text.tokenizer

    @property
    def generation_config(self) -> Any:
        return configuration.generation_config(self.lens)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        listed = getattr(self.generation_config, "eos_token_id", None)
        stops = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id}
        # Many chat checkpoints do not list the token with which they end a reply.
        return frozenset((stops | self.text.end_of_turn()) - {None})

    def describe_weights(self) -> Description:
        """What to store of the weights as they are now, for `same_weights`. It reads each of them once."""
        return describe_weights(self.lens, self.saved_as)

    @property
    def fingerprints(self) -> Any:
        found = self.describe_weights()
        return SimpleNamespace(plain=found["fingerprint"], in_float16=found["float16_fingerprint"])

    @property
    def fingerprint(self) -> str:
        """A hash of every weight, rounded to bfloat16: the same on any device, in any dtype and under any name."""
        return self.describe_weights()["fingerprint"]

    @cached_property
    def embedding_spread(self) -> float:
        """The standard deviation of embeddings at `hook_embed`, over tokens from all parts of the vocabulary."""
        ids = torch.linspace(0, self.lens.cfg.d_vocab - 1, min(64, self.window)).long().to(self.device)
        with torch.no_grad(), lenses.without_user_hooks(self.modules):
            return lenses.final_states(self.lens, ids[None], [], at="hook_embed").float().std().item()

    @property
    def has_centred_logits(self) -> bool:
        """Whether TransformerLens has shifted the unembedding, so that logits average zero."""
        states = torch.randn(1, 4, self.d_model, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            logits = self.readout(states.to(self.device, self.dtype))
        return bool((logits.mean(-1).abs() < 1e-4 * logits.std(-1)).all())

    def has_site(self, site: str) -> bool:
        return hook_library.hook_name(site) in self.lens.hook_dict

    def require_fit(self, tokens: int, what: str = "The prompt", advice: str = "") -> None:
        if tokens > self.window:
            raise MechuqError(
                f"{what} has {tokens} tokens, more than the {self.window} that {self.name} can read{advice}."
            )

    @contextmanager
    def edited(self, edits: Iterable[Edit]) -> Iterator[None]:
        """Apply these edits in every pass that mechuq makes inside. `lens` itself is not changed."""
        before = self.edits
        self.edits = (*before, *(self.require_editable(edit) for edit in edits))
        try:
            yield
        finally:
            self.edits = before

    def require_editable(self, edit: Edit) -> Edit:
        if missing := [name for name, _ in edit.hooks() if name not in self.lens.hook_dict]:
            raise MechuqError(f"The model has no hook point named {missing[0]!r}.")
        if max(edit.heads or [0]) >= self.lens.cfg.n_heads:
            raise MechuqError(f"The model has {self.lens.cfg.n_heads} heads a layer, so not {edit.heads}.")
        return edit

    def states(
        self,
        ids: Ids,
        hooks: Sequence[Hook] = (),
        past: "Past | None" = None,
        last: int | None = None,
        first_layer: int = 0,
    ) -> Resid:
        """The final `resid_post` of whole sequences, or of their `last` positions.

        The tokens that `past` covers are skipped, and hooks see the rest. `first_layer` is ignored.
        """
        return _engine().run_sequences(self, ids, hooks, past, last, keep=False)[0]

    def advance(
        self, ids: Ids, hooks: Sequence[Hook] = (), past: "Past | None" = None, last: int | None = None
    ) -> tuple[Resid, "Past"]:
        """As `states`, and also the keys and values of `ids`. There are none for a model that cannot cache."""
        return _engine().run_sequences(self, ids, hooks, past, last, keep=self.shortcuts.cache)

    def plain_states(self, ids: Ids, hooks: Sequence[Hook] = ()) -> Resid:
        """As `states`, with no shortcut: the whole sequence goes through `lens`."""
        self.require_fit(ids.shape[-1], "The prompt with its answer")
        standing = [hook for edit in self.edits for hook in edit.hooks()]
        with lenses.without_dropout(self.modules):
            return lenses.final_states(
                self.lens, torch.atleast_2d(ids).to(self.device, torch.long), [*standing, *hooks]
            )

    def readout(self, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
        """Logits from any layer's `resid_post`: the final norm, the unembedding and the soft cap."""
        return (self.blocks.readout(resid) if self.is_fast else lenses.readout(self.lens, resid)).float()

    def log_probs(self, resid: Resid, tokens: Int[Tensor, " pos"]) -> Float[Tensor, "batch pos"]:
        """The log-probability of one token at each position, without holding all the logits at once."""
        return _engine().log_probs(self, resid, tokens)

    @property
    def readout_chunk(self) -> int:
        """How many positions to unembed at once."""
        at_once = _CPU_LOGITS if self.device.type == "cpu" else _GPU_LOGITS
        return max(1, at_once // self.lens.cfg.d_vocab)

    @property
    def is_fast(self) -> bool:
        """Whether passes now go through the model's own blocks, and not through `lens`."""
        return self.fast and self.shortcuts.fast and not self.lens.compatibility_mode and not self.has_user_hooks

    @cached_property
    def blocks(self) -> "Blocks":
        return _engine().Blocks(self.lens)

    @property
    def fused(self) -> bool:
        """Another name for `fast`."""
        return self.fast

    @fused.setter
    def fused(self, allowed: bool) -> None:
        self.fast = allowed

    def takes_fused_path(self, hooks: Sequence[Hook] = ()) -> bool:
        """Whether `states` with these hooks is fast."""
        return self.is_fast and not hooks


def _engine() -> Any:
    from mechuq import engine  # only now, since it is built on this part

    return engine


_twins: WeakKeyDictionary[Any, tuple[list[object], Model]] = WeakKeyDictionary()


def as_model(model: Model | Lens) -> Model:
    """Accept what `load` returns, or a model of TransformerLens or Hugging Face, alone or with its tokenizer."""
    if isinstance(model, Model):
        return model
    model, tokenizer = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    if lenses.is_lens(model):
        return Model(model, tokenizer)
    if (inner := plain.language_model(model)) is None:
        raise MechuqError(
            "Expected a model from mechuq.load, a causal language model of Hugging Face's, a TransformerBridge or a "
            f"HookedTransformer, not a {type(model).__name__}."
        )
    state = [plain.state_of(inner), tokenizer, tokenizer and (len(tokenizer), tokenizer.chat_template)]
    known, twin = _twins.get(inner, (None, None))
    if twin is None or known != [*state, plain.unshared_weights(inner, twin.lens)]:  # making one takes a second
        twin = Model(inner, tokenizer)
        _twins[inner] = [*state, plain.unshared_weights(inner, twin.lens)], twin
    return twin
