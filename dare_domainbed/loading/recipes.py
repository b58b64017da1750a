"""What a torchvision transform does, for the transforms that the fast loader can reproduce."""

from dataclasses import dataclass
from typing import Any

from torchvision import transforms

Range = tuple[float, float]

# Images are held at the size that DomainBed's crops need. A smaller crop would come out blurred.
_LEAST_AREA = 0.7
_WIDEST_RATIO = 4 / 3


class UnknownData(Exception):
    """The fast loader cannot reproduce this dataset or transform. The message says why."""


@dataclass(frozen=True)
class Crop:
    """The ranges of a random crop: its share of the area, and its width over its height."""

    area: Range
    ratio: Range


@dataclass(frozen=True)
class Jitter:
    """The range of each change of colour, or None where there is no change."""

    brightness: Range | None
    contrast: Range | None
    saturation: Range | None
    hue: Range | None


@dataclass(frozen=True)
class Output:
    """The size of the network's inputs, and how their channels are normalized."""

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Recipe:
    """The steps from a picture to an input, in their order. Without a crop, it is resized whole."""

    output: Output
    crop: Crop | None = None
    flip_chance: float = 0.0
    jitter: Jitter | None = None
    grey_chance: float = 0.0


def _take(steps: list[Any], kind: type) -> Any:
    """Remove and give the first step, if it is of this very class. A subclass may do anything."""
    if steps and type(steps[0]) is kind:
        return steps.pop(0)
    return None


def _size_of(resize: Any) -> tuple[int, int]:
    """Give the height and width that a resizing step makes."""
    if resize.interpolation != transforms.InterpolationMode.BILINEAR:
        raise UnknownData("its resizing is not bilinear")
    if isinstance(resize.size, int) or len(resize.size) != 2:
        raise UnknownData("its resizing keeps each image's proportions")
    height, width = resize.size
    return int(height), int(width)


def _crop_of(step: Any) -> Crop:
    """Give the ranges of a `RandomResizedCrop`."""
    narrowest, widest = step.ratio
    if step.scale[0] < _LEAST_AREA or narrowest < 1 / _WIDEST_RATIO or widest > _WIDEST_RATIO:
        raise UnknownData("its crops can be smaller than DomainBed's")
    return Crop(tuple(step.scale), (narrowest, widest))


def recipe_of(transform: Any) -> Recipe:
    """Describe a transform, or raise `UnknownData`."""
    if type(transform) is not transforms.Compose:
        raise UnknownData(f"its transform is a {type(transform).__name__}")
    steps = list(transform.transforms)
    crop = _take(steps, transforms.RandomResizedCrop)
    resize = crop or _take(steps, transforms.Resize)
    flip = _take(steps, transforms.RandomHorizontalFlip)
    colours = _take(steps, transforms.ColorJitter)
    grey = _take(steps, transforms.RandomGrayscale)
    to_tensor = _take(steps, transforms.ToTensor)
    normalize = _take(steps, transforms.Normalize)
    if steps or not (resize and to_tensor and normalize):
        names = ", ".join(type(step).__name__ for step in transform.transforms)
        raise UnknownData(f"its transform has the steps {names}")

    height, width = _size_of(resize)
    mean = tuple(map(float, normalize.mean))
    std = tuple(map(float, normalize.std))
    jitter = None
    if colours:
        jitter = Jitter(colours.brightness, colours.contrast, colours.saturation, colours.hue)
    return Recipe(
        output=Output(height, width, mean, std),
        crop=_crop_of(crop) if crop else None,
        flip_chance=flip.p if flip else 0.0,
        jitter=jitter,
        grey_chance=grey.p if grey else 0.0,
    )
