"""Finding, in any algorithm, the network and the linear layer that its `predict` really uses."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer

Call = tuple[nn.Module, Any, Any]


def _calls(algorithm: Any, inputs: Tensor) -> tuple[list[Call], Any]:
    """Give each module's first input and its output, in order of return; and the logits."""
    calls: list[Call] = []

    def note(module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        calls.append((module, given[0] if given else None, output))

    with ExitStack() as hooks:
        for module in algorithm.modules():
            hooks.callback(module.register_forward_hook(note).remove)
        return calls, algorithm.predict(inputs)


class _UpToTheHead(nn.Module):
    """All that `predict` does before its last layer, where no one module does it."""

    def __init__(self, algorithm: Any, head: nn.Linear) -> None:
        super().__init__()
        self.algorithm, self.head = algorithm, head

    def train(self, mode: bool = True) -> "_UpToTheHead":
        for module in self.algorithm.children():  # An algorithm's own `train` may take no mode.
            module.train(mode)
        self.algorithm.training = mode
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        given: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, values: given.append(values[0])):
            self.algorithm.predict(inputs)
        return given[-1]


def _same(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-6, equal_nan=True)


def _refusal(algorithm: Any, reason: str) -> UserError:
    return UserError(
        f"Heads cannot be fitted on {type(algorithm).__name__}: {reason}, so it is not a linear "
        "layer on one network's features."
    )


@torch.no_grad()
def network_and_head(algorithm: Any, input_shape: Sequence[int]) -> tuple[nn.Module, Layer]:
    algorithm.eval()
    inputs = torch.randn(4, *input_shape, generator=torch.Generator().manual_seed(0))
    calls, logits = _calls(algorithm, inputs)
    lasts = [(m, given) for m, given, out in calls if isinstance(m, nn.Linear) and out is logits]
    if not lasts:
        raise _refusal(algorithm, "its prediction does not end in a torch.nn.Linear")
    head, features = lasts[-1]
    bias = torch.zeros(head.out_features) if head.bias is None else head.bias
    layer = Layer(head.weight.detach().float().numpy(), bias.detach().float().numpy())
    whole = [module for module, given, out in calls if given is inputs and out is features]
    # DomainBed's featurizers state their width, and can be exported. `predict` may have changed
    # a module's output in place, so each must give the head's input once more.
    whole = [*(one for one in whole if hasattr(one, "n_outputs")), *reversed(whole)]
    for network in (*whole[:1], _UpToTheHead(algorithm, head)):
        if _same(network(inputs), features):
            break
    else:
        raise _refusal(algorithm, "its prediction changes from call to call")
    inputs[1:] = torch.nan
    if not _same(network(inputs)[0], features[0]):
        raise _refusal(algorithm, "its prediction for one input depends on the rest of the batch")
    return network, layer
