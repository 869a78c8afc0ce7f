"""Putting a Hugging Face model into a TransformerBridge.

That changes the model. A user's own must stay as it is, so the bridge goes around a twin that shares its weights.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoTokenizer, PreTrainedModel

from mechuq.errors import MechuqError
from mechuq.model import lens as lenses
from mechuq.model.adapters import adapter_strengths, reconnect_adapters, require_plain_adapter
from mechuq.model.architectures import are_apart, bare, is_adapted, joint_projections
from mechuq.model.checks import require_finite, require_unchanged, trial_logits
from mechuq.model.device import gpus_in_use, is_out_of_memory
from mechuq.model.hub import Source, blaming, require_vocabulary
from mechuq.model.lens import HOOK_TABLES, Lens
from mechuq.model.sites import split_value_heads
from mechuq.model.weights import checksums, named_weights

_FOR_GENERATING = ("generate", "_cache", "_compiled_call")
_OF_THE_CHECKPOINT = ("generation_config", "name_or_path", "hf_device_map", "hf_quantizer", "is_quantized")


def bridge(inner: Any, tokenizer: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Lens:
    """`options` are those of `boot_transformers`."""
    dispatched = {module: module.forward for module in inner.modules() if hasattr(module, "_hf_hook")}
    with blaming_quantisation(inner):
        _keep_the_bridge_from_running_code(inner, trust_remote_code)
        lens = TransformerBridge.boot_transformers(
            name,
            hf_model=inner,
            tokenizer=_own_copy(tokenizer),
            dtype=inner.dtype,
            trust_remote_code=trust_remote_code,
            **options,
        )
    for module, forward in dispatched.items():
        if module.forward is not forward:  # Falcon's adapter overwrites accelerate's, which moves inputs between GPUs
            module._old_forward, module.forward = module.forward, forward
    reconnect_adapters(lens)
    split_value_heads(lens)
    lenses.name_mixers_as_attention(lens)
    return lens.eval()


def text_only(inner: Any) -> Any:
    """The language model of one that also reads images or sound, around the same modules. Any other model itself."""
    config = getattr(inner.config, "text_config", None)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return inner
    decoder, kind = inner.get_decoder(), MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if isinstance(decoder, kind):  # Llama 4 holds a whole one
        text = decoder
    else:
        with torch.device("meta"):
            text = kind(decoder.config)
        setattr(text, text.base_model_prefix, decoder)
        text.set_output_embeddings(inner.get_output_embeddings())
    vars(text).update({name: value for name, value in vars(inner).items() if name in _OF_THE_CHECKPOINT})
    text.config.architectures = [kind.__name__]
    return text.eval()


def _own_copy(tokenizer: Any) -> Any:
    """TransformerLens changes the one it is given. 3.9 also reloads it, and fails on one that was built in memory."""
    large_and_fixed = [part for name, part in vars(tokenizer).items() if name in ("_vocab", "_merges")]
    own = copy.deepcopy(tokenizer, {id(part): part for part in large_and_fixed})
    if "name_or_path" not in own.init_kwargs:
        own.init_kwargs |= {"name_or_path": "", "add_bos_token": True}
    return own


def _keep_the_bridge_from_running_code(inner: Any, trust_remote_code: bool) -> None:
    """Some of its adapters import the checkpoint's code, unasked, and one for images would run pip."""
    if not trust_remote_code:  # the configuration names the adapter
        inner.config.architectures = [type(inner).__name__]
        vars(inner.config).pop("original_architecture", None)
    if hasattr(inner.config, "vision_config") and not find_spec("torchvision"):
        raise ValueError("it reads images too, so install the torchvision that suits your torch")


def language_model(candidate: object) -> Any:
    """The causal language model inside peft's wrapper or `torch.compile`'s, or None if this is no such model."""
    if lenses.is_lens(candidate):
        return None
    candidate = getattr(candidate, "_orig_mod", candidate)
    if hasattr(type(candidate), "get_base_model"):
        with blaming("mechuq cannot use this model", Source("")):
            require_plain_adapter(candidate.active_peft_config)  # type: ignore[attr-defined]
        candidate = candidate.get_base_model()  # type: ignore[attr-defined]
    is_causal = isinstance(candidate, PreTrainedModel) and candidate.can_generate()
    return candidate if is_causal and not candidate.config.is_encoder_decoder else None  # type: ignore[attr-defined]


def is_compiled(module: nn.Module) -> bool:
    """torch has no public way to ask. If it renames these marks, a compiled module passes for a plain one."""
    return hasattr(module.forward, "_torchdynamo_orig_callable") or vars(module).get("_compiled_call_impl") is not None


def name_of(inner: Any) -> str:
    return inner.name_or_path or type(inner).__name__


def saved_tokenizer(inner: Any) -> Any:
    """The one that was saved with a model, if it is on this machine."""
    try:
        return require_vocabulary(AutoTokenizer.from_pretrained(inner.name_or_path, local_files_only=True))
    except (OSError, ValueError, MechuqError) as error:
        raise MechuqError(
            f"This {type(inner).__name__} has no saved tokenizer: give the model as the pair (model, tokenizer)."
        ) from error


def bridged_twin(inner: Any, tokenizer: Any) -> Lens:
    if any(hasattr(module, "original_component") for module in inner.modules()):
        raise MechuqError("This model is already inside a TransformerBridge: give the bridge in its place.")
    with leaving_random_state(), torch.inference_mode(False):
        twin = _twin(inner)
        with blaming(f"mechuq cannot use {name_of(inner)}", Source("")), _hooked_calls(twin) as names:
            twin.set_attn_implementation("eager")
            require_finite(before := trial_logits(twin))
            hooked, lens = {*names}, bridge(text_only(twin), tokenizer, name_of(inner))
            names.clear()
            require_unchanged(lens.original_model, before)
    if skipped := hooked - names:
        raise MechuqError(f"TransformerLens would skip your hook on {min(skipped)}: put it on the layer, or remove it.")
    return lens


@contextmanager
def _hooked_calls(twin: Any) -> Iterator[set[str]]:
    """The user's hooks are off, and the names of the modules that have them are noted when those are called."""
    names: set[str] = set()
    hooked = {module: name for name, module in twin.named_modules() if lenses.user_hooks([module])}
    with lenses.without_user_hooks([*hooked]):
        for module in hooked:
            module.register_forward_pre_hook(lambda called, inputs: names.add(hooked[called]))
        yield names


def leaving_random_state() -> AbstractContextManager[None]:
    """Building a module draws random numbers, which would change what the user samples next."""
    return torch.random.fork_rng(gpus_in_use())


def state_of(inner: Any, twin: Lens) -> list[object]:
    """Changes when the twin would no longer compute what the model does."""
    modules = list(inner.modules())
    adapters = [(module.merged, *adapter_strengths(module)) for module in modules if is_adapted(module)]
    weights = [(id(weight), weight.device, weight.dtype) for weight in inner.parameters()]
    return [[*map(id, modules)], weights, _copied_weights(inner, twin), adapters, lenses.user_hooks(modules)]


def _copied_weights(inner: Any, twin: Lens) -> list[object]:
    """A checksum of the weights whose memory the twin does not compute with."""
    shared = {weight.untyped_storage().data_ptr() for _, weight in named_weights(twin, fetch=False)}
    for joint, parts in joint_projections(twin):
        if not is_adapted(joint) and are_apart(joint, [*map(bare, parts)]):
            shared -= {weight.untyped_storage().data_ptr() for weight in joint.parameters()}
    plain = [weight for weight in inner.parameters() if type(weight) is nn.Parameter and not weight.is_meta]
    return checksums(weight for weight in plain if weight.untyped_storage().data_ptr() not in shared)


def _twin(inner: Any) -> Any:
    """Hooks are shared too, so that the twin is steered as the model is."""
    shared: dict[int, Any] = {id(weight): _alias(weight) for weight in inner.parameters()}
    for module in inner.modules():
        hooks = [hook for table in HOOK_TABLES for hook in getattr(module, table).values()]
        kept = [*module.buffers(recurse=False), *hooks, *map(vars(module).get, ("_hf_hook", *_FOR_GENERATING))]
        shared |= {id(part): part for part in kept}
    twin = copy.deepcopy(inner, shared)
    for module in twin.modules():
        calling_the_original = (*_FOR_GENERATING, "forward") if is_compiled(module) else _FOR_GENERATING
        for name in calling_the_original:
            vars(module).pop(name, None)
        for key in [key for key, hook in module._forward_hooks.items() if isinstance(hook, lenses.Observer)]:
            del module._forward_hooks[key]
    keep_four_bits_unpacked(twin)
    return twin.eval()


def _alias(weight: Tensor) -> Tensor:
    """The same memory in another parameter, so that the bridge can cast or freeze it."""
    if type(weight) is nn.Parameter:
        return nn.Parameter(weight.detach(), weight.requires_grad)
    if not hasattr(weight, "quant_state"):
        return weight
    alias: Any = copy.copy(weight)
    alias.quant_state = copy.copy(alias.quant_state)  # bitsandbytes rewrites it on some CPUs
    return alias


def keep_four_bits_unpacked(inner: Any) -> None:
    """On some CPUs, bitsandbytes would rewrite the weights for a kernel that rounds to bfloat16 and has no gradient."""
    for module in inner.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
            module.state_dict()  # which puts back weights that are already rewritten


@contextmanager
def blaming_quantisation(inner: Any) -> Iterator[None]:
    """Around the making of a bridge."""
    try:
        yield
    except RuntimeError as error:
        if not getattr(inner, "is_quantized", False) or is_out_of_memory(error):
            raise
        raise ValueError(
            "TransformerLens cannot read its quantised weights, as where queries, keys and values share one matrix, "
            "so use the unquantised checkpoint"
        ) from error
