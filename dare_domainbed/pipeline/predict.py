"""Labelling images with an exported model. It needs no DomainBed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageFile
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dare_domainbed.data.image_folders import EXTENSIONS, files_under, is_image
from dare_domainbed.data.manifests import is_manifest, listed_paths
from dare_domainbed.devices import chosen_device
from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path
from dare_domainbed.networks.export import ExportedModel
from dare_domainbed.networks.extraction import batch_size, default_workers
from dare_domainbed.notices import one_line, some, suggest, warn, warnings_kept
from dare_domainbed.patching import swapped
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.render.formats import csv_line

Batch = tuple[list[str], Tensor]  # Paths, and their features.
_ROWS_COMPARED = 4_096


def _images_under(folder: Path) -> list[str]:
    files = files_under(folder)
    if others := [one_line(path) for path in files if not is_image(path)]:
        warn(
            f"{len(others):,} file(s) get no row, since they end in none of "
            f"{' '.join(EXTENSIONS)}: {some(others)}."
        )
    return list(filter(is_image, files))


def image_paths(inputs: Sequence[Path]) -> list[str]:
    paths = []
    for place in inputs:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
        if place.is_dir():
            found = _images_under(place)
        else:
            found = listed_paths(place) if is_manifest(place) else [str(place)]
        if not found:
            raise UserError(f"{place} has no images.")
        paths += found
    firsts: dict[str, str] = {}
    for path in paths:  # Links stay apart, since each name may be wanted.
        firsts.setdefault(os.path.abspath(path), path)
    return list(firsts.values())


class _Inputs(Dataset):
    """Gives each path with its input, if it has one, and with what the user must hear of it."""

    def __init__(self, paths: Sequence[str], model: ExportedModel) -> None:
        self.paths, self.preprocess = paths, model.preprocess

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> tuple[str, Tensor | None, list[str]]:
        path = self.paths[at]
        # DomainBed has Pillow pad a file that is cut short. Here that would be a guess, unsaid.
        with warnings_kept() as said, swapped(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
            try:
                return path, self.preprocess(path), said
            except Exception as error:  # A damaged file can raise almost anything in a decoder.
                return path, None, [one_line(f"{path} cannot be read, and gets no row: {error}")]


def _features(model: ExportedModel, paths: Sequence[str]) -> Iterator[Batch]:
    device = chosen_device()
    inputs, size = _Inputs(paths, model), batch_size()
    # The workers start first, so that they inherit or are sent no tensor on the GPU.
    batches = iter(DataLoader(inputs, size, num_workers=default_workers(), collate_fn=list))
    model.featurizer.to(device)
    with progress_bar(total=len(paths), desc="Images", unit="image") as progress:
        for batch in batches:
            for text in (text for *_, said in batch for text in said):
                warn(text)
            if readable := {path: image for path, image, _ in batch if image is not None}:
                images = torch.stack(list(readable.values())).to(device)
                yield list(readable), model.features(images).float().cpu()
            progress.update(len(batch))


def _adapted(head: Any, features: Tensor) -> Any:
    adapted, these = head.adapt(features), f"these {len(features):,} image(s)"
    pairs = ((head(rows), adapted(rows)) for rows in features.split(_ROWS_COMPARED))
    if all(torch.allclose(a.softmax(1), b.softmax(1), atol=1e-4) for a, b in pairs):
        suggest(f"note: the head can adapt, but chose to stay as it is for {these}.")
    else:
        suggest(f"note: the head adapted to {these}, so each label depends on the others.")
    return adapted


def _labelled(model: ExportedModel, paths: Sequence[str]) -> Iterator[tuple[str, str, float]]:
    batches: Iterable[Batch] = _features(model, paths)
    head: Any = model.head
    if hasattr(head, "adapt") and (batches := list(batches)):
        head = _adapted(head, torch.cat([features for _, features in batches]))
    for names, features in batches:
        probabilities, labels = head(features).double().softmax(1).max(1)
        if probabilities.isnan().any():
            raise UserError("The model gives NaN. Its backbone may have diverged.")
        classes = (model.classes[label] for label in labels.tolist())
        yield from zip(names, classes, probabilities.tolist(), strict=True)


@torch.no_grad()
def predict(model: ExportedModel, inputs: Sequence[Path], output: Path) -> tuple[int, int]:
    """Give the number of images that were labelled, and of those that were named."""
    paths, count = image_paths(inputs), 0
    model.preprocess(Image.new("RGB", (32, 32)))  # A model that takes no images says so once.
    with (
        atomic_path(output) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(csv_line(["path", "label", "probability"]))
        for path, label, probability in _labelled(model, paths):
            file.write(csv_line([path, label, round(probability, 6)]))
            count += 1
        if not count:
            raise UserError("None of the images can be read.")
    return count, len(paths)
