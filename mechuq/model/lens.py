"""Everything that differs between a TransformerBridge (3.x, 4.x) and a HookedTransformer (3.x)."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformer_lens.hook_points import HookPoint
from transformers import Cache, DynamicCache

from mechuq.errors import MechuqError
from mechuq.hooks import Hook, hook_name

Lens = Any  # the two classes cannot be imported side by side
Resid = Float[Tensor, "batch pos d_model"]
Heads = Float[Tensor, "batch head pos d_head"]
KeysValues = tuple[Heads, Heads]
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MIXERS = ("linear_attn", "conv", "mamba", "mixer", "ssm")
_hook_tables = attrgetter(*HOOK_TABLES)


class Continuation(Protocol):
    """The keys and values of the `length` tokens that come before a pass."""

    length: int

    def whole(self, layer: int, new: KeysValues) -> KeysValues:
        """All that a layer attends to, given what the pass adds."""

    def whole_input(self, layer: int, new: Resid) -> Resid:
        """Likewise all that a layer's mixer has read."""


class Observer(partial[Any]):
    """A torch hook of ours that changes no result, and so does not count as one of the user's."""


def is_lens(candidate: object) -> bool:
    return any(cls.__name__ in ("TransformerBridge", "HookedTransformer") for cls in type(candidate).__mro__)


def hugging_face_model(lens: Lens) -> Any:
    """The model inside a bridge. A HookedTransformer has none."""
    return getattr(lens, "original_model", None)


def path_of_blocks(lens: Lens) -> str:
    """Where a bridge's model keeps its layers, such as "model.layers"."""
    return lens.adapter.component_mapping["blocks"].name


def mixers(lens: Lens) -> dict[int, Any]:
    """By layer, what a hybrid has in place of attention: the bridge of its linear attention, convolution or SSM."""
    return {layer: lens.blocks[layer]._modules[name] for layer, name in _mixer_names(lens).items()}


def _mixer_names(lens: Lens) -> dict[int, str]:
    without_attention = [(layer, block) for layer, block in enumerate(lens.blocks) if "attn" not in block._modules]
    return {layer: name for layer, block in without_attention for name in _MIXERS if name in block._modules}


def name_mixers_as_attention(lens: Lens) -> None:
    """Give the output of each mixer the name `hook_attn_out` too, which the bridge leaves unused in its layer."""
    for layer, name in _mixer_names(lens).items():
        block = lens.blocks[layer]
        if hook_name("attn_out", layer) not in lens.hook_dict:
            block.hook_aliases = block.hook_aliases | {"hook_attn_out": f"{name}.hook_out"}


def final_states(
    lens: Lens, ids: Int[Tensor, "batch pos"], hooks: Sequence[Hook], cache: Continuation | None = None, at: str = ""
) -> Resid:
    """The last layer's `resid_post`, or the activation `at` an earlier hook point, without computing what follows."""
    known = lens.hook_dict
    for name, _ in hooks:
        if isinstance(name, str) and name not in known:  # 3.9's bridge would ignore it
            raise MechuqError(f"The model has no hook point named {name!r}.")
    states = []

    def stop(resid: Resid, hook: object) -> None:
        states.append(resid)
        raise _Finished  # `stop_at_layer` returns something else in each version

    with (
        suppress(_Finished),
        lens.hooks(fwd_hooks=[*hooks, (at or hook_name("resid_post", lens.cfg.n_layers - 1), stop)]),
    ):
        logits(lens, ids, cache)
    return states.pop()


def logits(lens: Lens, ids: Int[Tensor, "batch pos"], cache: Continuation | None = None) -> Float[Tensor, "b p vocab"]:
    """The model's own forward pass. The mask is explicit, or TransformerLens may take a stop token for padding."""
    if hugging_face_model(lens) is None:
        return lens(
            ids, attention_mask=torch.ones_like(ids), past_kv_cache=cache and _HookedCache(cache, ids, lens.cfg)
        )
    inner = lens.original_model
    with ExitStack() as stack:
        if inner.dtype.itemsize < 4:
            stack.enter_context(_WideScores())
        if cache is None:
            return inner(ids, use_cache=False).logits
        for layer, mixer in mixers(lens).items():
            stack.enter_context(mixer.register_forward_pre_hook(Observer(_reread, cache, layer), with_kwargs=True))
            stack.enter_context(mixer.hook_out.register_forward_hook(Observer(_only_new, cache), prepend=True))
        return inner(ids, past_key_values=_BridgeCache(cache), use_cache=True).logits


def _reread(cache: Continuation, layer: int, mixer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A mixer's state cannot be cut back to a prefix. So its inputs are cached, and it reads them all again."""
    others = {name: None if isinstance(value, Cache) else value for name, value in options.items()}
    if inputs:
        return (cache.whole_input(layer, inputs[0]), *inputs[1:]), others
    return inputs, others | {"hidden_states": cache.whole_input(layer, options["hidden_states"])}


def _only_new(cache: Continuation, point: nn.Module, inputs: object, output: Resid) -> Resid:
    return output[:, cache.length :]


def readout(lens: Lens, resid: Resid) -> Float[Tensor, "batch pos vocab"]:
    return capped(lens, lens.unembed(final_norm(lens, resid)))


def final_norm(lens: Lens, resid: Resid) -> Resid:
    """On the norm's own GPU, since a bridge's norm passes by accelerate's hook."""
    weight = next(lens.ln_final.parameters(), resid)
    return lens.ln_final(resid if weight.is_meta else resid.to(weight.device))


def capped(lens: Lens, raw: Float[Tensor, "... vocab"]) -> Float[Tensor, "... vocab"]:
    if hugging_face_model(lens) is not None:
        return lens.adapter.apply_output_logits_transform(raw)
    cap = lens.cfg.output_logits_soft_cap
    return cap * torch.tanh(raw / cap) if cap > 0 else raw


class _Finished(BaseException):
    """Ends a pass early. It is no `Exception`, so that no handler inside the model takes it for a failure."""


class _WideScores(TorchFunctionMode):
    """Eager attention multiplies queries by keys in float32, as fused attention does.

    With large key biases, scores reach thousands. bfloat16 rounds them by more than they differ, and float16 overflows.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        is_product = function in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and len(arguments) == 2
        if not (is_product and arguments[0].ndim == arguments[1].ndim == 4 and arguments[1].element_size() == 2):
            return function(*arguments, **options or {})
        left, right = arguments
        are_keys = right.shape[-2] > 1 and right.stride(-2) == 1  # which come transposed, and values do not
        return left.float() @ right.float() if are_keys else left.to(right.dtype) @ right


class _BridgeCache(DynamicCache):
    """Shows a `Continuation` to Hugging Face, for any number of rows."""

    def __init__(self, cache: Continuation) -> None:
        super().__init__()
        self.cache = cache

    def update(self, keys: Heads, values: Heads, layer_idx: int, *args: Any, **kwargs: Any) -> KeysValues:
        return self.cache.whole(layer_idx, (keys, values))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.cache.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.cache.length + query_length, 0


class _HookedCache:
    """Shows a `Continuation` to a HookedTransformer, which indexes it by layer and puts positions before heads."""

    def __init__(self, cache: Continuation, ids: Int[Tensor, "batch pos"], cfg: Any, layer: int = 0) -> None:
        self.cache, self.ids, self.cfg, self.layer = cache, ids, cfg, layer
        # Only its shape is read.
        shape = (len(ids), cache.length, cfg.n_key_value_heads or cfg.n_heads, cfg.d_head)
        self.past_keys = torch.empty(shape, device="meta")

    def __getitem__(self, layer: int) -> "_HookedCache":
        return _HookedCache(self.cache, self.ids, self.cfg, layer)

    def append_attention_mask(self, mask: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch total"]:
        return mask.new_ones(len(mask), self.cache.length + mask.shape[1])

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.whole(self.layer, (keys.transpose(1, 2), values.transpose(1, 2)))
        return keys.transpose(1, 2), values.transpose(1, 2)


def all_modules(lens: Lens) -> list[nn.Module]:
    inner = hugging_face_model(lens)
    return list(dict.fromkeys([*lens.modules(), *(inner.modules() if inner is not None else ())]))


def has_user_hooks(modules: Sequence[nn.Module]) -> bool:
    """Forward or backward, added through TransformerLens or through torch, on these modules or on all."""
    return any(getattr(nn.modules.module, f"_global{table}", None) for table in HOOK_TABLES) or bool(_hooked(modules))


def user_hooks(modules: Sequence[nn.Module]) -> list[object]:
    hooks = [(module, hook) for module in _hooked(modules) for table in _hook_tables(module) for hook in table.values()]
    return [hook for module, hook in hooks if not _is_built_in(module, hook)]


def _hooked(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [
        module
        for module in modules
        if any(_hook_tables(module))
        and not all(_is_built_in(module, hook) for hooks in _hook_tables(module) for hook in hooks.values())
    ]


@contextmanager
def without_user_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    saved = [(module, table, getattr(module, table)) for module in _hooked(modules) for table in HOOK_TABLES]
    try:
        for module, table, hooks in saved:
            setattr(module, table, OrderedDict(item for item in hooks.items() if _is_built_in(module, item[1])))
        yield
    finally:
        for module, table, hooks in saved:
            setattr(module, table, hooks)


@contextmanager
def without_dropout(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Evaluation mode for a while. A wrapped model keeps whatever mode it had."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _is_built_in(module: nn.Module, hook: object) -> bool:
    origin = getattr(hook.func if isinstance(hook, partial) else hook, "__module__", None) or ""
    is_a_librarys = not isinstance(module, HookPoint) and origin.startswith(("transformer_lens.", "transformers."))
    return is_a_librarys or isinstance(hook, Observer)
