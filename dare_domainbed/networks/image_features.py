"""The features of image files. Only those that the cache lacks go through the network."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor, nn
from torch.utils.data import Dataset

from dare_domainbed import __version__
from dare_domainbed.data.images import open_rgb
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.files import file_digest, json_digest
from dare_domainbed.networks.custom import CODE
from dare_domainbed.networks.extraction import Batch, as_rows, forward_batches, torch_batches
from dare_domainbed.notices import one_line, warn, warnings_kept
from dare_domainbed.patching import swapped
from dare_domainbed.store.image_cache import ImageCache

Transform = Callable[[Image.Image], Tensor]
_READERS = 8
_ROWS_PER_FILE = 512


def weights_digest(network: nn.Module) -> str:
    """Hash the values of a network's tensors."""
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest(path: str) -> str:
    try:
        return file_digest(Path(path))
    except OSError:  # Opening it as an image will say why.
        return path


@dataclass
class _Inputs(Dataset):
    """Gives each digest with its image's input, or why there is none, and with any warnings."""

    files: Sequence[tuple[str, str]]
    transform: Transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, at: int) -> tuple[str, Tensor | str, list[str]]:
        digest, path = self.files[at]
        # DomainBed has Pillow pad a file that is cut short. Here that would be a guess, unsaid.
        with warnings_kept() as said, swapped(ImageFile, "LOAD_TRUNCATED_IMAGES", False):
            try:
                return digest, self.transform(open_rgb(path)), said
            except Exception as error:  # A damaged file can raise almost anything in a decoder.
                return digest, str(error), []


def _stacked(batch: list[tuple[str, Tensor | str, list[str]]]) -> Batch:
    """Give the readable images as one tensor, and each file's digest, fault and warnings.

    Each tensor from a worker holds a file open, so one for each image would pass the limit.
    """
    images = []
    notes: list[Any] = []
    for digest, image_or_fault, said in batch:
        if isinstance(image_or_fault, Tensor):
            images.append(image_or_fault)
            notes.append((digest, None, said))
        else:
            notes.append((digest, image_or_fault, said))
    return (torch.stack(images) if images else None), notes


@dataclass
class ImageNetwork:
    """A network with its preprocessing."""

    module: nn.Module
    transform: Transform
    device: torch.device = CPU

    def _forward(self, images: Tensor) -> np.ndarray:
        return as_rows(self.module(images.to(self.device, non_blocking=True)))

    def _cache(self) -> ImageCache:
        """Give the cache of this network. Its transform counts by what it makes of one picture."""
        noise = np.random.RandomState(0).randint(256, size=(300, 400, 3), dtype=np.uint8)
        made = self.transform(Image.fromarray(noise))
        if not isinstance(made, Tensor):
            raise UserError("The backbone's transform must turn a picture into a tensor.")
        preprocessing = hashlib.sha256(made.half().numpy().tobytes()).hexdigest()
        code = getattr(self.module, CODE, "")
        key = json_digest([__version__, weights_digest(self.module), preprocessing, code])
        return ImageCache(key, self._forward(made[None])[0])

    @torch.no_grad()
    def features(
        self, paths: Sequence[str], workers: int | None = None
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Give a row for each path; and by row, why each unreadable image has only zeros."""
        self.module.to(self.device).eval()
        cache = self._cache()
        rows_of: dict[str, list[int]] = defaultdict(list)  # By digest, so that copies go once.
        new: dict[str, np.ndarray] = {}  # What waits to be written to the cache.
        faults: dict[int, str] = {}
        with ThreadPoolExecutor(_READERS) as pool:
            for row, digest in enumerate(pool.map(_digest, paths)):
                rows_of[digest].append(row)
        X = np.zeros((len(paths), len(cache.probe)), np.float32)
        for digest, features in cache.find(rows_of):
            X[rows_of.pop(digest)] = features
        inputs = _Inputs([(key, paths[rows[0]]) for key, rows in rows_of.items()], self.transform)
        batches = torch_batches(inputs, workers, self.device, _stacked)
        for of_batch, notes in forward_batches(self._forward, batches, len(inputs)):
            found = iter(of_batch)
            for digest, fault, said in notes:
                for text in said:
                    warn(text)
                if fault is None:
                    new[digest] = next(found)
                    X[rows_of[digest]] = new[digest]
                else:
                    faults.update(dict.fromkeys(rows_of[digest], fault))
            if len(new) >= _ROWS_PER_FILE:
                cache.add(new)
                new.clear()
        if new:
            cache.add(new)
        return X, faults

    def readable(self, paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Give the features of the images that can be read, and their places among `paths`."""
        X, faults = self.features(paths)
        for row, why in sorted(faults.items()):
            warn(one_line(f"{paths[row]} cannot be read, and is left out: {why}"))
        kept = np.setdiff1d(np.arange(len(paths)), list(faults))
        if not len(kept):
            raise UserError("None of the images can be read.")
        if not np.isfinite(X).all():
            raise UserError("The backbone gives NaN or infinity. It may have diverged.")
        return X[kept] if faults else X, kept
