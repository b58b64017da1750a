"""Finding, in any algorithm, the network and the linear layer that its `predict` really uses."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer


class ModuleCall(NamedTuple):
    """One call of a module, with its first input."""

    module: nn.Module
    input: Any
    output: Any


class Trace(NamedTuple):
    """One call of `predict`, with its modules' calls in the order in which they returned."""

    inputs: Tensor
    calls: list[ModuleCall]
    logits: Any


@torch.no_grad()
def trace_predict(algorithm: Any, input_shape: Sequence[int]) -> Trace:
    """Call `predict` in eval mode, on a few random inputs that are the same each time."""
    algorithm.eval()
    inputs = torch.randn(4, *input_shape, generator=torch.Generator().manual_seed(0))
    calls: list[ModuleCall] = []

    def note(module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        calls.append(ModuleCall(module, given[0] if given else None, output))

    with ExitStack() as hooks:
        for module in algorithm.modules():
            hooks.callback(module.register_forward_hook(note).remove)
        return Trace(inputs, calls, algorithm.predict(inputs))


class UpToTheHead(nn.Module):
    """All that `predict` does before its last layer, where no one module does it."""

    def __init__(self, algorithm: Any, head: nn.Module) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.head = head

    def train(self, mode: bool = True) -> "UpToTheHead":
        for module in self.algorithm.children():  # An algorithm's own `train` may take no mode.
            module.train(mode)
        self.algorithm.training = mode
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        given: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, values: given.append(values[0])):
            self.algorithm.predict(inputs)
        return given[-1]


def are_close(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-6, equal_nan=True)


def _refusal(algorithm: Any, reason: str) -> UserError:
    return UserError(
        f"Heads cannot be fitted on {type(algorithm).__name__}: {reason}, so it is not a linear "
        "layer on one network's features."
    )


def _last_layer(algorithm: Any, trace: Trace) -> ModuleCall:
    """Give the call of the linear layer whose output `predict` returned."""
    for call in reversed(trace.calls):
        if isinstance(call.module, nn.Linear) and call.output is trace.logits:
            return call
    raise _refusal(
        algorithm, "its prediction does not end in a torch.nn.Linear that its checkpoint holds"
    )


def _network_before(algorithm: Any, trace: Trace, head: ModuleCall) -> nn.Module:
    """Give a module that maps the inputs to what the last layer got."""
    whole = []
    for call in trace.calls:
        if call.input is trace.inputs and call.output is head.input:
            whole.append(call.module)
    # DomainBed's featurizers state their width, and can be exported. Else take the outermost.
    featurizers = [module for module in whole if hasattr(module, "n_outputs")]
    likeliest = featurizers[:1] or whole[-1:]
    # `predict` may have changed a module's output in place, so each must give it once more.
    for network in (*likeliest, UpToTheHead(algorithm, head.module)):
        if are_close(network(trace.inputs), head.input):
            return network
    raise _refusal(algorithm, "its prediction changes from call to call")


def _as_layer(linear: Any) -> Layer:
    bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias
    return Layer(linear.weight.detach().float().numpy(), bias.detach().float().numpy())


@torch.no_grad()
def network_and_head(algorithm: Any, input_shape: Sequence[int]) -> tuple[nn.Module, Layer]:
    """Cut `predict` into a network and a linear layer, or refuse an algorithm that is not so."""
    trace = trace_predict(algorithm, input_shape)
    head = _last_layer(algorithm, trace)
    network = _network_before(algorithm, trace, head)
    first_alone = trace.inputs.clone()
    first_alone[1:] = torch.nan
    if not are_close(network(first_alone)[0], head.input[0]):
        raise _refusal(algorithm, "its prediction for one input depends on the rest of the batch")
    return network, _as_layer(head.module)
