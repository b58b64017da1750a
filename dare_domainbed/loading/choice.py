"""Which loader a job asks for, and whether this machine can run it."""

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dare_domainbed.errors import UserError

if TYPE_CHECKING:
    from dare_domainbed.loading.feed import Feed
    from dare_domainbed.loading.inputs import ImageFiles

LOADER = "loader"  # The name of the hparam.
STOCK = "stock"
FAST = "fast"


def asks_for_fast(hparams: Mapping[str, Any]) -> bool:
    """Say whether these hparams choose the fast loader."""
    return hparams.get(LOADER) == FAST


def require_opencv() -> None:
    """Refuse to go on if OpenCV, which the fast loader needs, cannot be imported."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise UserError(
            f'loader = "fast" needs OpenCV, which cannot be imported: {error}. Any build of it '
            "will do. If you have none, run `pip install 'dare-domainbed[fast]'`."
        ) from error


def open_feed(domains: Sequence["ImageFiles"], n_workers: int | None, hold: bool) -> "Feed":
    """Make a feed. Its module imports OpenCV, which only those who ask for it must have."""
    require_opencv()
    from dare_domainbed.loading.feed import Feed

    return Feed(domains, n_workers, hold)
