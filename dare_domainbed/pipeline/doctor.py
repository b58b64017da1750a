"""Every check that can be made before compute is spent."""

import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image, ImageFile

from dare_domainbed.backbone.images import open_rgb
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.errors import UserError
from dare_domainbed.findings import Finding
from dare_domainbed.host import checkout, declarations, job_data, preflight
from dare_domainbed.host.data_checks import check_dataset
from dare_domainbed.host.weight_cache import check_weights
from dare_domainbed.image_folders import Listing
from dare_domainbed.progress import progress_bar

_LIBRARIES = ("dare-domainbed", "torch", "torchvision", "timm", "numpy", "scikit-learn", "submitit")
_READERS = 8
_FILES_AT_ONCE = 1024


@dataclass(frozen=True)
class Counts:
    dataset: str
    images: Mapping[str, Mapping[str, int]]
    """domain -> class -> count."""


@dataclass(frozen=True)
class Examination:
    datasets: Sequence[str] = ()
    data_dir: Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    holdout_fraction: float = 0.2
    sweep: Path = Path()
    slurm: SlurmOptions | None = None
    """The request, if Slurm is needed."""
    read_images: bool = False
    fetch_weights: bool = False


def _machine() -> Iterator[Finding]:
    versions = preflight.versions(*_LIBRARIES)
    yield Finding("ok", ", ".join(f"{name} {version}" for name, version in versions.items()) + ".")
    gpus = Counter(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    if gpus:
        yield Finding("ok", "GPU: " + ", ".join(f"{n} x {name}" for name, n in gpus.items()) + ".")
    else:
        yield Finding("ok", "GPU: none on this machine, so work done here uses the CPU.")


def _fault(path: str) -> Finding | None:
    try:
        open_rgb(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        if "image file is truncated" in str(error):
            return Finding(
                "warning", f"{path} is cut short, and will be padded. Replace it if you can."
            )
        return Finding("error", f"{path} cannot be read ({error}). Replace it, or move it out.")
    return None


def _unreadable(dataset: str, listing: Listing) -> list[Finding]:
    paths = [p for domain in listing.images.values() for found in domain.values() for p in found]
    faults: list[Finding] = []
    progress = progress_bar(total=len(paths), desc=dataset, unit="image", leave=False)
    # DomainBed tells Pillow to pad truncated files, which would hide them here.
    strict = mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", False)
    with ThreadPoolExecutor(_READERS) as pool, progress, strict, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for start in range(0, len(paths), _FILES_AT_ONCE):
            batch = paths[start : start + _FILES_AT_ONCE]
            faults += filter(None, pool.map(_fault, batch))
            progress.update(len(batch))
    return faults or [Finding("ok", f"{dataset}: all {len(paths):,} images can be read.")]


def _dataset(name: str, exam: Examination) -> Iterator[Finding | Counts]:
    report = check_dataset(name, exam.data_dir, exam.holdout_fraction)
    yield from report.findings
    if listing := report.listing:
        images = listing.images.items()
        yield Counts(name, {d: {c: len(paths) for c, paths in of.items()} for d, of in images})
        if exam.read_images:
            yield from _unreadable(name, listing)
    elif not any(finding.level == "error" for finding in report.findings):
        try:
            yield Counts(name, job_data.label_counts(name, exam.data_dir))
        except (OSError, RuntimeError, ValueError) as error:
            yield Finding("error", f"{name} cannot be built ({error}). Check the data_dir.")


def datasets_present(data_dir: Path | None) -> list[str]:
    """Give the datasets to check when the user names none."""
    folders = {n: declarations.image_folder(n, data_dir) for n in declarations.builtin_datasets()}
    found = [name for name, folder in folders.items() if folder and folder.is_dir()]
    if data_dir and not found and not (data_dir / "MNIST").is_dir():
        known = ", ".join(sorted(folder.name for folder in folders.values() if folder))
        raise UserError(
            f"{data_dir} holds none of the folders {known}. Give the folder above the datasets, "
            "or name one with --datasets to learn more."
        )
    mnist = ["RotatedMNIST"] if data_dir and (data_dir / "MNIST").is_dir() else []
    return [*found, *mnist, *declarations.own_datasets()]


def examine(exam: Examination) -> Iterator[Finding | Counts]:
    yield from _machine()
    try:
        checkout.require_upstream_layout()
    except UserError as error:
        yield Finding("error", str(error))
        return
    yield Finding("ok", f"DomainBed: {checkout.root()}, commit {checkout.commit() or 'unknown'}.")
    environment = checkout.worker_environment()
    del environment["DARE_DOMAINBED_AUTOLOAD"]  # The stock scripts get the user's own setting.
    yield preflight.check_registration(environment)
    names = exam.datasets or datasets_present(exam.data_dir)
    for name in names:
        yield from _dataset(name, exam)
    # With no dataset named, the weights in question are those for large images.
    weighed = names or (["PACS"] if exam.overrides or exam.fetch_weights else [])
    yield from dict.fromkeys(
        found
        for name in weighed
        for found in check_weights(name, exam.overrides, exam.fetch_weights)
    )
    if exam.slurm:
        yield preflight.check_slurm(exam.sweep, exam.slurm)
    elif shutil.which("sbatch") and preflight.check_slurm(Path("/"), SlurmOptions()).level == "ok":
        yield Finding("ok", "Slurm answers.")
    else:
        yield Finding("ok", "Slurm is absent, or takes no plain request; none was asked of it.")
