"""A second device for machines that have none. Its tensors live on the CPU and bear a mark."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("mps", 0)
_CPU = torch.device("cpu")
_READS = {"item", "tolist", "nonzero", "equal", "cpu", "__bool__", "__float__", "__int__"}


def _is_there(value):
    return getattr(value, "_on_second_device", False)


def _destination(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            return DEVICE if _is_there(value) else _CPU
        if isinstance(value, str | torch.device):
            return torch.device(value)
    return None


class SecondDevice(TorchFunctionMode):
    """Refuses what a GPU refuses, and counts the products it does and the waits for it."""

    def __init__(self, *, float64=True):
        super().__init__()
        self.float64, self.products, self.waits = float64, 0, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if func == torch.Tensor.device.__get__:
            return DEVICE if _is_there(args[0]) else _CPU
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        there = any(map(_is_there, tensors))
        if there:
            self._check(name, args, tensors)
        asked = _destination([kwargs.pop("device", None), *(args[1:] if name == "to" else ())])
        asked = _CPU if name == "cpu" else asked
        if asked is not None:
            there = asked.type == DEVICE.type
            args = [_CPU if isinstance(a, str | torch.device) else a for a in args]
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and there != _is_there(args[0]):
            result = result.clone()
        for tensor in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
            if there and isinstance(tensor, torch.Tensor):
                if tensor.dtype == torch.float64 and not self.float64:
                    raise TypeError("The second device has no float64.")
                tensor._on_second_device = True
        return result

    def _check(self, name, args, tensors):
        indexes = name in ("__getitem__", "__setitem__")
        self.products += "matmul" in name
        self.waits += name in _READS or (
            indexes and any(t.dtype == torch.bool for t in tensors[1:])
        )
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the second device cannot become a NumPy array.")
        if name in ("to", "copy_"):
            return
        if indexes and _is_there(args[0]):  # The indices may be on the CPU.
            tensors = [t for t in args[2:] if isinstance(t, torch.Tensor)]
        if any(t.dim() and not _is_there(t) for t in tensors):
            raise RuntimeError(f"{name} got tensors on two devices.")
