"""Checks of the data. Only `pixel_depth` and `images` open any."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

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
_FILES_AT_ONCE = 1024  # Ctrl-C has to wait for those that the readers have been given.


def folders(context: Preflight) -> Iterator[Finding]:
    """Give what is wrong with each dataset's place, domains and classes."""
    for inspection in context.inspections.values():
        yield from inspection.findings


def _reading_error(path: str) -> Exception | None:
    try:
        open_rgb(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return error
    return None


def pixel_depth(context: Preflight) -> Iterator[Finding]:
    """Open one image of each class, since a dataset of 12-bit or float images stops every job."""
    for dataset, listing in context.listings.items():
        if not listing or dataset not in declarations.own_datasets():
            continue
        for path in listing.samples():
            error = _reading_error(path)
            if isinstance(error, UserError):
                yield Finding("error", f"{dataset}: {error}")
                break


def _table_of_counts(dataset: str, by_domain: Mapping[str, Mapping[str, int]]) -> str:
    """Lay out a row for each class and a column for each domain, with their totals."""
    classes: dict[str, int] = {}
    for by_class in by_domain.values():
        classes.update(by_class)
    rows = []
    for name in classes:
        row = [by_class.get(name, 0) for by_class in by_domain.values()]
        rows.append([one_line(name), *row, sum(row)])
    totals = [sum(by_class.values()) for by_class in by_domain.values()]
    rows.append(["all", *totals, sum(totals)])
    header = list(map(one_line, [dataset, *by_domain, "all"]))
    return tabulate(rows, header, disable_numparse=[0])


def counts(context: Preflight) -> Iterator[Finding]:
    """Give a table of each dataset's images, by class and domain."""
    for dataset, listing in context.listings.items():
        try:
            found = listing.class_counts() if listing else label_counts(dataset, context.data_dir)
        except (OSError, RuntimeError, ValueError) as error:
            yield Finding("error", f"{dataset} cannot be built ({error}). Check the data_dir.")
        else:
            yield Finding("table", _table_of_counts(dataset, found))


def _unreadable(dataset: str, paths: Sequence[str], padded: bool) -> dict[str, Exception]:
    """Give the error of each image that cannot be read. `padded` admits those cut short."""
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
    """Read every image, and name those that are damaged."""
    for dataset, listing in context.listings.items():
        if not listing:
            continue
        paths = listing.paths()
        damaged = _unreadable(dataset, paths, padded=False)
        beyond_padding = _unreadable(dataset, list(damaged), padded=True)  # As DomainBed reads.
        for path in damaged:
            if path in beyond_padding:
                error = beyond_padding[path]
                text = f"{path} cannot be read ({error}). Replace it, or move it out."
                yield Finding("error", text)
            else:
                text = f"{path} is cut short, and will be padded. Replace it if you can."
                yield Finding("warning", text)
        if paths and not damaged:
            yield Finding("ok", f"{dataset}: all {len(paths):,} images can be read.")
