"""GPUs in name only: tensors stay on the CPU, but say that they are on CUDA and follow its rules for mixing devices."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_WAITS = {"item", "tolist", "nonzero", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}


def place(tensor):
    return getattr(tensor, "pretended_device", CPU)


def move(module, device):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.pretended_device = torch.device(device)


class PretendGPU(TorchFunctionMode):
    """`waits` counts the times that the CPU would have to wait for a result."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and (attribute := function.__self__.__name__) in ("device", "is_cpu", "is_cuda"):
            device = place(args[0])
            return {"device": device, "is_cpu": device == CPU, "is_cuda": device != CPU}[attribute]
        if name in ("to", "cpu", "type_as"):
            return self._transfer(args[0], *args[1:] or [CPU] * (name == "cpu"), **kwargs)
        if function is torch.autograd.grad:
            return tuple(_tagged(*pair) for pair in zip(function(*args, **kwargs), map(place, args[1]), strict=True))
        device = self._common_device(name, args, kwargs)
        if device != CPU and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        self.waits += device != CPU and name in _WAITS
        if kwargs.get("device") is not None:
            device, kwargs["device"] = torch.device(kwargs["device"]), CPU
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and not hasattr(tensor, "pretended_device"):
                _tagged(tensor, device)
        return result

    def _transfer(self, tensor, *args, **kwargs):
        device, dtype = place(tensor), tensor.dtype
        for given in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(given, Tensor):
                device, dtype = place(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif isinstance(given, str | torch.device):
                device = torch.device(given)
        self.waits += device == CPU != place(tensor)
        return _tagged(tensor.to(dtype, copy=device != place(tensor)), device)

    def _common_device(self, name, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in ("__getitem__", "__setitem__"):  # an index may be on the CPU, and a value anywhere
            if any(place(index) not in (CPU, place(args[0])) for index in tree_leaves(args[1])):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
            return place(args[0])
        if name in ("expand_as", "view_as", "copy_"):
            return place(args[0])
        devices = {place(tensor) for tensor in tensors if tensor.ndim or place(tensor) != CPU}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {devices}")
        return devices.pop() if devices else CPU


def _tagged(tensor, device):
    tensor.pretended_device = device
    return tensor
