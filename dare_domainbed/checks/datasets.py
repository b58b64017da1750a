"""Checks of the data. Only `shades` and `images` open any."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from PIL import Image, ImageFile
from tabulate import tabulate

from dare_domainbed.checks.context import Preflight
from dare_domainbed.data.images import open_rgb
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations
from dare_domainbed.host.job_data import label_counts
from dare_domainbed.notices import Finding, one_line
from dare_domainbed.patching import swapped
from dare_domainbed.progress import progress_bar

_READERS = 8
_FILES_AT_ONCE = 1024
_error = partial(Finding, "error")


def folders(context: Preflight) -> list[Finding]:
    return [finding for one in context.inspections.values() for finding in one.findings]


def shades(context: Preflight) -> Iterator[Finding]:
    """A dataset of 12-bit or float images would stop every job, so try one of each class."""
    for dataset, listing in context.listings.items():
        for path in listing.samples() if listing and dataset in declarations.own_datasets() else ():
            if isinstance(error := _reading_error(path), UserError):
                yield _error(f"{dataset}: {error}")
                break


def counts(context: Preflight) -> Iterator[Finding]:
    for dataset, listing in context.listings.items():
        try:
            found = listing.class_counts() if listing else label_counts(dataset, context.data_dir)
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


def images(context: Preflight) -> Iterator[Finding]:
    for dataset, listing in context.listings.items():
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
