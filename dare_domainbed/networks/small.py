"""Networks for 28 x 28 images."""

from itertools import pairwise

from torch import Tensor, nn


class DigitsNetwork(nn.Module):
    """For the rotated digits, at under a hundredth of the cost of DomainBed's MNIST network."""

    n_outputs = 128

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(channels, 16, 5, stride=2, padding=2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, self.n_outputs),
            nn.ReLU(),
        )
        self.activation: nn.Module = nn.Identity()  # DomainBed's URM replaces this.

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(self.network(images))


class MnistNetwork(nn.Module):
    """Takes the weights of DomainBed's MNIST network, so that an export needs no DomainBed."""

    n_outputs = 128

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        widths = channels, 64, 128, 128, self.n_outputs
        for depth, (before, after) in enumerate(pairwise(widths)):
            stride = 2 if depth == 1 else 1
            self.add_module(f"conv{depth + 1}", nn.Conv2d(before, after, 3, stride, padding=1))
            self.add_module(f"relu{depth}", nn.ReLU())
            self.add_module(f"bn{depth}", nn.GroupNorm(8, after))

    def forward(self, images: Tensor) -> Tensor:
        for layer in self.children():
            images = layer(images)
        return images.mean((2, 3))
