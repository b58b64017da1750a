"""Noticing examples that a dataset holds more than once."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.files import file_digest
from dare_domainbed.notices import Finding

# Shares of the examples. Published datasets have a few copies too: 2% in Office-31.
_FEW = 0.01
_MANY_BETWEEN_DOMAINS = 0.02
_MANY_IN_ALL = 0.2
_LEAST_COPIES = 3
_FILES_COMPARED = 4_000
# In a table with more columns, shuffling them shows nothing about equal rows.
_NARROW = 64
_REMEDY = "Keep one copy of each example."


def _copies(examples: Sequence[Hashable], domains: Sequence[str], what: str) -> list[Finding]:
    """Give a finding if many examples are in several domains, or else if many repeat at all."""
    examples_of: dict[str, set[Hashable]] = defaultdict(set)
    for example, domain in zip(examples, domains, strict=True):
        examples_of[domain].add(example)
    n_domains: Counter[Hashable] = Counter()
    for own in examples_of.values():
        n_domains.update(own)
    for name, own in sorted(examples_of.items()):
        shared = {example for example in own if n_domains[example] > 1}
        if len(shared) >= max(_LEAST_COPIES, _MANY_BETWEEN_DOMAINS * len(own)):
            others = sorted(examples_of.keys() - {name})
            other = max(others, key=lambda domain: len(examples_of[domain] & shared))
            text = (
                f"{len(shared) / len(own):.0%} of the {what} of {name} are also in other domains, "
                f"such as {other}, so copies of held-out {what} would be trained on. {_REMEDY}"
            )
            return [Finding("error", text)]
    n_repeats = len(examples) - len(n_domains)
    share = n_repeats / len(examples)
    if share <= _FEW:
        return []
    text = (
        f"{share:.0%} of the {what} repeat another, and copies that fall on both sides of a "
        f"split flatter the validation accuracy. {_REMEDY}"
    )
    are_many = share > _MANY_IN_ALL and n_repeats >= _LEAST_COPIES
    return [Finding("error" if are_many else "warning", text)]


def _hashes(X: np.ndarray) -> list[int]:
    return [hash(row.tobytes()) for row in X]


def _n_distinct(X: np.ndarray) -> int:
    return len(set(_hashes(X)))


def _shuffled(X: np.ndarray) -> np.ndarray:
    """Shuffle each column by itself."""
    return np.random.default_rng(0).permuted(X, axis=0)


def _are_equal_by_chance(X: np.ndarray, hashes: Sequence[int]) -> bool:
    """Say whether the table has so few possible rows that different examples would be equal."""
    _, first_rows, counts = np.unique(hashes, return_index=True, return_counts=True)
    n_repeats = len(X) - len(first_rows)
    if X.shape[1] <= _NARROW and len(X) - _n_distinct(_shuffled(X)) > n_repeats / 2:
        return True
    # Shuffling misjudges columns that depend on each other, such as one-hot ones. But where those
    # make rows equal by chance, many of the other rows are equal in half of their columns.
    halves = np.array_split(X[first_rows], 2, axis=1)
    if max(map(_n_distinct, halves)) > len(first_rows) - (counts > 1).sum() / 3:
        return False
    if (counts > 1).mean() < 0.9:
        return True
    return any(_n_distinct(half) < 0.9 * _n_distinct(_shuffled(half)) for half in halves)


def copied_rows(features: Features) -> list[Finding]:
    """Give a finding if more rows are equal than chance would make so."""
    if _n_distinct(features.X[:, :_NARROW]) == len(features.X):  # This is quick, and usual.
        return []
    hashes = _hashes(features.X)
    findings = _copies(hashes, [features.domain_names[env] for env in features.domain], "rows")
    if findings and _are_equal_by_chance(features.X[:, _varies(features.X)], hashes):
        return []
    return findings


def _varies(X: np.ndarray) -> np.ndarray:
    return (X[:1] != X).any(0)


def copied_images(listing: Listing) -> list[Finding]:
    """Give a finding if many image files are equal.

    Copies have one size, so a sample of the sizes shows their share in a large dataset.
    """
    files = []
    for domain, classes in listing.images.items():
        for paths in classes.values():
            files += [(os.path.getsize(path), path, domain) for path in paths]
    # The remainder mixes small files with large ones.
    files.sort(key=lambda file: (file[0] % 251, file[0], os.path.basename(file[1])))
    del files[_FILES_COMPARED:]
    n_of_size = Counter(size for size, _, _ in files)
    contents, domains = [], []
    for size, path, domain in files:
        contents.append(file_digest(Path(path)) if n_of_size[size] > 1 else path)
        domains.append(domain)
    return _copies(contents, domains, "images")
