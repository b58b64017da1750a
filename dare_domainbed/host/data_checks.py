"""What is wrong with a dataset's folder, as DomainBed would read it. No image is opened."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.findings import Finding, some
from dare_domainbed.host import declarations
from dare_domainbed.image_folders import VARIABLE, Listing, is_clutter, list_images, subfolders
from dare_domainbed.report.variants import MNIST_DATASETS

# Images and classes, as the DomainBed paper gives them.
PUBLISHED = {
    "PACS": (9_991, 7),
    "VLCS": (10_729, 5),
    "OfficeHome": (15_588, 65),
    "TerraIncognita": (24_788, 10),
    "DomainNet": (586_575, 345),
}
_TERRA_TODAY = 24_330
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation", "crossval", "full", "images"}
_WILDS_FOLDERS = {"WILDSCamelyon": "camelyon17_v*", "WILDSFMoW": "fmow_v*"}


@dataclass(frozen=True)
class DataReport:
    findings: list[Finding]
    listing: Listing | None = None


def check_name(dataset: str) -> None:
    known = [*declarations.builtin_datasets(), *declarations.own_datasets()]
    if dataset not in known:
        hint = f"A folder of your own is declared under [folders] in a spec, or in {VARIABLE}."
        raise UserError(f"{unknown_name('dataset', dataset, known)} {hint}")


def _error(text: str) -> Finding:
    return Finding("error", text)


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


def _all_deeper(listing: Listing, domains: Sequence[str]) -> bool:
    """Whether every class of these domains begins with a subfolder, rather than an image."""
    return all(
        os.path.dirname(paths[0]) != str(listing.root / domain / name)
        for domain in domains
        for name, paths in listing.images[domain].items()
        if paths
    )


def _nesting(dataset: str, listing: Listing) -> Iterator[Finding]:
    domains = [name for name in listing.images if not is_clutter(name)]
    remedy = "The layout must be domain/class/image."
    if len(domains) == 1:
        yield _error(
            f"{dataset}: {listing.root} holds only the folder {domains[0]}, which would be the "
            f"only domain. If it is an extra level, move its contents up. {remedy}"
        )
    elif not any(listing.counts().values()):
        yield _error(f"{dataset}: {listing.root} has no images at the right depth. {remedy}")
    elif {name.lower() for name in domains} <= _SPLIT_NAMES and _all_deeper(listing, domains):
        yield _error(
            f"{dataset}: {some(domains)} in {listing.root} would be the domains, and the folders "
            f"inside them the classes. Point to one of them instead. {remedy}"
        )
    else:
        wrapped = []
        for domain in domains:
            classes = [name for name, paths in listing.images[domain].items() if paths]
            deeper = _all_deeper(listing, [domain])
            splits = {name.lower() for name in classes} <= _SPLIT_NAMES
            if classes and deeper and (len(classes) == 1 or splits):
                wrapped.append(f"{domain}/{classes[0]}")
        if wrapped:
            yield _error(
                f"{dataset}: there is an extra level between domains and classes, at "
                f"{some(wrapped)} in {listing.root}. Move the class folders up. {remedy}"
            )
        elif _all_deeper(listing, domains):
            yield Finding(
                "warning",
                f"{dataset}: the classes would be {some(listing.classes)}, but their images lie in "
                f"further subfolders. If those are the classes, remove a level. {remedy}",
            )


def _clutter(dataset: str, listing: Listing) -> Iterator[Finding]:
    stray = [name for name in listing.images if is_clutter(name)]
    for domain in sorted(listing.images.keys() - set(stray)):
        for name, paths in listing.images[domain].items():
            start = len(str(listing.root)) + 1
            if is_clutter(name):
                stray.append(f"{domain}/{name}")
            else:
                stray += [path[start:] for path in paths if f"{os.sep}." in path[start:]]
    if stray:
        yield _error(
            f"{dataset}: DomainBed would take {some(stray)} for a domain, a class or an image. "
            f"Move that out of {listing.root}."
        )


def _abbreviates(short: str, folder: str) -> bool:
    return re.match(".*".join(map(re.escape, short)), folder, re.IGNORECASE) is not None


def _domains(dataset: str, listing: Listing, expected: Sequence[str]) -> Iterator[Finding]:
    found = list(listing.images)
    if len(found) != len(expected):
        yield _error(
            f"{dataset} has the {len(expected)} domains {', '.join(expected)}, but DomainBed "
            f"would take each of the {len(found)} folders in {listing.root} for one: "
            f"{some(found, 12)}. Move stray folders out, or restore the missing ones."
        )
    elif not all(map(_abbreviates, expected, found)):
        yield Finding(
            "warning",
            f"{dataset}: the folders {', '.join(found)} will be printed, in that order, as "
            f"{', '.join(expected)}. If that mislabels them, rename them so that they sort right.",
        )


def _classes(dataset: str, listing: Listing, own: bool) -> Iterator[Finding]:
    if clash := listing.lookalikes():
        yield _error(f"{dataset}: {clash}")
        return
    classes = listing.classes
    if len(classes) < 2:
        yield _error(f"{dataset}: {listing.root} has fewer than two classes. Add their folders.")
    for domain, images in listing.images.items():
        if not any(images.values()):
            yield _error(
                f"{dataset}: {listing.root / domain} would be a domain, but has no class folder "
                "with images. Move it out, or fill it."
            )
        elif absent := [name for name in classes if not images.get(name)]:
            lacks = f"{dataset}: the domain {domain} has no images of {some(absent)}."
            if own:
                yield Finding("warning", f"{lacks} Labels are unaffected; check that it is meant.")
            else:
                yield _error(
                    f"{lacks} DomainBed would shift its labels, or stop. Restore the class, remove "
                    "it everywhere if it is a stray folder, or declare the data as your own."
                )


def _published(dataset: str, listing: Listing) -> Iterator[Finding]:
    found = sum(listing.counts().values()), len(listing.classes)
    if dataset in PUBLISHED and found != PUBLISHED[dataset]:
        images, classes = PUBLISHED[dataset]
        remedy = "Download it again, or say so beside your results."
        if (dataset, found[0]) == ("TerraIncognita", _TERRA_TODAY):
            remedy = "That is what today's download yields; say so beside your results."
        yield Finding(
            "warning",
            f"{dataset} has {found[0]:,} images in {found[1]} classes here, but {images:,} in "
            f"{classes} in the published results. {remedy}",
        )


def check_listing(dataset: str, listing: Listing, *, own: bool) -> list[Finding]:
    """Report the outermost fault alone, since the inner ones follow from it."""
    layers = [_nesting(dataset, listing)]
    if not own:
        layers.append(_clutter(dataset, listing))
        if expected := declarations.environments(dataset):
            layers.append(_domains(dataset, listing, expected))
    findings: list[Finding] = []
    for layer in (*layers, _classes(dataset, listing, own), _published(dataset, listing)):
        findings += layer
        if any(finding.level == "error" for finding in findings):
            break
    return findings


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


def check_dataset(dataset: str, data_dir: Path | None, holdout_fraction: float = 0.2) -> DataReport:
    check_name(dataset)
    own = dataset in declarations.own_datasets()
    if not own and not declarations.builtin_datasets()[dataset].needs_data:
        return DataReport([])
    if not own and data_dir is None:
        return DataReport([_error(f"{dataset} needs a data_dir. Give --data_dir.")])
    folder = declarations.image_folder(dataset, data_dir)
    if folder is None:
        return DataReport(list(_other_data(dataset, data_dir or Path())))
    if not folder.is_dir():
        remedy = " Correct its declaration." if own else _where_instead(folder)
        return DataReport([_error(f"{dataset}: there is no folder {folder}.{remedy}")])
    try:
        listing = list_images(folder, clutter=not own)
    except UserError as error:
        return DataReport([_error(f"{dataset}: {error}")])
    findings = check_listing(dataset, listing, own=own)
    if not any(finding.level == "error" for finding in findings):
        findings += _too_small(dataset, listing, holdout_fraction)
    return DataReport(findings, listing)
