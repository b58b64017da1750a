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
from dare_domainbed.host.declarations import declare_paths as declare_paths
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
    known = [*declarations.builtin_datasets(), *declarations.own_datasets()]
    if dataset not in known:
        hint = f"Your own folder goes in --datasets, under [folders] in a spec, or in {VARIABLE}."
        raise UserError(f"{unknown_name('dataset', dataset, known)} {hint}")


def present(data_dir: Path | None) -> list[str]:
    """Give the datasets to check when the user names none."""
    places = {n: declarations.image_folder(n, data_dir) for n in declarations.builtin_datasets()}
    found = [name for name, folder in places.items() if folder and folder.is_dir()]
    found += ["RotatedMNIST"] if data_dir and (data_dir / "MNIST").is_dir() else []
    if data_dir and not found:
        known = ", ".join(sorted(folder.name for folder in places.values() if folder))
        raise UserError(
            f"{data_dir} holds none of the folders {known}. Give the folder above the datasets, "
            "or name one with --datasets to learn more."
        )
    return [*found, *declarations.own_datasets()]


def _where_instead(folder: Path) -> str:
    above, name = folder.parent, folder.name.casefold()
    if above.name.casefold() == name:
        return f" Give the folder above it, {above.parent}, as data_dir."
    near = [above / child for child in subfolders(above)] if above.is_dir() else []
    for sibling in near:
        if re.sub(r"[\W_]|dataset", "", sibling.name.casefold()) == re.sub(r"[\W_]", "", name):
            return f" Rename {sibling} to {folder.name}."
        if os.path.isdir(sibling / folder.name):
            return f" It is one level down: give {sibling} as data_dir."
    return " Correct the path, or put the data there."


def _too_small(dataset: str, listing: Listing, holdout_fraction: float) -> Iterator[Finding]:
    for domain, count in listing.counts().items():
        if not 0 < int(count * holdout_fraction) < count:
            yield _error(
                f"{dataset}: the domain {domain} has {count} image(s), too few to hold out "
                f"{holdout_fraction:.0%} of. Add images, or leave the domain out."
            )


def _other_data(dataset: str, data_dir: Path) -> Iterator[Finding]:
    if dataset in MNIST_DATASETS:
        if not (data_dir / "MNIST" / "raw" / "train-images-idx3-ubyte").exists():
            yield _error(
                f"{dataset}: MNIST is not in {data_dir}, so every job would download it at once. "
                f"First run torchvision.datasets.MNIST({str(data_dir)!r}, download=True) in Python."
            )
    elif not data_dir.is_dir():
        yield _error(f"{dataset}: the data_dir {data_dir} does not exist. Correct the path.")
    elif (pattern := _WILDS_FOLDERS.get(dataset)) and not any(data_dir.glob(pattern)):
        yield _error(f"{dataset}: {data_dir} has no folder {pattern}. Download it with WILDS.")


def inspect(dataset: str, data_dir: Path | None, holdout_fraction: float) -> Inspection:
    check_name(dataset)
    own = dataset in declarations.own_datasets()
    if not own and not declarations.builtin_datasets()[dataset].needs_data:
        return Inspection()
    if not own and data_dir is None:
        return Inspection([_error(f"{dataset} needs a data_dir. Give --data_dir.")])
    if (folder := declarations.image_folder(dataset, data_dir)) is None:
        return Inspection(list(_other_data(dataset, data_dir or Path())))
    if not folder.exists():
        remedy = " Correct its declaration." if own else _where_instead(folder)
        return Inspection([_error(f"{dataset}: there is no folder {folder}.{remedy}")])
    try:
        listing = list_own(folder) if own else list_images(folder, clutter=True)
    except UserError as error:
        return Inspection([_error(f"{dataset}: {error}")])
    domains = None if own else declarations.environments(dataset)
    found = faults_of(dataset, listing, own=own, domains=domains)
    if Inspection(found).is_sound:
        found += _too_small(dataset, listing, holdout_fraction)
    return Inspection(found, listing)
