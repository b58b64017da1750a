"""What a feed is told about a dataset, and what it is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from dare_domainbed.loading.recipes import Recipe

# Turns an image that has just been opened into RGB.
Reader = Callable[[Image.Image], Image.Image]


def bare_rgb(image: Image.Image) -> Image.Image:
    """Read as torchvision's `ImageFolder` does, which ignores EXIF tags and transparency."""
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True)
class ImageFiles:
    """One domain's images, and how each becomes an input."""

    samples: Sequence[tuple[str, int]]
    """Each row's path and label."""
    reader: Reader
    recipe: Recipe


@dataclass(frozen=True)
class DomainRows:
    """Some rows of one of a feed's domains, such as a split."""

    domain: int
    numbers: Sequence[int]


class Wanted(NamedTuple):
    """One input of a batch. Its pixels depend on these three alone."""

    domain: int
    row: int
    seed: str
