"""Running code that names a GPU on a machine that may have none."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _is_cuda(value: Any) -> bool:
    """Say whether an argument names a GPU, as a bare number does."""
    if isinstance(value, str | torch.device):
        return str(value).partition(":")[0] == "cuda"
    return type(value) is int


class CudaOnCpu(TorchFunctionMode):
    """Inside this context, what would be made on a GPU, or sent to one, is on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name == "cuda":
            return args[0]
        if name in ("to", "_parse_to"):  # The latter reads the arguments of a module's `to`.
            args = ["cpu" if _is_cuda(argument) else argument for argument in args]
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)
