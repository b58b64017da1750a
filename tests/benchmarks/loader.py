"""The processor time of one augmented image: the stock loader, the fast one, and albumentations.

    DARE_TEST_DATA=... python -m benchmarks.loader

Each loader gives batches of 32 through one worker process. The time is the user and system time
of both processes, from the fork to the worker's end. It needs OpenCV and albumentations.
"""

import argparse
import os
import resource
import time
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets.folder import default_loader

from benchmarks.measure import show
from dare_domainbed.devices import CPU
from dare_domainbed.loading.feed import Feed, as_floats
from dare_domainbed.loading.inputs import DomainRows, ImageFiles, bare_rgb
from dare_domainbed.loading.loaders import TrainingLoader
from dare_domainbed.loading.recipes import recipe_of
from support import photos

BATCH = 32
READS = 90  # How often a default job on PACS reads each training image.
TRANSFORM = photos.augmenting_transform()
RECIPE = recipe_of(TRANSFORM)
# Each set's side, and the batches to time of a loader that holds nothing.
LARGE_PHOTOS = {
    "1 megapixel": (1000, 16),
    "4 megapixels": (2000, 6),
}


def processor_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def milliseconds_each(work, n_batches):
    start = processor_seconds()
    work(n_batches)
    return 1000 * (processor_seconds() - start) / (n_batches * BATCH)


class Stock(Dataset):
    """What `ImageFolder` does with DomainBed's transform."""

    def __init__(self, paths):
        self.paths = paths

    def __getitem__(self, row):
        return TRANSFORM(default_loader(self.paths[row])), 0


class Albumentations(Dataset):
    """Its nearest equivalent. It gives bytes too, and may keep each decoded image."""

    def __init__(self, paths, hold):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Else its import goes online.
        import albumentations

        self.paths, self.hold, self.held = paths, hold, {}
        self.transform = albumentations.Compose(
            [
                albumentations.RandomResizedCrop((224, 224), scale=(0.7, 1.0)),
                albumentations.HorizontalFlip(p=0.5),
                albumentations.ColorJitter(0.3, 0.3, 0.3, 0.3, p=1),
                albumentations.ToGray(p=0.1),
            ],
            seed=0,
        )

    def __getitem__(self, row):
        image = self.held.get(row)
        if image is None:
            image = cv2.imread(self.paths[row], cv2.IMREAD_COLOR_RGB)
            if self.hold:
                self.held[row] = image
        return torch.from_numpy(self.transform(image=image)["image"]), 0


def through_torch(dataset):
    def work(n_batches):
        generator = Random(0)
        rows = [generator.choices(range(len(dataset.paths)), k=BATCH) for _ in range(n_batches)]
        for _ in DataLoader(dataset, batch_sampler=rows, num_workers=1):
            pass

    return work


def through_the_feed(paths, hold):
    def work(n_batches):
        files = ImageFiles([(path, 0) for path in paths], bare_rgb, RECIPE)
        with Feed([files], n_workers=1, hold=hold) as feed:
            plan = TrainingLoader(feed, DomainRows(0, range(len(paths))), BATCH, "0", CPU).plan()
            for _ in feed.byte_batches(next(plan) for _ in range(n_batches)):
                pass

    return work


def to_floats(n_batches):
    pixels = np.random.RandomState(0).randint(256, size=(BATCH, 224, 224, 3), dtype=np.uint8)
    for _ in range(n_batches):
        as_floats(pixels, RECIPE.output, CPU)


def table_row(name, paths, n_unheld):
    """A loader that holds nothing costs the same at every read, so fewer reads serve to time it."""
    n_held = len(paths) * READS // BATCH
    stock = milliseconds_each(through_torch(Stock(paths)), n_unheld)
    others = [
        milliseconds_each(through_the_feed(paths, hold=True), n_held),
        milliseconds_each(through_torch(Albumentations(paths, hold=True)), n_held),
        milliseconds_each(through_the_feed(paths, hold=False), n_unheld),
        milliseconds_each(through_torch(Albumentations(paths, hold=False)), n_unheld),
    ]
    return [name, f"{stock:.1f} ms", *(f"{ms:.2f} ms ({stock / ms:.1f}x)" for ms in others)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=64, help="of each kind of large photo")
    n_images = parser.parse_args().images
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    rows = [table_row("PACS", list(map(str, photos.pacs_files(3 * n_images))), n_images)]
    for name, (side, n_unheld) in LARGE_PHOTOS.items():
        with TemporaryDirectory() as folder:
            paths = [str(Path(folder, f"{number}.jpg")) for number in range(n_images)]
            for seed, path in enumerate(paths):
                photos.tiled(side, side, seed).save(path, quality=90)
            rows.append(table_row(name, paths, max(n_unheld * n_images // 64, 1)))
    held = ["fast", "albumentations, held"]
    show(["images", "stock", *held, "fast, nothing held", "albumentations, nothing held"], rows)
    floats = milliseconds_each(to_floats, 30)
    print(f"Turning bytes into floats takes a processor {floats:.2f} ms more for each image.")


if __name__ == "__main__":
    main()
