"""Loading a checkpoint into a new algorithm, with what the old one added to itself in training."""

import copy
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from dare_domainbed.host.backbones.unsaved_state import Attribute

StateDict = Mapping[str, Tensor]


def _first_absent(algorithm: nn.Module, key: str) -> tuple[Attribute, str]:
    """Split a tensor's key at the first name that is not a module of `algorithm`."""
    names = key.split(".")
    module = algorithm
    depth = 0
    while isinstance(getattr(module, names[depth], None), nn.Module) and depth + 1 < len(names):
        module = getattr(module, names[depth])
        depth += 1
    return Attribute(".".join(names[:depth]), names[depth]), ".".join(names[depth + 1 :])


def _shapes(state: StateDict) -> dict[str, torch.Size]:
    return {key: getattr(tensor, "shape", torch.Size()) for key, tensor in state.items()}


def _module_like(algorithm: nn.Module, state: StateDict) -> nn.Module | None:
    """Copy the module of `algorithm` that has these tensors, in torch's `AveragedModel` if due."""
    if "n_averaged" in state:
        inner = {key.removeprefix("module."): state[key] for key in state if key != "n_averaged"}
        averaged = _module_like(algorithm, inner)
        return None if averaged is None else AveragedModel(averaged)
    shapes = _shapes(state)
    for module in algorithm.modules():
        if _shapes(module.state_dict()) == shapes:
            return copy.deepcopy(module)
    return None


def restore(algorithm: nn.Module, state: StateDict) -> list[Attribute]:
    """Load `state`, and give the attributes that had to be added to `algorithm` to hold it.

    A module that training made is taken for a copy of one that has the same tensors. One that is
    like no other is left out.
    """
    for key, _ in list(algorithm.named_buffers()):
        if key in state:  # A buffer may grow in training, as GroupDRO's does.
            _first_absent(algorithm, key)[0].set(algorithm, state[key].clone())
    built = algorithm.state_dict().keys()
    absent: dict[Attribute, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state.items():
        if key not in built:
            attribute, rest = _first_absent(algorithm, key)
            absent[attribute][rest] = tensor
    added = []
    for attribute, tensors in absent.items():
        if "" in tensors:
            value: nn.Module | Tensor | None = nn.Parameter(tensors[""], requires_grad=False)
        else:
            value = _module_like(algorithm, tensors)
        if value is not None:
            attribute.set(algorithm, value)
            added.append(attribute)
    missing = algorithm.load_state_dict(state, strict=False).missing_keys
    if missing:
        raise LookupError(f"it lacks {missing[0]}")
    return added
