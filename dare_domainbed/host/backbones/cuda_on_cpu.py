"""Running code that names a GPU on a machine that may have none."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _is_cuda(value: Any) -> bool:
    """A bare number is a GPU's."""
    named = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return named or type(value) is int


class CudaOnCpu(TorchFunctionMode):
    """Inside this context, what would be made on a GPU, or sent to one, is on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "cuda":
            return args[0]
        if name in ("to", "_parse_to"):  # The latter reads the arguments of a module's `to`.
            args = ["cpu" if _is_cuda(one) else one for one in args]
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)
