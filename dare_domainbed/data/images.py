"""Opening an image as the RGB picture that a person sees in it."""

import struct
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from dare_domainbed.errors import UserError
from dare_domainbed.notices import warn

# Deep images must use this much of their range. Data of 14 bits or fewer in 16 never does.
_LEAST_RANGE = 0.25
_NEIGHBOURS_TRIED = 200
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _white(image: Image.Image, high: float) -> int:
    """Give the value that stands for white in a deep image whose highest value is `high`."""
    if image.mode == "F":
        return 1 if high <= 1 else 255
    return 255 if image.mode == "RGB" else 65_535


def _is_deep(image: Image.Image) -> bool:
    """Say whether an image has more than 8 bits in a channel."""
    # Pillow keeps only the upper byte of 16-bit colour, and says so nowhere but in `tile`.
    colour = image.mode == "RGB" and ";16" in str(getattr(image, "tile", ""))
    return colour or image.mode.startswith(("I", "F"))


@cache
def _uses_the_range(folder: Path, mode: str) -> bool:
    """Say whether a folder has a bright image, which shows that a dark one is on its scale."""
    for path in sorted(folder.iterdir())[:_NEIGHBOURS_TRIED]:
        with suppress(OSError, ValueError), Image.open(path) as image:
            high = np.asarray(image).max() if image.mode == mode and _is_deep(image) else 0
            if high >= _LEAST_RANGE * _white(image, high):
                return True
    return False


def _as_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Scale a deep image by its full range, or refuse one that would then be nearly blank.

    Pillow would clip at 255. Stretching each image by itself would hide which is brighter.
    """
    values = np.asarray(image)
    low, high = values.min(), values.max()
    white = _white(image, high)
    found = f"{name or 'The image'} has values from {low:g} to {high:g} out of {white:,}"
    within = 0 <= low <= high <= white
    dark = 0 < high < _LEAST_RANGE * white
    if within and dark and name and _uses_the_range(Path(name).parent, image.mode):
        warn(f"{found}. Others in its folder use that range, so it is taken to be dark.")
    elif dark or not within:
        raise UserError(
            f"{found}, so it would turn nearly flat in 8 bits. Save the images with 8 bits, or "
            "scale them to the full range: 0 to 65,535 for 16 bits, and 0 to 1 for floats."
        )
    if image.mode == "RGB":
        return image
    scaled = values >> 8 if white > 255 else values * (255 / white)
    return Image.fromarray(scaled.astype(np.uint8))


def _upright(image: Image.Image) -> Image.Image:
    """Turn an image as its tag says.

    Pillow's exif_transpose also writes the tags back, which fails on one of the wrong type.
    """
    image.load()  # This turns a TIFF, and removes its tag.
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        turn = _TURNS[tag[0] if isinstance(tag, bytes) else int(tag)]
    except (LookupError, SyntaxError, TypeError, ValueError, struct.error):
        return image
    turned = image.transpose(turn)
    # Without its tags, it cannot be turned a second time.
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return turned


def as_rgb(image: Image.Image) -> Image.Image:
    """Give an image upright, in 8-bit RGB, and with white for transparency."""
    # A turned copy knows neither of these.
    is_deep = _is_deep(image)
    name = getattr(image, "filename", "")
    image = _upright(image)
    if is_deep:
        image = _as_8_bits(image, name)
    if image.has_transparency_data:  # Dropping alpha would show black ink on hidden black.
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def open_rgb(path: str) -> Image.Image:
    with Image.open(path) as image:
        return as_rgb(image)


def is_plain(path: str) -> bool:
    """Say whether `open_rgb` gives the same picture as a bare conversion to RGB."""
    with suppress(Exception), Image.open(path) as image:  # A decoder may raise almost anything.
        if not _is_deep(image) and not image.has_transparency_data:
            return image.getexif().get(ExifTags.Base.Orientation, 1) in (0, 1)
    return False
