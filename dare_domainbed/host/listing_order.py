"""The order of a dataset's files, where DomainBed takes it from the directory without sorting."""

import os
from collections.abc import Iterator
from typing import Any

from dare_domainbed.files import json_digest

LISTING_ORDER = "listing_order"


def _names(part: Any) -> Iterator[str]:
    yield from map(os.path.basename, getattr(part, "image_paths", ()))
    for inner in getattr(part, "datasets", ()):
        yield from _names(inner)


def listing_order(dataset: Any) -> str:
    """Give a hash of that order, or nothing for a dataset whose files are sorted."""
    names = list(_names(dataset))
    return json_digest(names) if names else ""
