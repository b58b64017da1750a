"""About how much a sweep's heads will take on disk, known before there is any data."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import timm
from tqdm import tqdm

from dare_domainbed.data import digits, image_folders
from dare_domainbed.data.folder_faults import PUBLISHED
from dare_domainbed.data.kinds import SMALL_IMAGES
from dare_domainbed.data.manifests import list_own
from dare_domainbed.heads import catalog
from dare_domainbed.host import declarations
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import some
from dare_domainbed.store.head_folders import keeps_logits, prediction_bytes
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
    without_logits: set[str] = field(default_factory=set)

    def add_features(self, dataset: str, shape: Shape | None, search: Search) -> None:
        count = (1 + search.augmented_passes) * search.keep_features
        self.n_files += count
        if shape:
            self.n_bytes += count * 4 * shape.n_rows * shape.width
        else:
            self.unknown.add(dataset)

    def add_heads(self, job: Job, shape: Shape | None, search: Search) -> None:
        shape = shape or Shape(0, 0, 0, 1)
        held_out = (1 - job.holdout_fraction) * len(job.test_envs) / shape.n_envs
        scored = int((job.holdout_fraction + held_out) * shape.n_rows), shape.n_classes
        draws = search.draws_on(job.hparams_seed)
        for row in search.rows:
            adapts = catalog.recipe(row.head).adapts
            n_files, n_bytes = 3, _RECORD_BYTES + (1 + adapts) * 4 * shape.n_classes * shape.width
            if adapts or not search.keep_features:
                n_files, n_bytes = n_files + 1, n_bytes + prediction_bytes(*scored)
                self.without_logits.update([] if keeps_logits(*scored) else [job.dataset])
            count = sum(draw < row.n_hparams for draw in draws)
            self.n_files += count * n_files
            self.n_bytes += count * n_bytes

    def summary(self) -> str:
        size = tqdm.format_sizeof(self.n_bytes, "B")
        text = f"Heads and features: about {size} in {self.n_files:,} files"
        if self.unknown:
            text += f", and more for {some(sorted(self.unknown))}"
        if self.without_logits:
            text += f". Some heads on {some(sorted(self.without_logits))} will have no auroc"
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
