"""Noticing examples that a dataset holds more than once."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.files import file_digest
from dare_domainbed.notices import Finding

# Published datasets have a few copies too: Office-31's are 2% of its images.
_FEW, _MANY_BETWEEN, _MANY_WITHIN = 0.01, 0.02, 0.2
_LEAST_COPIES = 3
_FILES_COMPARED = 4_000
_NARROW = 64


def _copies(examples: Sequence[Hashable], domains: Sequence[str], what: str) -> Iterator[Finding]:
    held = defaultdict(set)
    for example, domain in zip(examples, domains, strict=True):
        held[domain].add(example)
    holders = Counter(example for own in held.values() for example in own)
    remedy = "Keep one copy of each example."
    for name, own in sorted(held.items()):
        shared = {example for example in own if holders[example] > 1}
        if len(shared) >= max(_LEAST_COPIES, _MANY_BETWEEN * len(own)):
            other = max(sorted(held.keys() - {name}), key=lambda d: len(held[d] & shared))
            yield Finding(
                "error",
                f"{len(shared) / len(own):.0%} of the {what} of {name} are also in other domains, "
                f"such as {other}, so copies of held-out {what} would be trained on. {remedy}",
            )
            return
    if (share := 1 - len(holders) / len(examples)) > _FEW:
        many = share > _MANY_WITHIN and len(examples) - len(holders) >= _LEAST_COPIES
        yield Finding(
            "error" if many else "warning",
            f"{share:.0%} of the {what} repeat another, and copies that fall on both sides of a "
            f"split flatter the validation accuracy. {remedy}",
        )


def _hashes(X: np.ndarray) -> list[int]:
    return [hash(row.tobytes()) for row in X]


def _n_distinct(X: np.ndarray) -> int:
    return len(set(_hashes(X)))


def _by_chance(X: np.ndarray, hashes: Sequence[int]) -> bool:
    """Say whether the table has so few possible rows that different examples would be equal."""
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    shuffled = partial(np.random.default_rng(0).permuted, axis=0)
    if X.shape[1] <= _NARROW and len(X) - _n_distinct(shuffled(X)) > (len(X) - len(firsts)) / 2:
        return True
    # Shuffling misjudges columns that depend on each other, such as one-hot ones. But where those
    # make rows equal by chance, many of the other rows are equal in half of their columns.
    halves = np.array_split(X[firsts], 2, axis=1)
    if max(map(_n_distinct, halves)) > len(firsts) - (counts > 1).sum() / 3:
        return False
    depend = (_n_distinct(half) < 0.9 * _n_distinct(shuffled(half)) for half in halves)
    return bool((counts > 1).mean() < 0.9 or any(depend))


def copied_rows(features: Features) -> list[Finding]:
    hashes = _hashes(features.X)
    found = list(_copies(hashes, [features.domain_names[d] for d in features.domain], "rows"))
    return [] if found and _by_chance(features.X, hashes) else found


def copied_images(listing: Listing) -> Iterator[Finding]:
    """Copies have one size, so a sample of the sizes shows their share in a large dataset."""
    files = [
        (os.path.getsize(path), path, domain)
        for domain, classes in listing.images.items()
        for paths in classes.values()
        for path in paths
    ]
    # The remainder mixes small files with large ones.
    files.sort(key=lambda file: (file[0] % 251, file[0], os.path.basename(file[1])))
    del files[_FILES_COMPARED:]
    sizes = Counter(size for size, _, _ in files)
    contents = [file_digest(Path(path)) if sizes[size] > 1 else path for size, path, _ in files]
    return _copies(contents, [domain for _, _, domain in files], "images")
