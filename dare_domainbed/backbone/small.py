"""The network for the rotated digits."""

from torch import Tensor, nn


class DigitsNetwork(nn.Module):
    """For 28 x 28 images, at under a hundredth of the cost of DomainBed's MNIST network."""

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
