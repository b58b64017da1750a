"""The mean of a network's weights over its training, and batch norm's statistics for that mean."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class RunningMean:
    """The mean of state dicts, on the CPU. Counters keep their last value."""

    def __init__(self) -> None:
        self.count = 0
        self._sums: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def add(self, state: Mapping[str, Tensor]) -> None:
        """Take one more state dict into the mean."""
        for name, tensor in state.items():
            self._dtypes[name] = tensor.dtype
            value = tensor.detach().cpu()
            if not tensor.is_floating_point():
                self._sums[name] = value.clone()
            elif name in self._sums:
                self._sums[name] = value.double() + self._sums[name]
            else:
                # Training may add a tensor late. Its first value stands for the earlier ones.
                self._sums[name] = value.double() * (self.count + 1)
        self.count += 1

    def mean(self) -> dict[str, Tensor]:
        """Give the mean so far, with each tensor in its own type."""
        means = {}
        for name, total in self._sums.items():
            if total.is_floating_point():
                means[name] = (total / self.count).to(self._dtypes[name])
            else:
                means[name] = total
        return means


@torch.no_grad()
def estimate_batch_norm(
    network: nn.Module, batches: Iterable[Tensor], device: torch.device
) -> None:
    """Estimate batch norm's statistics anew from these batches. Frozen layers keep theirs.

    Averaged weights need this, since the mean of the statistics is not the statistics of the mean.
    """
    network.to(device).train()
    norms = []
    for module in network.modules():
        if isinstance(module, _BatchNorm) and module.training:
            norms.append(module)
    network.eval()  # Dropout stays off, as it is when features are extracted.
    if not norms:
        return
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # Every batch then counts equally.
        norm.training = True
    for batch in batches:
        network(batch.to(device))
    network.eval()
