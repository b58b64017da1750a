"""DomainBed's two transforms, and pictures to put through them."""

from random import Random

import numpy as np
from PIL import Image
from torchvision import transforms

from support import data

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def plain_transform(size=224):
    steps = [transforms.Resize((size, size)), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])


def augmenting_transform(size=224):
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale=(0.7, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
            transforms.RandomGrayscale(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def pacs_files(count, pattern="*"):
    """Give files that are spread evenly over the sample's domains and classes."""
    files = sorted((data.REAL / "PACS").glob(f"*/*/{pattern}"))
    return [files[n * len(files) // count] for n in range(count)]


def tiled(width, height, seed):
    """Give a picture that is as sharp as PACS's in every part."""
    files, generator = pacs_files(100, "*.jpg"), Random(seed)
    picture = Image.new("RGB", (width, height))
    for top in range(0, height, 227):
        for left in range(0, width, 227):
            with Image.open(generator.choice(files)) as tile:
                picture.paste(tile, (left, top))
    return picture


def blotches(width, height, seed):
    """Give a smooth, colourful picture that needs no outside data."""
    coarse = np.random.RandomState(seed).randint(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved_blotches(folder, count, width=48, height=40):
    """Write JPEG files, and give their paths with labels of three classes."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        blotches(width, height, number).save(folder / f"{number}.jpg")
    return [(str(folder / f"{number}.jpg"), number % 3) for number in range(count)]
