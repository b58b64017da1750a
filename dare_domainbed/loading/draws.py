"""An image's random choices, with the distributions of torchvision's transforms.

Each image has a generator of its own. So its choices depend on nothing but its seed: not on the
worker that makes them, nor on the images before it, nor on any global random state.
"""

import math
from random import Random
from typing import NamedTuple

from dare_domainbed.loading.recipes import Crop, Jitter, Recipe

_CROP_TRIES = 10  # As in torchvision, which then takes the middle of the image.
COLOUR_STEPS = ("brightness", "contrast", "saturation", "hue")


class Box(NamedTuple):
    """A part of an image, in the pixels of its file."""

    top: int
    left: int
    height: int
    width: int


class Augmentation(NamedTuple):
    """All that chance decides about one input."""

    box: Box | None
    flip: bool
    colours: list[tuple[str, float]]
    """The changes of colour in their order, each with its factor."""
    grey: bool


def middle_box(crop: Crop, height: int, width: int) -> Box:
    """Give the largest box of an allowed shape, in the middle of the image."""
    narrowest, widest = crop.ratio
    box_height = min(height, round(width / narrowest))
    box_width = min(width, round(height * widest))
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


def _draw_box(crop: Crop, height: int, width: int, generator: Random) -> Box:
    """Draw an area and a shape until they fit in the image, and then a place for them."""
    log_ratios = math.log(crop.ratio[0]), math.log(crop.ratio[1])
    for _ in range(_CROP_TRIES):
        area = height * width * generator.uniform(*crop.area)
        ratio = math.exp(generator.uniform(*log_ratios))
        box_width = round(math.sqrt(area * ratio))
        box_height = round(math.sqrt(area / ratio))
        if 0 < box_width <= width and 0 < box_height <= height:
            top = generator.randint(0, height - box_height)
            left = generator.randint(0, width - box_width)
            return Box(top, left, box_height, box_width)
    return middle_box(crop, height, width)


def _draw_colours(jitter: Jitter, generator: Random) -> list[tuple[str, float]]:
    """Draw a factor for each change of colour, and their order."""
    colours = []
    for name in COLOUR_STEPS:
        limits = getattr(jitter, name)
        if limits is not None:
            colours.append((name, generator.uniform(*limits)))
    generator.shuffle(colours)
    return colours


def draw_augmentation(recipe: Recipe, height: int, width: int, seed: str) -> Augmentation:
    """Make the choices for an image whose file has this size."""
    generator = Random(seed)
    return Augmentation(
        box=_draw_box(recipe.crop, height, width, generator) if recipe.crop else None,
        flip=generator.random() < recipe.flip_chance,
        colours=_draw_colours(recipe.jitter, generator) if recipe.jitter else [],
        grey=generator.random() < recipe.grey_chance,
    )
