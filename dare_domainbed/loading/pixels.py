"""Cropping, flipping and recolouring with OpenCV, to the pixels that Pillow would give.

Every array here is bytes, of the shape (height, width, 3). No function changes its argument.
"""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from dare_domainbed.loading.draws import Augmentation, Box
from dare_domainbed.loading.recipes import Output

# Pillow rounds a blend down. OpenCV rounds to the nearest level, so this is added first.
_ROUND_DOWN = -0.499
# Smoothing of less variance, in squared pixels, would move hardly any level.
_LEAST_VARIANCE = 0.01
_BILINEAR = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class ImageSide(NamedTuple):
    """How one side of a decoded image relates to its file."""

    length: int
    """The file's own number of pixels, from which crops are drawn."""
    zoom: float = 1.0
    """The decoded pixels for each of the file's."""
    blur: float = 0.0
    """The variance of the smoothing that shrinking has already applied, in squared pixels."""


class Decoded(NamedTuple):
    """An image's pixels, which may be fewer than its file's."""

    pixels: np.ndarray
    down: ImageSide
    across: ImageSide


def triangle_variance(half_width: float) -> float:
    """Give the variance of the filter with which Pillow shrinks by this factor."""
    return half_width**2 / 6


@cache
def _triangle(half_width: int, n_taps: int) -> np.ndarray:
    """Give the taps that, followed by bilinear sampling, make a triangle of this half width."""
    distances = np.abs(np.arange(n_taps) - n_taps // 2)
    return (np.maximum(half_width - distances, 0) / half_width**2).astype(np.float32)


def _smoothing_taps(step: float, blur: float) -> np.ndarray:
    """Give the filter to apply before sampling every `step` pixels, where `blur` is there already.

    Pillow averages under a triangle whose half width is the step. For a whole step, the taps give
    exactly that. Otherwise they mix the two nearest triangles, to the right variance.
    """
    variance = triangle_variance(step) - blur
    if variance < triangle_variance(1) + _LEAST_VARIANCE:
        return _triangle(1, 1)
    narrow = math.floor(math.sqrt(6 * variance))
    low = triangle_variance(narrow)
    share = (variance - low) / (triangle_variance(narrow + 1) - low)
    n_taps = 2 * narrow + 1
    return (1 - share) * _triangle(narrow, n_taps) + share * _triangle(narrow + 1, n_taps)


def smoothed(image: Decoded, step_down: float, step_across: float) -> np.ndarray:
    """Remove the detail that bilinear sampling at these steps would turn into noise."""
    down = _smoothing_taps(step_down, image.down.blur)
    across = _smoothing_taps(step_across, image.across.blur)
    if len(down) == len(across) == 1:
        return image.pixels
    return cv2.sepFilter2D(image.pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)


def cropped(image: Decoded, box: Box, output: Output) -> np.ndarray:
    """Resize a box of the file to the output's size. Its corners may lie between held pixels."""
    top = box.top * image.down.zoom
    left = box.left * image.across.zoom
    height = box.height * image.down.zoom
    width = box.width * image.across.zoom
    rows = slice(math.floor(top), math.ceil(top + height))
    columns = slice(math.floor(left), math.ceil(left + width))
    part = Decoded(image.pixels[rows, columns], image.down, image.across)

    step_down = height / output.height
    step_across = width / output.width
    # OpenCV puts a pixel's centre at its index, and not half a pixel further.
    first_row = top - rows.start + (step_down - 1) / 2
    first_column = left - columns.start + (step_across - 1) / 2
    return cv2.warpAffine(
        smoothed(part, step_down, step_across),
        np.array([[step_across, 0, first_column], [0, step_down, first_row]]),
        (output.width, output.height),
        flags=_BILINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )


def greyed(pixels: np.ndarray) -> np.ndarray:
    """Give each pixel's luminance, in all three channels."""
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _away_from(level: int, pixels: np.ndarray, factor: float) -> np.ndarray:
    """Multiply each value's distance from a level."""
    return cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * level + _ROUND_DOWN)


def with_brightness(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the distance from black."""
    return _away_from(0, pixels, factor)


def with_contrast(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the distance from the image's mean luminance."""
    mean = cv2.mean(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))[0]
    return _away_from(int(mean + 0.5), pixels, factor)


def with_saturation(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the distance from each pixel's own grey."""
    return cv2.addWeighted(pixels, factor, greyed(pixels), 1 - factor, _ROUND_DOWN)


def with_hue(pixels: np.ndarray, turn: float) -> np.ndarray:
    """Turn the hue by this share of the circle."""
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)
    # OpenCV's hue is on average one step above Pillow's: it rounds up too, and out of 256 steps.
    steps = (int(turn * 255) - 1) % 256
    # Adding whole rows is several times as quick as adding to every third byte. Bytes wrap round.
    row = np.zeros(hsv.shape[1:], np.uint8)
    row[:, 0] = steps
    hsv += row
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


_RECOLOURINGS = {
    "brightness": with_brightness,
    "contrast": with_contrast,
    "saturation": with_saturation,
    "hue": with_hue,
}


def augmented(image: Decoded, augmentation: Augmentation, output: Output) -> np.ndarray:
    """Apply an image's random choices. One that is not cropped has the output's size already."""
    pixels = image.pixels
    if augmentation.box:
        pixels = cropped(image, augmentation.box, output)
    if augmentation.flip:
        pixels = cv2.flip(pixels, 1)
    for name, factor in augmentation.colours:
        pixels = _RECOLOURINGS[name](pixels, factor)
    if augmentation.grey:
        pixels = greyed(pixels)
    return pixels
