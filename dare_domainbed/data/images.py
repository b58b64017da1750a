"""Opening an image as the RGB picture that a person sees in it."""

import numpy as np
from PIL import Image, ImageOps


def as_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, to nearly all white.
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # Dropping alpha would show black ink on hidden black.
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def open_rgb(path: str) -> Image.Image:
    with Image.open(path) as image:
        return as_rgb(image)
