"""What sets some of DomainBed's datasets apart from folders of large images."""

MNIST_DATASETS = ("ColoredMNIST", "RotatedMNIST")
SMALL_IMAGES = (*MNIST_DATASETS, "Debug28", "DebugDigits")
# In these, the job's seed decides which image lies in which domain.
DEALT_AT_RANDOM = (*MNIST_DATASETS, "Debug28", "Debug224")
