"""The fast loader's pixels beside torchvision's, for equal draws."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile
from torchvision.datasets.folder import default_loader
from torchvision.transforms import functional

from dare_domainbed.data.images import as_rgb, open_rgb
from dare_domainbed.devices import CPU
from dare_domainbed.loading import pixels
from dare_domainbed.loading.decoding import decode
from dare_domainbed.loading.draws import draw_augmentation
from dare_domainbed.loading.feed import as_floats
from dare_domainbed.loading.inputs import bare_rgb
from dare_domainbed.loading.recipes import recipe_of
from support import photos

AUGMENTING = recipe_of(photos.augmenting_transform())
READERS = {"ImageFolder": (bare_rgb, default_loader), "own": (as_rgb, open_rgb)}


def stock_pixels(picture, choices, size):
    picture = functional.resized_crop(picture, *choices.box, [size, size])
    if choices.flip:
        picture = functional.hflip(picture)
    for name, factor in choices.colours:
        picture = getattr(functional, f"adjust_{name}")(picture, factor)
    return functional.rgb_to_grayscale(picture, 3) if choices.grey else picture


def distance(ours, theirs):
    return np.abs(ours.astype(int) - np.asarray(theirs)).mean()


def mean_distance(paths, n_draws, recipe=AUGMENTING, readers=READERS["ImageFolder"]):
    distances = []
    for number, path in enumerate(paths):
        image, picture = decode(str(path), readers[0], recipe), readers[1](str(path))
        assert (image.across.length, image.down.length) == picture.size
        for draw in range(n_draws):
            choices = draw_augmentation(recipe, picture.height, picture.width, f"{number} {draw}")
            ours = pixels.augmented(image, choices, recipe.output)
            distances.append(distance(ours, stock_pixels(picture, choices, recipe.output.width)))
    return np.mean(distances)


@pytest.mark.parametrize(
    ("name", "factors", "most"),
    [
        ("brightness", (0.7123, 0.9371, 1.2893), 0.01),
        ("contrast", (0.7123, 0.9371, 1.2893), 0.01),
        ("saturation", (0.7123, 0.9371, 1.2893), 0.01),
        ("hue", (-0.29, -0.05, 0.12, 0.3), 0.6),  # These colours are twice as vivid as a photo's.
    ],
)
def test_each_change_of_colour_is_pillows(name, factors, most):
    picture = photos.blotches(96, 64, 0)
    for factor in factors:
        theirs = getattr(functional, f"adjust_{name}")(picture, factor)
        assert distance(getattr(pixels, f"with_{name}")(np.asarray(picture), factor), theirs) < most
        assert distance(np.asarray(picture), theirs) > 1


def test_grey_is_pillows():
    picture = photos.blotches(96, 64, 0)
    theirs = functional.rgb_to_grayscale(picture, 3)
    assert distance(pixels.greyed(np.asarray(picture)), theirs) < 0.01


@pytest.mark.pacs
def test_crops_of_pacs_are_pillows():
    for path in photos.pacs_files(12):
        box = draw_augmentation(AUGMENTING, 227, 227, path.name).box
        ours = pixels.cropped(decode(str(path), bare_rgb, AUGMENTING), box, AUGMENTING.output)
        assert distance(ours, functional.resized_crop(default_loader(path), *box, [224, 224])) < 0.3


@pytest.mark.pacs
def test_augmented_pacs_is_within_half_a_level():
    assert mean_distance(photos.pacs_files(60), 1) < 0.5


@pytest.mark.pacs
@pytest.mark.parametrize(
    ("width", "height", "suffix"),
    [
        (340, 300, "jpg"),
        (700, 700, "jpg"),
        (1001, 1003, "jpg"),
        (1152, 864, "jpg"),
        (1930, 1930, "jpg"),  # The least that is decoded to a quarter.
        (2000, 2000, "jpg"),
        (2500, 2500, "jpg"),  # It is shrunk a little after that.
        (4000, 3000, "jpg"),
        (2600, 700, "jpg"),  # Its crops are a third of its width.
        (1100, 1300, "bmp"),
    ],
)
def test_sharp_large_photos_are_within_one_and_a_half_levels(tmp_path, width, height, suffix):
    path = tmp_path / f"photo.{suffix}"
    photos.tiled(width, height, 0).save(path, quality=90)
    assert mean_distance([path], 8) < 1.5
    assert min(decode(str(path), bare_rgb, AUGMENTING).pixels.shape[:2]) <= 2.75 * 224


def odd_files(folder, width, height):
    """Write one picture in each of the ways that readers treat differently."""
    picture = photos.blotches(width, height, 1)
    for mode in ("L", "CMYK"):
        picture.convert(mode).save(folder / f"{mode}.jpg")
    picture.save(folder / "progressive.jpg", progressive=True)
    picture.convert("P").save(folder / "palette.png", transparency=3)
    picture.convert("1", dither=Image.Dither.NONE).save(folder / "bits.png")
    Image.fromarray(np.asarray(picture.convert("L")).astype("u2") * 257).save(folder / "deep.png")
    for orientation in (3, 6):
        tags = Image.Exif()
        tags[ExifTags.Base.Orientation] = orientation
        picture.save(folder / f"turned{orientation}.jpg", exif=tags)
    picture.save(folder / "turned.tiff", exif=tags)
    picture.save(folder / "cut.jpg")
    whole = (folder / "cut.jpg").read_bytes()
    (folder / "cut.jpg").write_bytes(whole[: len(whole) * 3 // 4])
    picture.putalpha(photos.blotches(width, height, 2).convert("L"))
    picture.save(folder / "transparent.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("dataset", READERS)
def test_odd_files_are_read_as_their_dataset_reads_them(tmp_path, monkeypatch, dataset):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # As DomainBed sets it.
    reader, stock_reader = READERS[dataset]
    plain = photos.plain_transform(64)
    augmenting = recipe_of(photos.augmenting_transform(64))
    for path in odd_files(tmp_path, 331, 270):
        image = decode(str(path), reader, recipe_of(plain))
        floats = as_floats(image.pixels[None].copy(), recipe_of(plain).output, CPU)
        assert torch.equal(floats[0], plain(stock_reader(str(path)))), path.name
        assert mean_distance([path], 3, augmenting, READERS[dataset]) < 1.5, path.name


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (900, 2), (5, 7)], ids=str)
def test_tiny_and_thin_images(tmp_path, size):
    photos.blotches(*size, 0).save(tmp_path / "thin.png")
    assert mean_distance([tmp_path / "thin.png"], 4) < 1


def test_every_level_becomes_torchvisions_float():
    levels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    transform = photos.plain_transform(16)
    floats = as_floats(levels[None], recipe_of(transform).output, CPU)
    assert torch.equal(floats[0], transform(Image.fromarray(levels)))
    assert floats.is_contiguous()
