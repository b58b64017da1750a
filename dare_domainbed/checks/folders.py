"""Finding a dataset, and listing it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dare_domainbed.data.digits import MNIST_DATASETS
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.image_folders import VARIABLE, Listing, list_images, subfolders
from dare_domainbed.data.manifests import list_own
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.host import declarations
from dare_domainbed.notices import Finding

_WILDS_FOLDERS = {"WILDSCamelyon": "camelyon17_v*", "WILDSFMoW": "fmow_v*"}
_error = partial(Finding, "error")


@dataclass(frozen=True)
class Inspection:
    """What is wrong with a dataset, and its images if it is a folder of them."""

    findings: Sequence[Finding] = ()
    listing: Listing | None = None

    @property
    def is_sound(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def check_name(dataset: str) -> None:
    """Refuse a name that is neither one of DomainBed's datasets nor one of the user's."""
    known = [*declarations.builtin_datasets(), *declarations.own_datasets()]
    if dataset not in known:
        hint = f"Your own folder goes in --datasets, under [folders] in a spec, or in {VARIABLE}."
        raise UserError(f"{unknown_name('dataset', dataset, known)} {hint}")


def present(data_dir: Path | None) -> list[str]:
    """Give the datasets to check when the user names none."""
    found, expected = [], []
    for name in declarations.builtin_datasets():
        folder = declarations.image_folder(name, data_dir)
        if folder:
            expected.append(folder.name)
            if folder.is_dir():
                found.append(name)
    if data_dir and (data_dir / "MNIST").is_dir():
        found.append("RotatedMNIST")
    if data_dir and not found:
        known = ", ".join(sorted(expected))
        raise UserError(
            f"{data_dir} holds none of the folders {known}. Give the folder above the datasets, "
            "or name one with --datasets to learn more."
        )
    return [*found, *declarations.own_datasets()]


def _remedy_for_missing(folder: Path) -> str:
    """Say where a missing dataset seems to be: a level up or down, or under a like name."""
    above = folder.parent
    name = folder.name.casefold()
    if above.name.casefold() == name:
        return f"Give the folder above it, {above.parent}, as data_dir."
    children = subfolders(above) if above.is_dir() else []
    for child in children:
        if re.sub(r"[\W_]|dataset", "", child.casefold()) == re.sub(r"[\W_]", "", name):
            return f"Rename {above / child} to {folder.name}."
        if os.path.isdir(above / child / folder.name):
            return f"It is one level down: give {above / child} as data_dir."
    return "Correct the path, or put the data there."


def _too_small(dataset: str, listing: Listing, holdout_fraction: float) -> Iterator[Finding]:
    """Name the domains whose in split or out split would be empty."""
    for domain, count in listing.counts().items():
        if not 0 < int(count * holdout_fraction) < count:
            yield _error(
                f"{dataset}: the domain {domain} has {count} image(s), too few to hold out "
                f"{holdout_fraction:.0%} of. Add images, or leave the domain out."
            )


def _missing_files(dataset: str, data_dir: Path) -> Iterator[Finding]:
    """Look for a dataset that is no folder of images."""
    if dataset in MNIST_DATASETS:
        if not (data_dir / "MNIST" / "raw" / "train-images-idx3-ubyte").exists():
            yield _error(
                f"{dataset}: MNIST is not in {data_dir}, so every job would download it at once. "
                f"First run torchvision.datasets.MNIST({str(data_dir)!r}, download=True) in Python."
            )
    elif not data_dir.is_dir():
        yield _error(f"{dataset}: the data_dir {data_dir} does not exist. Correct the path.")
    elif dataset in _WILDS_FOLDERS:
        pattern = _WILDS_FOLDERS[dataset]
        if not any(data_dir.glob(pattern)):
            yield _error(f"{dataset}: {data_dir} has no folder {pattern}. Download it with WILDS.")


def inspect(dataset: str, data_dir: Path | None, holdout_fraction: float) -> Inspection:
    """Find a dataset, list its images, and check its domains and classes."""
    check_name(dataset)
    own = dataset in declarations.own_datasets()
    if not own and not declarations.builtin_datasets()[dataset].needs_data:
        return Inspection()
    if not own and data_dir is None:
        return Inspection([_error(f"{dataset} needs a data_dir. Give --data_dir.")])
    folder = declarations.image_folder(dataset, data_dir)
    if folder is None:
        return Inspection(list(_missing_files(dataset, data_dir or Path())))
    if not folder.exists():
        remedy = "Correct its declaration." if own else _remedy_for_missing(folder)
        return Inspection([_error(f"{dataset}: there is no folder {folder}. {remedy}")])
    try:
        listing = list_own(folder) if own else list_images(folder, clutter=True)
    except UserError as error:
        return Inspection([_error(f"{dataset}: {error}")])
    domains = None if own else declarations.environments(dataset)
    found = faults_of(dataset, listing, own=own, domains=domains)
    if Inspection(found).is_sound:
        found += _too_small(dataset, listing, holdout_fraction)
    return Inspection(found, listing)
