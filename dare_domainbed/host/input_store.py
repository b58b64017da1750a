"""The most recent training inputs of one domain, in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor


def _kept_type(inputs: Tensor) -> torch.dtype:
    return torch.float16 if inputs.ndim == 4 and inputs.is_floating_point() else inputs.dtype


class InputStore:
    """A ring buffer on the CPU. Images are kept in float16, which is finer than their 8 bits."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.seen = 0
        self._inputs = self._labels = torch.empty(0)
        self._dtype = torch.float32

    @staticmethod
    def bytes_per_input(inputs: Tensor) -> int:
        return inputs[0].numel() * _kept_type(inputs).itemsize

    def __len__(self) -> int:
        return min(self.seen, self.capacity)

    def add(self, inputs: Tensor, labels: Tensor) -> None:
        if not self.seen:
            self._dtype = inputs.dtype
            # The pages of an empty tensor take no memory until they are written.
            self._inputs = torch.empty(self.capacity, *inputs.shape[1:], dtype=_kept_type(inputs))
            self._labels = torch.empty(self.capacity, dtype=torch.long)
        inputs, labels = inputs.detach()[-self.capacity :], labels[-self.capacity :]
        slots = torch.arange(self.seen, self.seen + len(inputs)) % self.capacity
        self._inputs[slots] = inputs.to(self._inputs.dtype).cpu()
        self._labels[slots] = labels.cpu().long()
        self.seen += len(inputs)

    def labels(self) -> Tensor:
        return self._labels[: len(self)]

    def batches(self, size: int, device: torch.device) -> Iterator[Tensor]:
        for batch in self._inputs[: len(self)].split(size):
            yield batch.to(device).to(self._dtype, copy=True)
