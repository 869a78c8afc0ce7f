"""A language model as the rest of the package sees it, whichever TransformerLens object is inside."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import hooks as hook_library
from mechuq.errors import MechuqError
from mechuq.hooks import Hook
from mechuq.model import configuration
from mechuq.model import lens as lenses
from mechuq.model.checks import check
from mechuq.model.fused import Fused
from mechuq.model.lens import Lens, Resid
from mechuq.model.past import Continuation, Past
from mechuq.text.tokens import Text

Ids = Int[Tensor, "*batch pos"]
NO_PAST = Past()
_LOGITS_AT_ONCE = 2**23


class Model:
    """A TransformerLens model with its tokenizer. `mechuq.load` makes one; `lens` is the TransformerLens object.

    Passes always take the whole sequence. Given a `past`, they skip the tokens that it covers, and hooks see the
    rest. The model is left as it was found: no hook stays, and none of the user's is removed.

    Attributes:
        fused: Whether passes may take the fused path. Set it to False to send every pass through `lens`.
        window: The most tokens of a prompt with its answer.
    """

    def __init__(self, lens: Lens, tokenizer: Any = None, name: str | None = None) -> None:
        self.lens, self._tokenizer = lens, tokenizer
        self.name: str = name or lens.cfg.model_name
        self.n_layers: int = lens.cfg.n_layers
        self.d_model: int = lens.cfg.d_model
        self.window = configuration.window(lens)
        self._modules = lenses.all_modules(lens)
        self.shortcuts = check(lens, self.device)
        self.fused = self.shortcuts.fused
        configuration.warn_of_ignored_settings(lens)

    def __repr__(self) -> str:
        return f"<mechuq.Model {self.name}: {self.n_layers} layers, {self.dtype}, on {self.device}>"

    @property
    def device(self) -> torch.device:
        """Where token ids go. An offloaded model takes them on the CPU."""
        device = next(self.lens.embed.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.lens.embed.parameters()).dtype

    @property
    def has_user_hooks(self) -> bool:
        return lenses.has_user_hooks(self._modules)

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

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a sample of every weight matrix, the same on any device and under any name."""
        inner = lenses.hugging_face_model(self.lens) or self.lens
        digests = set()
        for weight in inner.parameters():
            sample = b""
            if weight.ndim > 1 and not weight.is_meta:
                values = weight.detach().flatten()[:: max(1, weight.numel() // 1021)]
                sample = values.bfloat16().float().cpu().numpy().tobytes()
            digests.add(hashlib.sha256(sample).digest())
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]

    @cached_property
    def embedding_spread(self) -> float:
        """The standard deviation of embeddings at `hook_embed`, over tokens from all parts of the vocabulary."""
        seen: dict[str, Tensor] = {}
        ids = torch.linspace(0, self.lens.cfg.d_vocab - 1, min(64, self.window)).long()
        with torch.no_grad(), lenses.without_user_hooks(self._modules):
            self.states(ids, hook_library.record(seen, [0], ["embed"]), last=1)
        return seen["hook_embed"].float().std().item()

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

    def states(
        self, ids: Ids, hooks: Sequence[Hook] = (), past: Past = NO_PAST, last: int | None = None, first_layer: int = 0
    ) -> Resid:
        """The final `resid_post`.

        With `last`, only of that many positions, and the last layer's hooks may see no more. With `first_layer`,
        the caller promises that a hook overwrites that layer's `resid_pre`, so the layers below may be skipped.
        """
        return self._run(ids, hooks, Continuation(past, keep=False), last, first_layer)

    def advance(
        self, ids: Ids, hooks: Sequence[Hook] = (), past: Past = NO_PAST, last: int | None = None
    ) -> tuple[Resid, Past]:
        """As `states`, and also the past of `ids`. That is empty for a model that cannot cache."""
        cache = Continuation(past, keep=self.shortcuts.cache)
        states = self._run(ids, hooks, cache, last)
        return states, cache.result(ids.shape[-1]) if cache.keep else NO_PAST

    def plain_states(self, ids: Ids, hooks: Sequence[Hook] = ()) -> Resid:
        """As `states`, with no shortcut: the whole sequence goes through `lens`."""
        return self._run(ids, hooks, Continuation(NO_PAST, keep=False), None, fused=False)

    def takes_fused_path(self, hooks: Sequence[Hook] = ()) -> bool:
        return (
            self.fused
            and all(name in self._fused.hook_names for name, _ in hooks)
            and not self.lens.compatibility_mode
            and not self.has_user_hooks
        )

    @cached_property
    def _fused(self) -> Fused:
        return Fused(self.lens)

    def _run(
        self,
        ids: Ids,
        hooks: Sequence[Hook],
        cache: Continuation,
        last: int | None,
        first_layer: int = 0,
        fused: bool = True,
    ) -> Resid:
        self.require_fit(ids.shape[-1], "The prompt with its answer")
        new = torch.atleast_2d(ids)[:, cache.past.length :].to(self.device, torch.long)
        last = last or new.shape[1]
        with lenses.without_dropout(self._modules):
            if fused and self.takes_fused_path(hooks):
                return self._fused.final_states(new, hooks, cache, last, first_layer)
            return lenses.final_states(self.lens, new, hooks, cache)[:, -last:]

    def readout(self, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
        """Logits from any layer's `resid_post`: the final norm, the unembedding and the soft cap."""
        return (self._fused.readout(resid) if self.takes_fused_path() else lenses.readout(self.lens, resid)).float()

    def log_probs(self, resid: Resid, tokens: Int[Tensor, " pos"]) -> Float[Tensor, "batch pos"]:
        """The log-probability of one token at each position, without holding all the logits at once."""
        flat, wanted = resid.flatten(0, 1), tokens.long().to(resid.device).repeat(len(resid))
        found = []
        for states, ids in zip(flat.split(self.readout_chunk), wanted.split(self.readout_chunk), strict=True):
            log_probs = self.readout(states[None])[0].log_softmax(-1)
            found.append(log_probs.gather(-1, ids[:, None].to(log_probs.device)))
        return torch.cat(found).view(resid.shape[:2])

    @property
    def readout_chunk(self) -> int:
        """How many positions to unembed at once."""
        return max(1, _LOGITS_AT_ONCE // self.lens.cfg.d_vocab)


def as_model(model: Model | Lens) -> Model:
    """Accept what `load` returns, or the user's own TransformerBridge or HookedTransformer."""
    if isinstance(model, Model):
        return model
    if not lenses.is_lens(model):
        raise MechuqError(
            f"Expected a model from mechuq.load, a TransformerBridge or a HookedTransformer, "
            f"not a {type(model).__name__}."
        )
    return Model(model)
