"""GPUs in name only: tensors stay on the CPU, but say that they are on CUDA or MPS, and follow those devices' rules.

A tensor's storage carries its device, so views and parameters keep it. `PretendGPU` answers what Python asks about
devices, and `_Rules` checks each of torch's own operations, also those inside others and on the way back.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from accelerate import hooks
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import PreTrainedModel

aten = torch.ops.aten
CPU = torch.device("cpu")
ANY = torch.device("meta")  # of what the way back makes from nothing, whose device cannot be seen
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_JOINING = {aten.cat.default, aten.stack.default}  # which take no number from the CPU
_WAITING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def place(tensor):
    return CPU if tensor.is_mkldnn else getattr(_storage(tensor), "pretended_device", CPU)


def _put(tensor, device):
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    _storage(tensor).pretended_device = device
    return tensor


def _is_gpu(device):
    return device.type in ("cuda", "mps")


def _device(given):
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    return torch.device(device.type, device.index or 0) if _is_gpu(device) else device


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Rules(TorchDispatchMode):
    """`default` is the device of a tensor that is made from no other."""

    default, waits = CPU, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [*_tensors((*args, *kwargs.values()))]
        device = self._common_device(operation, args, given)
        if _is_gpu(device):
            if kwargs.get("generator") is not None:
                raise RuntimeError(f"Expected a '{device.type}' device type for generator but found 'cpu'")
            if operation.namespace == "mkldnn":
                raise NotImplementedError(f"Could not run {operation} on {device}")
            self.waits += operation in _WAITING
        if operation is aten.histc.default:  # of whole numbers, which only CUDA counts
            args = (args[0].float(), *args[1:])
        result, known = operation(*args, **kwargs), [_storage(tensor) for tensor in given if not tensor.is_mkldnn]
        for tensor in _tensors([result]):
            if not tensor.is_mkldnn and _storage(tensor) not in known:
                _put(tensor, device)
        return result

    def _common_device(self, operation, args, given):
        if operation in _INDEXING:
            own = place(args[0])
            if own != ANY and any(place(index) not in (CPU, own, ANY) for index in _tensors(args[1])):
                raise RuntimeError(f"indices should be either on cpu or on the device of the indexed tensor ({own})")
            given = [args[0], *_tensors(args[2:3])]
        elif operation is aten.copy_.default:
            given = given[:1]
        places = [(place(tensor), tensor.ndim) for tensor in given]
        devices = {device for device, ndim in places if ndim or device != CPU or operation in _JOINING}
        if len(devices - {ANY}) > 1:
            raise RuntimeError(f"Expected all tensors of {operation} to be on the same device, but found {devices}")
        return next(iter(devices - {ANY} or devices), CPU if places and self.default != ANY else self.default)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device):
        ctx.home = place(tensor)
        return _put(tensor.clone(), device)

    @staticmethod
    def backward(ctx, gradient):
        return _put(gradient.clone(), ctx.home), None


class PretendGPU(TorchFunctionMode):
    """Inside, `mechuq.load` takes "cuda", "mps", and "auto" for two GPUs."""

    def __enter__(self):
        self._rules, self._stack = _Rules(), ExitStack()
        answers = {
            "mem_get_info": lambda device=None: (2**30, 2**30),
            "memory_stats": lambda device=None: {},
            "get_device_capability": lambda device=None: (8, 0),
            "synchronize": lambda device=None: torch.zeros(1, device="cuda").item(),
        }
        on_mps = patch.object(torch.mps, "synchronize", answers["synchronize"])
        for context in (patch.multiple(torch.cuda, **answers), on_mps, _loading(), self._rules):
            self._stack.enter_context(context)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stack.close()

    @property
    def waits(self):
        """How often the CPU would have had to wait for a result."""
        return self._rules.waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cpu", "is_cuda", "is_mps") and _is_gpu(device := place(args[0])):
                return device if attribute == "device" else attribute == f"is_{device.type}"
            return function(*args)
        if name in ("to", "cpu", "type_as"):
            return self._transfer(*args, *[CPU] * (name == "cpu"), **kwargs)
        if name in ("numpy", "__array__", "tolist") and _is_gpu(place(args[0])):
            if name != "tolist":
                raise TypeError(f"can't convert {place(args[0])} device type tensor to numpy")
            self._rules.waits += 1
        if name in ("grad", "backward"):
            gradients = self._call(ANY, function, args, kwargs)
            for gradient, source in zip(gradients, _tensors(args[1:2]), strict=True) if gradients else ():
                if gradient is not None and place(gradient) == ANY:
                    _put(gradient, place(source))
            return gradients
        if kwargs.get("device") is None or name == "device" or (asked := _device(kwargs["device"])).type == "meta":
            return self._call(next(filter(_is_gpu, map(place, _tensors(args[:1]))), CPU), function, args, kwargs)
        made = self._call(asked, function, args, kwargs | {"device": CPU})
        if not isinstance(made, Tensor) or place(made) == asked:
            return made
        return _Transfer.apply(made, asked) if any(made is given for given in args) else _put(made, asked)

    def _call(self, default, function, args, kwargs):
        before, self._rules.default = self._rules.default, default
        try:
            return function(*args, **kwargs)
        finally:
            self._rules.default = before

    def _transfer(self, tensor, *args, non_blocking=False, copy=False, **kwargs):
        home = device = place(tensor)
        dtype = tensor.dtype
        for given in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(given, Tensor):
                device, dtype = place(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, str | torch.device) or type(given) is int:
                device = _device(given)
        if device in (home, ANY):
            return tensor.to(dtype, copy=copy)
        if non_blocking and device.type != "cuda":
            raise RuntimeError(f"A copy to {device} that does not block may be read too early, or from freed memory.")
        self._rules.waits += device == CPU
        if dtype == torch.float64:  # which the tensor's own device may lack
            return _Transfer.apply(tensor, device).to(dtype)
        return _Transfer.apply(tensor.to(dtype), device)


@contextmanager
def _loading():
    read = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls, *args, device_map=None, **options):
        with _pop_mode_temporarily(), _disable_current_modes():
            loaded = read(cls, *args, **options)
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            for weight in model.parameters():
                weight.data = weight.data.clone()  # those of one file share a storage
        if device_map == "auto":
            _spread(model)
        else:
            _move(model, device_map or CPU)
        return loaded

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield


def _move(module, device):
    for tensor in (*module.parameters(), *module.buffers()):
        _put(tensor, _device(device))


def _spread(model):
    """As accelerate does: half of the layers on each GPU, a tied unembedding with the embedding, and its hooks."""
    names = {module: name for name, module in model.named_modules()}
    places, gpu = {}, 0
    for part in model.get_decoder().children():
        if isinstance(part, nn.ModuleList):
            places, gpu = places | {names[layer]: 2 * index // len(part) for index, layer in enumerate(part)}, 1
        else:
            places[names[part]] = gpu
    head = model.get_output_embeddings()
    places[names[head]] = int(head.weight is not model.get_input_embeddings().weight)
    for name, gpu in places.items():
        _move(model.get_submodule(name), gpu)
    with patch.object(hooks.AlignDevicesHook, "init_hook", lambda self, module: module):  # which moves the weights
        hooks.attach_align_device_hook_on_blocks(
            model,
            execution_device={name: _device(gpu) for name, gpu in (places | {"": 0}).items()},
            offload=dict.fromkeys(places, False),
            skip_keys=model._skip_keys_device_placement,
        )
    model.hf_device_map = places
