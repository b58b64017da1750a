"""Reading an image's file, at the size that its recipe needs.

Pillow decodes every file, and the dataset's own reader makes it RGB. So grey, CMYK, transparent,
rotated and truncated files come out as they do with the stock loader.
"""

import cv2
import numpy as np
from PIL import Image

from dare_domainbed.data.images import is_plain
from dare_domainbed.loading.draws import middle_box
from dare_domainbed.loading.inputs import Reader, bare_rgb
from dare_domainbed.loading.pixels import Decoded, ImageSide, smoothed, triangle_variance
from dare_domainbed.loading.recipes import Crop, Output, Recipe

# These count the decoded pixels for each pixel of the output, along a side of the largest crop.
# With about 2, a sharp photo stays within 1.5 levels of a crop from the whole file.
_LEAST_ON_A_SIDE = 1.75
_AFTER_SHRINKING = 2.25
_MOST_UNSHRUNK = 2.75  # Below this, shrinking would cost sharpness and save little memory.
_COUNTED_SMOOTHING = 0.7  # Cubic sampling sharpens, which undoes the rest.

# A JPEG can be decoded straight to a fraction of its size. That averages squares of pixels, which
# lets more noise through the larger they are. So each factor has its own least count, on average
# over the two sides.
_JPEG_FACTORS = {8: 4.0, 4: 2.15, 2: 2.0}
# The squares' variance is nearly 1/12. Crops are nearest to stock's when a part of it is counted.
_JPEG_BLUR = 0.03


def _oversampling(size: tuple[int, int], crop: Crop, output: Output) -> tuple[float, float]:
    """Give the largest crop's pixels for each pixel of the output, down and across."""
    width, height = size
    largest = middle_box(crop, height, width)
    return largest.height / output.height, largest.width / output.width


def _jpeg_factor(size: tuple[int, int], crop: Crop, output: Output) -> int:
    """Give the largest factor by which the decoder may shrink an image of this size."""
    down, across = _oversampling(size, crop, output)
    for factor, least_on_average in _JPEG_FACTORS.items():
        enough_in_all = down * across >= (factor * least_on_average) ** 2
        if enough_in_all and min(down, across) >= factor * _LEAST_ON_A_SIDE:
            return factor
    return 1


def _read_for_crops(path: str, reader: Reader, crop: Crop, output: Output) -> Decoded:
    """Decode a file: a large JPEG to a fraction of its size, and any other whole."""
    with Image.open(path) as image:
        width, height = image.size
        factor = _jpeg_factor(image.size, crop, output)
        # A fraction's last row and column overhang the picture, and a turn would put them first.
        if factor > 1 and (reader is bare_rgb or is_plain(path)):
            image.draft(None, (width // factor, height // factor))
        is_fraction = image.size != (width, height)
        pixels = np.asarray(reader(image))
    if is_fraction:
        down = ImageSide(height, zoom=1 / factor, blur=_JPEG_BLUR)
        across = ImageSide(width, zoom=1 / factor, blur=_JPEG_BLUR)
        return Decoded(pixels, down, across)
    return Decoded(pixels, ImageSide(pixels.shape[0]), ImageSide(pixels.shape[1]))


def _shrunk_length(length: int, oversampling: float) -> int:
    """Give the number of pixels to keep, of those along one side."""
    if oversampling <= _MOST_UNSHRUNK:
        return length
    return round(length * _AFTER_SHRINKING / oversampling)


def _shrunk_side(side: ImageSide, step: float) -> ImageSide:
    """Describe a side after it has been smoothed, and sampled at this step."""
    if step == 1:
        return side
    # Variances of filters add. `smoothed` applies the step's triangle, less the triangle of one
    # pixel that it leaves to the sampling.
    in_old_pixels = triangle_variance(step) - triangle_variance(1)
    in_new_pixels = in_old_pixels / step**2
    return ImageSide(side.length, zoom=side.zoom / step, blur=_COUNTED_SMOOTHING * in_new_pixels)


def _shrunk(image: Decoded, crop: Crop, output: Output) -> Decoded:
    """Drop the pixels that no crop needs."""
    height, width, _ = image.pixels.shape
    down, across = _oversampling((width, height), crop, output)
    new_height = _shrunk_length(height, down)
    new_width = _shrunk_length(width, across)
    if (new_height, new_width) == (height, width):
        return image
    step_down = height / new_height
    step_across = width / new_width
    pixels = cv2.resize(
        smoothed(image, step_down, step_across),
        (new_width, new_height),
        interpolation=cv2.INTER_CUBIC,
    )
    return Decoded(
        pixels, _shrunk_side(image.down, step_down), _shrunk_side(image.across, step_across)
    )


def decode(path: str, reader: Reader, recipe: Recipe) -> Decoded:
    """Give the pixels from which every input of this image is made, whether it is held or not."""
    output = recipe.output
    if recipe.crop:
        return _shrunk(_read_for_crops(path, reader, recipe.crop, output), recipe.crop, output)
    with Image.open(path) as image:  # These are torchvision's own calls, so the bytes are equal.
        resized = reader(image).resize((output.width, output.height), Image.Resampling.BILINEAR)
        return Decoded(np.asarray(resized), ImageSide(output.height), ImageSide(output.width))
