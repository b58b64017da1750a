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
        self.count += 1
        for name, tensor in state.items():
            self._dtypes[name], value = tensor.dtype, tensor.detach().cpu()
            floating = tensor.is_floating_point()
            self._sums[name] = (
                value.double() + self._sums.get(name, 0) if floating else value.clone()
            )

    def mean(self) -> dict[str, Tensor]:
        return {
            name: (total / self.count).to(self._dtypes[name])
            if total.is_floating_point()
            else total
            for name, total in self._sums.items()
        }


@torch.no_grad()
def estimate_batch_norm(
    network: nn.Module, batches: Iterable[Tensor], device: torch.device
) -> None:
    """The mean of the statistics is not the statistics of the mean. Frozen layers keep theirs."""
    network.to(device).train()
    norms = [one for one in network.modules() if isinstance(one, _BatchNorm) and one.training]
    network.eval()  # Dropout stays off, as it is when features are extracted.
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    for batch in batches if norms else ():
        network(batch.to(device))
    network.eval()
