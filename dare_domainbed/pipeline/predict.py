"""Labelling images with an exported model. It needs no DomainBed."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from dare_domainbed.data.image_folders import images_under
from dare_domainbed.data.manifests import is_manifest, listed_paths
from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path
from dare_domainbed.networks.export import ExportedModel
from dare_domainbed.networks.extraction import BATCH_SIZES, best_device, default_workers
from dare_domainbed.notices import warn
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.formats import csv_line

_ROWS_AT_ONCE = 8_192


def image_paths(inputs: Sequence[Path]) -> list[str]:
    paths = []
    for place in inputs:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
        found = (
            images_under(place)
            if place.is_dir()
            else listed_paths(place)
            if is_manifest(place)
            else [str(place)]
        )
        if not found:
            raise UserError(f"{place} has no images.")
        paths += found
    return list(dict.fromkeys(paths))


class _Inputs(Dataset):
    """Gives each path with its input, or with the reason why it has none."""

    def __init__(self, paths: Sequence[str], model: ExportedModel) -> None:
        self.paths, self.preprocess = paths, model.preprocess

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, at: int) -> tuple[str, torch.Tensor | str]:
        try:
            return self.paths[at], self.preprocess(self.paths[at])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            return self.paths[at], str(error)


def _features(
    model: ExportedModel, paths: Sequence[str]
) -> Iterator[tuple[list[str], torch.Tensor]]:
    device = best_device()
    # Workers get a copy that stays on the CPU, since a spawned one is sent what it uses.
    inputs = _Inputs(paths, copy.deepcopy(model) if device.type != "cpu" else model)
    loader = DataLoader(
        inputs, BATCH_SIZES[device.type], num_workers=default_workers(), collate_fn=list
    )
    model.to(device)
    with progress_bar(total=len(paths), desc="Images", unit="image") as progress:
        for batch in loader:
            for path, reason in (pair for pair in batch if isinstance(pair[1], str)):
                warn(f"{path} cannot be read, and gets no row: {reason}")
            if readable := [pair for pair in batch if not isinstance(pair[1], str)]:
                images = torch.stack([image for _, image in readable]).to(device)
                yield [path for path, _ in readable], model.features(images).float()
            progress.update(len(batch))


def _adapted(
    model: ExportedModel, batches: Iterable[tuple[list[str], torch.Tensor]]
) -> list[tuple[list[str], torch.Tensor]]:
    kept = [(paths, features.cpu()) for paths, features in batches]
    if (count := sum(len(paths) for paths, _ in kept)) < 2:
        raise UserError(
            "This head adapts to the images that it is given, so it needs at least two."
        )
    model.head = model.head.adapt(torch.cat([features for _, features in kept]))
    warn(f"The head adapted to these {count:,} images, so each label depends on the others.")
    return kept


@torch.no_grad()
def predict(model: ExportedModel, inputs: Sequence[Path], output: Path) -> tuple[int, int]:
    """Give the number of images that were labelled, and of those that were named."""
    paths, count = image_paths(inputs), 0
    batches: Iterable[tuple[list[str], torch.Tensor]] = _features(model, paths)
    if hasattr(model.head, "adapt"):
        batches = _adapted(model, batches)
    with (
        atomic_path(output) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(csv_line(["path", "label", "probability"]))
        for names, features in batches:
            logits = model.head(features.to(model.head.weight.device)).cpu().double()
            probabilities, labels = logits.softmax(1).max(1)
            if not probabilities.isfinite().all():
                raise UserError("The model gives NaN. Its backbone may have diverged.")
            for name, label, probability in zip(
                names, labels.tolist(), probabilities.tolist(), strict=True
            ):
                file.write(csv_line([name, model.classes[label], round(probability, 6)]))
            count += len(names)
        if not count:
            raise UserError("None of the images can be read.")
    return count, len(paths)
