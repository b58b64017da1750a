"""What sets some of DomainBed's datasets apart from folders of large images."""

MNIST_DATASETS = ("ColoredMNIST", "RotatedMNIST")
# With the shape of an input.
SMALL_IMAGES = {
    "ColoredMNIST": (2, 28, 28),
    "RotatedMNIST": (1, 28, 28),
    "Debug28": (3, 28, 28),
    "DebugDigits": (1, 28, 28),
}
# In these, the job's seed decides which image lies in which domain.
DEALT_AT_RANDOM = (*MNIST_DATASETS, "Debug28", "Debug224")
