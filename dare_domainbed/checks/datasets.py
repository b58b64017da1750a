"""Checks of the data. Only `shades` and `images` open any."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image, ImageFile
from tabulate import tabulate

from dare_domainbed.checks.context import Preflight
from dare_domainbed.data.digits import MNIST_DATASETS
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.image_folders import VARIABLE, Listing, list_images, subfolders
from dare_domainbed.data.images import open_rgb
from dare_domainbed.data.manifests import is_manifest, list_own
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.host import declarations
from dare_domainbed.host.job_data import label_counts
from dare_domainbed.notices import Finding, one_line
from dare_domainbed.patching import swapped
from dare_domainbed.progress import progress_bar

_WILDS_FOLDERS = {"WILDSCamelyon": "camelyon17_v*", "WILDSFMoW": "fmow_v*"}
_READERS = 8
_FILES_AT_ONCE = 1024
_error = partial(Finding, "error")


def check_name(dataset: str) -> None:
    known = [*declarations.builtin_datasets(), *declarations.own_datasets()]
    if dataset not in known:
        hint = f"A folder of your own is declared under [folders] in a spec, or in {VARIABLE}."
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


def _faults(dataset: str, needs: Preflight) -> list[Finding]:
    own = dataset in declarations.own_datasets()
    if not own and not declarations.builtin_datasets()[dataset].needs_data:
        return []
    if not own and needs.data_dir is None:
        return [_error(f"{dataset} needs a data_dir. Give --data_dir.")]
    if (folder := declarations.image_folder(dataset, needs.data_dir)) is None:
        return list(_other_data(dataset, needs.data_dir or Path()))
    if not folder.is_dir() and not is_manifest(folder):
        remedy = " Correct its declaration." if own else _where_instead(folder)
        return [_error(f"{dataset}: there is no folder {folder}.{remedy}")]
    try:
        listing = needs.listings[dataset] = (
            list_own(folder) if own else list_images(folder, clutter=True)
        )
    except UserError as error:
        return [_error(f"{dataset}: {error}")]
    domains = None if own else declarations.environments(dataset)
    found = faults_of(dataset, listing, own=own, domains=domains)
    if not any(finding.level == "error" for finding in found):
        found += _too_small(dataset, listing, needs.holdout_fraction)
    return found


def folders(needs: Preflight) -> Iterator[Finding]:
    for dataset in needs.datasets:
        check_name(dataset)
        yield from (found := _faults(dataset, needs))
        if not any(finding.level == "error" for finding in found):
            needs.listings.setdefault(dataset, None)


def shades(needs: Preflight) -> Iterator[Finding]:
    """A dataset of 12-bit or float images would stop every job, so try one of each class."""
    for dataset, listing in needs.listings.items():
        for path in listing.samples() if listing and dataset in declarations.own_datasets() else ():
            if isinstance(error := _reading_error(path), UserError):
                yield _error(f"{dataset}: {error}")
                break


def counts(needs: Preflight) -> Iterator[Finding]:
    for dataset, listing in needs.listings.items():
        try:
            found = listing.class_counts() if listing else label_counts(dataset, needs.data_dir)
        except (OSError, RuntimeError, ValueError) as error:
            yield _error(f"{dataset} cannot be built ({error}). Check the data_dir.")
            continue
        classes = dict.fromkeys(name for domain in found.values() for name in domain)
        columns = [[domain.get(name, 0) for name in classes] for domain in found.values()]
        rows = [
            [one_line(name), *row, sum(row)] for name, *row in zip(classes, *columns, strict=True)
        ]
        rows.append(["all", *map(sum, columns), sum(map(sum, columns))])
        yield Finding(
            "table",
            tabulate(rows, list(map(one_line, [dataset, *found, "all"])), disable_numparse=[0]),
        )


def _reading_error(path: str) -> Exception | None:
    try:
        open_rgb(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return error
    return None


def _unreadable(dataset: str, paths: Sequence[str], padded: bool) -> dict[str, Exception]:
    errors: list[Exception | None] = []
    progress = progress_bar(total=len(paths), desc=dataset, unit="image", leave=False)
    padding = swapped(ImageFile, "LOAD_TRUNCATED_IMAGES", padded)
    with ThreadPoolExecutor(_READERS) as pool, progress, padding, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for start in range(0, len(paths), _FILES_AT_ONCE):
            errors += pool.map(_reading_error, paths[start : start + _FILES_AT_ONCE])
            progress.update(len(errors) - progress.n)
    return {path: error for path, error in zip(paths, errors, strict=True) if error}


def images(needs: Preflight) -> Iterator[Finding]:
    for dataset, listing in needs.listings.items() if needs.read_images else ():
        paths = listing.paths() if listing else []
        faulty = _unreadable(dataset, paths, padded=False)
        beyond_padding = _unreadable(dataset, list(faulty), padded=True)  # As DomainBed reads.
        for path in faulty:
            if error := beyond_padding.get(path):
                yield _error(f"{path} cannot be read ({error}). Replace it, or move it out.")
            else:
                text = f"{path} is cut short, and will be padded. Replace it if you can."
                yield Finding("warning", text)
        if paths and not faulty:
            yield Finding("ok", f"{dataset}: all {len(paths):,} images can be read.")
