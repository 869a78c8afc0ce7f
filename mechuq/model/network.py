"""A language model as the engine sees it: weights, tokenizer, sizes and readout, with the plain pass."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks import Edit, Hook, hook_name
from mechuq.model import bridging, configuration
from mechuq.model import lens as lenses
from mechuq.model.adapters import reconnect_adapters
from mechuq.model.checks import require_supported
from mechuq.model.device import device_of
from mechuq.model.fingerprint import Description
from mechuq.model.lens import Lens, Resid
from mechuq.model.sites import Sites, split_value_heads
from mechuq.model.tokens import Text
from mechuq.model.weights import describe_weights

Ids = Int[Tensor, "*batch pos"]
_CPU_LOGITS, _GPU_LOGITS = 2**23, 2**26
_accepted: weakref.WeakKeyDictionary[Lens, Sites] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Shortcuts:
    """Whether a pass can continue from cached keys and values, let rows join it midway, and take the fast path."""

    cache: bool = False
    fork: bool = False
    fast: bool = False


class Network:
    """A TransformerLens model that has passed mechuq's checks. `Model` adds the engine's passes and shortcuts.

    Attributes:
        given_template: The chat template that `load` was given, if any.
        saved_as: The description of the checkpoint's weights, if `load` rounded them to float16.
    """

    def __init__(self, lens: Lens, tokenizer: Any = None, name: str | None = None) -> None:
        if (inner := bridging.language_model(lens)) is not None:
            tokenizer = bridging.saved_tokenizer(inner) if tokenizer is None else tokenizer
            lens, name = bridging.bridged_twin(inner, tokenizer), name or bridging.name_of(inner)
        self.lens, self._tokenizer = lens, tokenizer
        self._origin = None if inner is None else (weakref.ref(inner), bridging.state_of(inner, lens))
        self.name: str = name or lens.cfg.model_name
        self.n_layers: int = lens.cfg.n_layers
        self.d_model: int = lens.cfg.d_model
        self.window = configuration.window(lens)
        self.given_template: str | None = None
        self.saved_as: Description | None = None
        if reconnect_adapters(lens):
            warnings.warn("This bridge left out part of its model's adapter, and now computes it.", stacklevel=3)
        self.modules = lenses.all_modules(lens)
        self.edits: tuple[Edit, ...] = ()
        self.shortcuts, self.fast = Shortcuts(), False
        self._longest_pass = 0
        if split_value_heads(lens):
            warnings.warn("This bridge split hook_z by the wrong size of head, which is now mended.", stacklevel=3)
        if lens not in _accepted:
            with self.undisturbed():
                require_supported(lens, self.device)
                _accepted[lens] = Sites(lens, self.device)
        self.sites = _accepted[lens]
        configuration.warn_of_ignored_settings(lens)

    @property
    def is_outdated(self) -> bool:
        """Whether `lens` is the twin of a Hugging Face model that has since changed in a way that it cannot follow."""
        if self._origin is None or (inner := self._origin[0]()) is None:
            return False
        return self._origin[1] != bridging.state_of(inner, self.lens)

    def refresh(self) -> None:
        """Catch up with what the user may have done to `lens` since the last call."""
        vars(self).pop("embedding_spread", None)
        split_value_heads(self.lens)  # which compatibility mode undoes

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
    def fingerprint(self) -> str:
        """A hash of every weight, rounded to bfloat16: the same on any device, in any dtype and under any name."""
        return self.describe_weights()["weights"]["bfloat16"]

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

    @property
    def is_fast(self) -> bool:
        """Whether passes now go through the model's own blocks, and not through `lens`."""
        return self.fast and self.shortcuts.fast and not self.lens.compatibility_mode and not self.has_user_hooks

    def has_site(self, site: str) -> bool:
        """Whether every layer has this site, holding what its name says, at one size."""
        return self.sites.refusal(site) is None

    def layers_with(self, site: str) -> list[int]:
        """The layers in which a site holds what its name says. A hybrid has heads in only some."""
        return self.sites.layers_with(site)

    @property
    def is_additive(self) -> bool:
        """Whether `resid_post = resid_pre + attn_out + mlp_out` in every layer."""
        return self.sites.is_additive

    @property
    def can_skip_layers(self) -> bool:
        """Whether a layer reads nothing of those below but the stream, so that a pass may start there."""
        return configuration.reads_only_the_stream(self.lens)

    def require_site(self, site: str) -> None:
        if refusal := self.sites.refusal(site):
            raise MechuqError(refusal)

    def width(self, site: str) -> int:
        """How many heads or neurons a site has. Any other has `d_model` dimensions."""
        self.require_site(site)
        return self.sites.shapes.get(hook_name(site), (self.d_model,))[0]

    def require_fit(self, tokens: int, what: str = "The prompt", advice: str = "") -> None:
        if tokens > self.window:
            raise MechuqError(
                f"{what} has {tokens} tokens, more than the {self.window} that {self.name} can read{advice}."
            )

    def begin_pass(self, tokens: int) -> None:
        """Refuse a sequence that is too long, and note how far the edits can have reached."""
        self.require_fit(tokens, "The prompt with its answer")
        self._longest_pass = max(self._longest_pass, tokens)

    @contextmanager
    def edited(self, edits: Iterable[Edit], *, generating: bool = False) -> Iterator[None]:
        """Apply these edits in every pass that mechuq makes inside. `lens` itself is not changed.

        An edit is refused at the end if no pass was long enough to reach its positions, unless the block holds only
        some steps of a `generating` loop.
        """
        own, before, longest = [*map(self.require_editable, edits)], self.edits, self._longest_pass
        self.edits, self._longest_pass = (*before, *own), 0
        try:
            yield
            for edit in own if self._longest_pass and not generating else ():
                edit.require_within(self._longest_pass)
        finally:
            self.edits, self._longest_pass = before, max(longest, self._longest_pass)

    def require_editable(self, edit: Edit) -> Edit:
        self.sites.require_writable(hook_name(edit.site, layer) for layer in edit.layers)
        edit.require_within(self.window)
        if max(one[1] if isinstance(one, tuple) else one for one in edit.heads or [0]) >= self.lens.cfg.n_heads:
            raise MechuqError(f"The model has {self.lens.cfg.n_heads} heads a layer, so not {edit.heads}.")
        return edit

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Without the user's hooks, dropout and autocast, for passes that test the model itself."""
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with no_autocast, lenses.without_user_hooks(self.modules), lenses.without_dropout(self.modules):
            yield

    def standing_hooks(self, prompt_length: int) -> list[Hook]:
        """The open `edited` blocks as plain hooks, for a pass through `lens` itself."""
        return [hook for edit in self.edits for hook in edit.placed(prompt_length).hooks(generating=True)]

    def plain_states(self, ids: Ids, hooks: Sequence[Hook] = (), prompt_length: int | None = None) -> Resid:
        """As `states`, with no shortcut: the whole sequence goes through `lens`."""
        self.begin_pass(ids.shape[-1])
        self.sites.require(name for name, _ in hooks)
        standing = self.standing_hooks(prompt_length or ids.shape[-1])
        with lenses.without_dropout(self.modules):
            batch = torch.atleast_2d(ids).to(self.device, torch.long)
            return lenses.final_states(self.lens, batch, [*standing, *hooks])

    def readout(self, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
        """Logits from any layer's `resid_post`: the final norm, the unembedding and the soft cap."""
        return lenses.readout(self.lens, resid).float()

    @property
    def readout_chunk(self) -> int:
        """How many positions to unembed at once."""
        at_once = _CPU_LOGITS if self.device.type == "cpu" else _GPU_LOGITS
        return max(1, at_once // self.lens.cfg.d_vocab)
