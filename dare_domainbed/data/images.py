"""Opening an image as the RGB picture that a person sees in it."""

import numpy as np
from PIL import Image, ImageOps

from dare_domainbed.errors import UserError

# An image that is cut to 8 bits must keep this many. Data of 14 bits or fewer never does.
_FEWEST_SHADES = 64


def _too_deep(name: str, found: str) -> UserError:
    return UserError(
        f"{name} {found}, so it would turn nearly flat in 8 bits. Save the images with 8 bits, or "
        "scale them to the full range: 0 to 65,535 for 16 bits, and 0 to 1 for floats."
    )


def _as_8_bits(image: Image.Image, name: str) -> Image.Image:
    """Pillow would clip at 255. Stretching each image by itself would hide which is brighter."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    white = 65_535 if image.mode != "F" else 1 if high <= 1 else 255
    if not 0 <= low <= high <= white or (white > 1 and 0 < high < white * _FEWEST_SHADES / 256):
        raise _too_deep(name, f"has values from {low:g} to {high:g}")
    return Image.fromarray(
        (values >> 8 if white > 255 else values * (255 / white)).astype(np.uint8)
    )


def as_rgb(image: Image.Image) -> Image.Image:
    name = str(getattr(image, "filename", "") or "The image")
    # Pillow keeps only the upper byte of 16-bit colour, and says so nowhere but here.
    deep_colour = image.mode == "RGB" and ";16" in str(getattr(image, "tile", ""))
    image = ImageOps.exif_transpose(image) or image
    if deep_colour and np.asarray(image).max() < _FEWEST_SHADES:
        raise _too_deep(name, "uses under a quarter of its 16 bits' range")
    if image.mode.startswith(("I", "F")):
        image = _as_8_bits(image, name)
    if image.has_transparency_data:  # Dropping alpha would show black ink on hidden black.
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def open_rgb(path: str) -> Image.Image:
    with Image.open(path) as image:
        return as_rgb(image)
