"""About how much a sweep's heads will take on disk, known before there is any data."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import timm

from dare_domainbed.data import digits, image_folders
from dare_domainbed.data.folder_faults import PUBLISHED
from dare_domainbed.data.kinds import SMALL_IMAGES
from dare_domainbed.data.manifests import list_own
from dare_domainbed.heads import catalog
from dare_domainbed.host import declarations
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import some
from dare_domainbed.store.head_folders import MAX_PREDICTION_BYTES
from dare_domainbed.store.job import Job
from dare_domainbed.store.search import Search

_ROWS_AND_CLASSES = {
    **PUBLISHED,
    "DebugDigits": (1_797, digits.N_CLASSES),
    "RotatedMNIST": (70_000, 10),
    "ColoredMNIST": (70_000, 2),
}
_SMALL_WIDTH, _USUAL_WIDTH = 128, 2_048
_RECORD_BYTES = 2_000


@dataclass(frozen=True)
class Shape:
    """The size of one source's features."""

    n_rows: int
    n_classes: int
    width: int
    n_envs: int


@dataclass
class Storage:
    """The files of heads, predictions and features. Training jobs' own are not counted."""

    n_bytes: int = 0
    n_files: int = 0
    unknown: set[str] = field(default_factory=set)
    """The datasets whose size is not known, so that only their files are counted."""
    without_predictions: set[str] = field(default_factory=set)

    def add_features(self, dataset: str, shape: Shape | None, search: Search) -> None:
        count = (1 + search.augmented_passes) * search.keep_features
        self.n_files += count
        self.n_bytes += count * 4 * shape.n_rows * shape.width if shape else 0
        self.unknown |= set() if shape else {dataset}

    def add_heads(self, job: Job, shape: Shape | None, search: Search) -> None:
        share = job.holdout_fraction + (1 - job.holdout_fraction) * len(job.test_envs) / (
            shape.n_envs if shape else 1
        )
        logits, layer = (
            (int(4 * shape.n_classes * n) for n in (share * shape.n_rows, shape.width))
            if shape
            else (0, 0)
        )
        draws = search.draws_on(job.hparams_seed)
        for row in search.rows:
            stored = not search.keep_features or catalog.recipe(row.head).adapts
            if stored and logits > MAX_PREDICTION_BYTES:
                stored = False
                self.without_predictions.add(job.dataset)
            count = sum(draw < row.n_hparams for draw in draws)
            self.n_files += count * (3 + stored)
            self.n_bytes += count * (_RECORD_BYTES + layer + stored * logits)

    def summary(self) -> str:
        text = f"Heads and features: about {self.n_bytes / 1e6:,.0f} MB in {self.n_files:,} files"
        text += f", and more for {some(sorted(self.unknown))}" if self.unknown else ""
        if self.without_predictions:
            text += (
                f". Some heads on {some(sorted(self.without_predictions))} will have accuracy alone"
            )
        return text


@cache
def _sizes(dataset: str, place: Path | None) -> tuple[int, int, int] | None:
    """Give the rows, the classes and the domains. `place` is that of a user's own dataset."""
    if place:
        listing = list_own(place)
        return len(listing.paths()), len(listing.classes), len(listing.images)
    known = _ROWS_AND_CLASSES.get(dataset)
    return (*known, declarations.n_environments(dataset)) if known else None


@cache
def _width(network: str) -> int:
    """A network that only its weights could describe counts as a ResNet-50."""
    if is_custom(network) or (source := timm_source(network)).repository:
        return _USUAL_WIDTH
    model: Any = timm.create_model(source.architecture)
    return getattr(model, "head_hidden_size", model.num_features)


def shape_of(job: Job) -> Shape | None:
    if not (sizes := _sizes(job.dataset, image_folders.declared().get(job.dataset))):
        return None
    width = 512 if job.overrides.get("resnet18") else _USUAL_WIDTH
    if network := job.overrides.get("timm_backbone"):
        width = _width(network)
    elif job.dataset in SMALL_IMAGES:
        width = _SMALL_WIDTH
    return Shape(sizes[0], sizes[1], width, sizes[2])
