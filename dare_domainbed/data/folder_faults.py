"""What is wrong with a folder of images, as DomainBed would read it. No image is decoded."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from dare_domainbed.data.copies import copied_images
from dare_domainbed.data.image_folders import Listing, is_clutter
from dare_domainbed.data.label_sets import (
    RELABEL,
    label_mismatch,
    lookalikes,
    misplaced_folders,
    naming_fault,
    same_domains,
)
from dare_domainbed.data.manifests import is_manifest
from dare_domainbed.notices import Finding, abridged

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
_error = partial(Finding, "error")


def _all_deeper(listing: Listing, domains: Sequence[str]) -> bool:
    """Whether every class of these domains begins with a subfolder, rather than an image."""
    return all(
        os.path.dirname(paths[0]) != str(listing.root / domain / name)
        for domain in domains
        for name, paths in listing.images[domain].items()
        if paths
    )


def _nesting(listing: Listing, to_compare: bool) -> Iterator[Finding]:
    domains = [name for name in listing.images if not is_clutter(name)]
    remedy = "The layout must be domain/class/image."
    if is_manifest(listing.root):
        if to_compare and len(listing.images) < 2:
            yield _error(f"{listing.root} must list images of two or more domains.")
    elif len(domains) == 1 and (to_compare or _all_deeper(listing, domains)):
        yield _error(
            f"{listing.root} holds only the folder {domains[0]}, which would be the "
            f"only domain. If it is an extra level, move its contents up. {remedy}"
        )
    elif not any(listing.counts().values()):
        yield _error(f"{listing.root} has no images at the right depth. {remedy}")
    elif {name.lower() for name in domains} <= _SPLIT_NAMES and _all_deeper(listing, domains):
        yield _error(
            f"{abridged(domains)} in {listing.root} would be the domains, and the folders "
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
                "there is an extra level between domains and classes, at "
                f"{abridged(wrapped)} in {listing.root}. Move the class folders up. {remedy}"
            )
        elif _all_deeper(listing, domains):
            yield Finding(
                "warning",
                f"the classes would be {abridged(listing.classes)}, but their images lie in "
                f"further subfolders. If those are the classes, remove a level. {remedy}",
            )


def _clutter(listing: Listing) -> Iterator[Finding]:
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
            f"DomainBed would take {abridged(stray)} for a domain, a class or an image. "
            f"Move that out of {listing.root}."
        )


def _domains(listing: Listing, expected: Sequence[str]) -> Iterator[Finding]:
    found = list(listing.images)
    if len(found) != len(expected):
        yield _error(
            f"it has the {len(expected)} domains {', '.join(expected)}, but DomainBed "
            f"would take each of the {len(found)} folders in {listing.root} for one: "
            f"{abridged(found, 12)}. Move stray folders out, or restore the missing ones."
        )
    elif not same_domains(expected, found):
        misplaced = misplaced_folders(expected, found)
        yield Finding(
            "error" if misplaced else "warning",
            f"the folders {', '.join(found)} do not match DomainBed's names "
            f"{', '.join(expected)}, which its own collector prints in that order. Rename them.",
        )


def _classes(listing: Listing, own: bool) -> Iterator[Finding]:
    if clash := lookalikes(listing.images) or lookalikes({"the domains": listing.images}):
        yield _error(
            f"in {listing.root}, names differ only by case, Unicode form or spaces: {clash}. "
            "Rename them to match."
        )
        return
    classes = listing.classes
    filled = {d: [name for name in of if of[name]] for d, of in listing.images.items()}
    if own and (mismatch := label_mismatch(filled)):
        yield _error(f"the domains' labels do not match. {mismatch} {RELABEL}")
    elif own and (fault := naming_fault(filled)):
        yield _error(fault)
    if len(classes) < 2:
        yield _error(f"{listing.root} has fewer than two classes. Add their folders.")
    for domain, images in listing.images.items():
        if not any(images.values()):
            yield _error(
                f"{listing.root / domain} would be a domain, but has no class folder "
                "with images. Move it out, or fill it."
            )
        elif absent := [name for name in classes if not images.get(name)]:
            lacks = f"the domain {domain} has no images of {abridged(absent)}."
            if own:
                yield Finding("warning", f"{lacks} Check that it is meant.")
            else:
                yield _error(
                    f"{lacks} DomainBed would shift its labels, or stop. Restore the class, remove "
                    "it everywhere if it is a stray folder, or declare the data as your own."
                )


def _copies(listing: Listing) -> Iterator[Finding]:
    try:
        yield from copied_images(listing)
    except OSError as error:
        yield _error(f"{error.filename} cannot be read: {error.strerror}.")


def _published(dataset: str, listing: Listing) -> Iterator[Finding]:
    found = sum(listing.counts().values()), len(listing.classes)
    if dataset in PUBLISHED and found != PUBLISHED[dataset]:
        images, classes = PUBLISHED[dataset]
        remedy = "Download it again, or say so beside your results."
        if (dataset, found[0]) == ("TerraIncognita", _TERRA_TODAY):
            remedy = "That is what today's download yields; say so beside your results."
        yield Finding(
            "warning",
            f"it has {found[0]:,} images in {found[1]} classes here, but {images:,} in "
            f"{classes} in the published results. {remedy}",
        )


def faults_of(
    dataset: str,
    listing: Listing,
    *,
    own: bool,
    domains: Sequence[str] | None = None,
    to_compare: bool = True,
) -> list[Finding]:
    """Report the outermost fault alone. Only comparing heads needs a second domain."""
    layers = [_nesting(listing, to_compare)]
    layers += [] if own else [_clutter(listing)]
    layers += [_domains(listing, domains)] if domains else []
    layers += [_classes(listing, own)]
    layers += [_copies(listing)] if own else []
    findings: list[Finding] = []
    for layer in (*layers, _published(dataset, listing)):
        findings += [Finding(one.level, f"{dataset}: {one.text}") for one in layer]
        if any(finding.level == "error" for finding in findings):
            break
    return findings
