"""The datasets that are no folders of large images: DomainBed's of digits and of noise, and ours.

Ours, DebugDigits, is scikit-learn's digits as four rotated domains. No image is in two of them.
"""

import numpy as np

ANGLES = (0, 15, 30, 45)
DOMAIN_NAMES = tuple(str(angle) for angle in ANGLES)
N_CLASSES = 10
N_STEPS = 301
CHECKPOINT_FREQ = 100
INPUT_SHAPE = (1, 28, 28)

MNIST_DATASETS = ("ColoredMNIST", "RotatedMNIST")
# With the shape of an input.
SMALL_IMAGES = {
    "ColoredMNIST": (2, 28, 28),
    "RotatedMNIST": (1, 28, 28),
    "Debug28": (3, 28, 28),
    "DebugDigits": INPUT_SHAPE,
}
# In these, the job's seed decides which image lies in which domain.
DEALT_AT_RANDOM = (*MNIST_DATASETS, "Debug28", "Debug224")


def rotated_digits() -> list[tuple[np.ndarray, np.ndarray]]:
    """Give each domain's (n, 1, 28, 28) images and labels: the same in every process."""
    # Imported here, since the leaderboard wants only the names above.
    from scipy import ndimage
    from sklearn.datasets import load_digits

    digits = load_digits()
    enlarged = ndimage.zoom(digits.images / 16, (1, 2.5, 2.5), order=1)
    padded = np.pad(enlarged, ((0, 0), (4, 4), (4, 4)))
    order = np.random.RandomState(0).permutation(len(padded))
    domains = []
    for first, angle in enumerate(ANGLES):
        rows = order[first :: len(ANGLES)]
        images = ndimage.rotate(padded[rows], angle, axes=(1, 2), reshape=False, order=1)
        domains.append((images.astype(np.float32)[:, None], digits.target[rows].astype(np.int64)))
    return domains
