"""What is wrong with a folder of images, as DomainBed would read it. No image is decoded."""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from dare_domainbed.data.copies import copied_images
from dare_domainbed.data.doubts import Doubt, refuse_unless_allowed
from dare_domainbed.data.image_folders import Listing, is_clutter, misplaced_folders, same_domains
from dare_domainbed.data.label_sets import (
    RELABEL,
    doubts_of_labels,
    label_mismatch,
    lookalikes,
    naming_fault,
)
from dare_domainbed.notices import Finding, abridged, enforce, warn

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
    """Say whether every class of these domains begins with a subfolder, rather than an image."""
    for domain in domains:
        for name, paths in listing.images[domain].items():
            if paths and os.path.dirname(paths[0]) == str(listing.root / domain / name):
                return False
    return True


def _filled_classes(listing: Listing) -> dict[str, list[str]]:
    """Give the classes that have images, for each domain."""
    filled = {}
    for domain, classes in listing.images.items():
        filled[domain] = [name for name, paths in classes.items() if paths]
    return filled


def _extra_levels(listing: Listing, domains: Sequence[str]) -> list[str]:
    """Give the folders that stand between a domain and its classes, such as `train`."""
    levels = []
    filled = _filled_classes(listing)
    for domain in domains:
        classes = filled[domain]
        are_splits = {name.lower() for name in classes} <= _SPLIT_NAMES
        if classes and _all_deeper(listing, [domain]) and (len(classes) == 1 or are_splits):
            levels.append(f"{domain}/{classes[0]}")
    return levels


def _nesting(listing: Listing, to_compare: bool) -> Iterator[Finding]:
    """Find a level of folders too many or too few."""
    if listing.is_from_a_table:
        if to_compare and len(listing.images) < 2:
            yield _error(f"{listing.root} must list images of two or more domains.")
        return
    domains = [name for name in listing.images if not is_clutter(name)]
    all_deeper = _all_deeper(listing, domains)
    extra_levels = _extra_levels(listing, domains)
    remedy = "The layout must be domain/class/image."
    if len(domains) == 1 and (to_compare or all_deeper):
        yield _error(
            f"{listing.root} holds only the folder {domains[0]}, which would be the "
            f"only domain. If it is an extra level, move its contents up. {remedy}"
        )
    elif not any(listing.counts().values()):
        yield _error(f"{listing.root} has no images at the right depth. {remedy}")
    elif {name.lower() for name in domains} <= _SPLIT_NAMES and all_deeper:
        yield _error(
            f"{abridged(domains)} in {listing.root} would be the domains, and the folders "
            f"inside them the classes. Point to one of them instead. {remedy}"
        )
    elif extra_levels:
        yield _error(
            "there is an extra level between domains and classes, at "
            f"{abridged(extra_levels)} in {listing.root}. Move the class folders up. {remedy}"
        )
    elif all_deeper:
        yield Finding(
            "warning",
            f"the classes would be {abridged(listing.classes)}, but their images lie in "
            f"further subfolders. If those are the classes, remove a level. {remedy}",
        )


def _clutter(listing: Listing) -> Iterator[Finding]:
    """Find hidden files and folders, which DomainBed's own datasets would read."""
    stray = [name for name in listing.images if is_clutter(name)]
    start = len(str(listing.root)) + 1
    for domain in sorted(listing.images.keys() - set(stray)):
        for name, paths in listing.images[domain].items():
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
    """Find folders that are not the domains that DomainBed expects, in its order."""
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


def _names(listing: Listing, own: bool) -> Iterator[Finding]:
    """Find names of classes and domains that would give wrong labels."""
    clash = lookalikes(listing.images) or lookalikes({"the domains": listing.images})
    if clash:
        yield _error(
            f"in {listing.root}, names differ only by case, Unicode form or spaces: {clash}. "
            "Rename them to match."
        )
    elif own:
        filled = _filled_classes(listing)
        mismatch = label_mismatch(filled)
        if mismatch:
            yield _error(f"the domains' labels do not match. {mismatch} {RELABEL}")
        elif naming_fault(filled):
            yield _error(naming_fault(filled))


def _classes(listing: Listing, own: bool) -> Iterator[Finding]:
    """Find domains that lack classes."""
    classes = listing.classes
    if len(classes) < 2:
        yield _error(f"{listing.root} has fewer than two classes. Add their folders.")
    for domain, images in listing.images.items():
        absent = [name for name in classes if not images.get(name)]
        if not any(images.values()):
            yield _error(
                f"{listing.root / domain} would be a domain, but has no class folder "
                "with images. Move it out, or fill it."
            )
        elif absent:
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
    """Find counts of images or classes that differ from the published ones."""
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


def _until_first_error(dataset: str, checks: Sequence[Iterator[Finding]]) -> list[Finding]:
    """Run checks until one finds an error, since later ones would only repeat it."""
    findings: list[Finding] = []
    for check in checks:
        findings += [Finding(finding.level, f"{dataset}: {finding.text}") for finding in check]
        if any(finding.level == "error" for finding in findings):
            break
    return findings


def faults_of(
    dataset: str, listing: Listing, *, own: bool, domains: Sequence[str] | None = None
) -> list[Finding]:
    """Give what is wrong with a sweep's dataset. `own`: it is the user's, and not DomainBed's."""
    checks = [_nesting(listing, to_compare=True)]
    if not own:
        checks.append(_clutter(listing))
    if domains:
        checks.append(_domains(listing, domains))
    checks += [_names(listing, own), _classes(listing, own)]
    if own:
        checks.append(_copies(listing))
    checks.append(_published(dataset, listing))
    return _until_first_error(dataset, checks)


def check_images_of_a_model(listing: Listing, allowed: Collection[str]) -> None:
    """Refuse images that `fit` cannot learn from, and doubtful ones unless they are allowed."""
    layout = [_nesting(listing, to_compare=False), _classes(listing, own=True)]
    enforce(_until_first_error("The images", layout))
    doubts = list(doubts_of_labels(_filled_classes(listing)))
    for finding in copied_images(listing):
        if finding.level == "error":
            doubts.append(Doubt(finding.text, "repeated-rows"))
        else:
            warn(f"The images: {finding.text}")
    refuse_unless_allowed(listing.root, doubts, allowed)
