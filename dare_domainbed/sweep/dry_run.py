"""What a dry run says: the work that is left, and about how much it will take on disk."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import timm

from dare_domainbed.cluster import slurm
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.local import worker_environments
from dare_domainbed.data import digits, image_folders
from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.data.folder_faults import PUBLISHED
from dare_domainbed.data.manifests import list_own
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import registry
from dare_domainbed.heads.tuning.views import n_centres
from dare_domainbed.host import declarations
from dare_domainbed.host.training import smoke_test
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.notices import abridged
from dare_domainbed.probing.search import HeadRow, Search
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store.head_folders import keeps_logits, prediction_bytes
from dare_domainbed.store.job import Job
from dare_domainbed.sweep.plan import Plan
from dare_domainbed.sweep.spec import Spec

_ROWS_AND_CLASSES = {
    **PUBLISHED,
    "DebugDigits": (1_797, digits.N_CLASSES),
    "RotatedMNIST": (70_000, 10),
    "ColoredMNIST": (70_000, 2),
}
_SMALL_WIDTH, _USUAL_WIDTH = 128, 2_048
_RECORD_BYTES = 1_500
_LABEL_BYTES, _NAME_BYTES = 16, 80  # A row's class and domain, and its image's path.
_TWO_LAYERS = ("DARE-JIT", "Adaptive-probe")  # They keep a second such array to adapt with.
_MAPPED = ("Ensemble-probe", "Adaptive-probe")  # All draws share one file, with a feature map.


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

    def add_source(self, source: FeatureSource | None, jobs: Sequence[Job], search: Search) -> None:
        """Count one source's heads, and its features unless they are a user's file."""
        of_file = None
        if isinstance(source, FileSource):
            rows = source.features
            of_file = Shape(len(rows.y), rows.n_classes, rows.X.shape[1], len(rows.domain_names))
        if not (shape := of_file or _shape_of(jobs[0])):
            self.unknown.add(jobs[0].dataset)
            shape = Shape(0, 0, 0, 1)
        row_bytes = _LABEL_BYTES if of_file else _LABEL_BYTES + _NAME_BYTES
        if search.keep_features and not of_file:
            self._add(1 + search.augmented_passes, shape.n_rows * (4 * shape.width + row_bytes))
        if any(_keeps_predictions(row, search) for row in search.rows):
            self._add(1, shape.n_rows * row_bytes)
        for job, row in product(jobs, search.rows):
            self._add_heads(job, row, search, shape)

    def _add(self, n_files: int, each: int) -> None:
        self.n_files += n_files
        self.n_bytes += n_files * each

    def _add_heads(self, job: Job, row: HeadRow, search: Search, shape: Shape) -> None:
        count = sum(draw < row.n_hparams for draw in search.draws_on(job.hparams_seed))
        self._add(count, 0)  # `done`
        self._add(count, _RECORD_BYTES)
        rows = (1 + (row.head in _TWO_LAYERS)) * shape.n_classes
        if row.head in _MAPPED:
            trained = (1 - job.holdout_fraction) * (1 - len(job.test_envs) / shape.n_envs)
            centres = min(int(trained * shape.n_rows), n_centres(shape.n_classes))
            self._add(count, 0)
            numbers = rows * (2 * shape.width + centres) + centres * shape.width
            self.n_bytes += 4 * numbers if count else 0
        else:
            self._add(count, 4 * rows * shape.width)
        if _keeps_predictions(row, search):
            held_out = (1 - job.holdout_fraction) * len(job.test_envs) / shape.n_envs
            scored = int((job.holdout_fraction + held_out) * shape.n_rows), shape.n_classes
            self._add(count, prediction_bytes(*scored))
            self.without_logits.update([] if keeps_logits(*scored) else [job.dataset])

    def summary(self) -> str:
        megabytes = self.n_bytes / 1e6
        size = f"{megabytes / 1e3:,.1f} GB" if megabytes > 999 else f"{megabytes:.3g} MB"
        text = f"Heads and features: about {size} in {self.n_files:,} files"
        if self.unknown:
            text += f", and more for {abridged(sorted(self.unknown))}"
        if self.without_logits:
            text += f". Some heads on {abridged(sorted(self.without_logits))} will have no auroc"
        return text


def _keeps_predictions(row: HeadRow, search: Search) -> bool:
    spec = registry.head_spec(row.head)
    return spec.adapts or not search.keep_features or not hasattr(spec.build(row.fixed), "to_layer")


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


def _shape_of(job: Job) -> Shape | None:
    if not (sizes := _sizes(job.dataset, image_folders.declared().get(job.dataset))):
        return None
    width = 512 if job.overrides.get("resnet18") else _USUAL_WIDTH
    if network := job.overrides.get("timm_backbone"):
        width = _width(network)
    elif job.dataset in SMALL_IMAGES:
        width = _SMALL_WIDTH
    return Shape(sizes[0], sizes[1], width, sizes[2])


def _counted(counts: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    return f"{counts.total():,}" + (f" ({listed})" if listed else "")


def _saves(spec: Spec, n_jobs: int, cluster: str) -> str:
    """A job keeps two saves."""
    shapes = {dataset: smoke_test.usual_shape(dataset) for dataset in spec.file.datasets}
    sizes = [
        smoke_test.save_bytes(case, spec.file.average_weights and case.algorithm in spec.backbones)
        for case in smoke_test.cases(spec.trained, shapes, spec.networks, spec.overrides)
    ]
    if not (each := 2 * max(filter(None, sizes), default=0) / 1e6):
        return "Saves: of unknown size, since no network could be built here"
    cap = (
        len(worker_environments(spec.workers)) if cluster == "local" else spec.slurm.max_concurrent
    )
    at_once = min(cap or n_jobs, n_jobs)
    return (
        f"Saves: about {each:,.0f} MB for each job until it is done, so {each * at_once:,.0f} MB "
        f"with {at_once:,} under way"
    ) + ("" if all(sizes) else ", not counting a network that could not be built here")


def dry_run(spec: Spec, planned: Plan, cluster: str) -> Iterator[str]:
    ledger, storage = Ledger(spec.output_dir), Storage()
    to_train: Counter[str] = Counter()
    to_reuse: Counter[str] = Counter()
    for name, stages in planned.backbones.items():
        for stage in stages:
            (to_reuse if ledger.is_finished(stage) else to_train)[name] += 1
    n_runs, n_tasks = len(planned.runs), len(slurm.pack(planned.runs, spec.slurm))
    yield f"Backbones to train: {_counted(to_train)}"
    yield f"Heads to fit: {planned.n_heads:,}"
    yield f"Slurm tasks: {n_tasks:,}" if cluster == "slurm" else f"Local runs: {n_runs:,}"
    done = sum(all(map(ledger.is_finished, run.stages)) for run in planned.runs)
    yield f"Output: {spec.output_dir} ({done:,} of {n_runs:,} runs are done)"
    if to_reuse:
        yield f"Backbones to reuse: {_counted(to_reuse)}"
    for search in planned.searches:
        storage.add_source(*search)
    yield storage.summary()
    if spec.file.resume and to_train:
        yield _saves(spec, to_train.total(), cluster)
        yield "Resuming: not tried here; doctor and launch name any algorithm that cannot"
    if cluster == "slurm":
        yield "\n" + slurm.batch_script(spec.output_dir, spec.slurm, n_tasks)
