"""Which loader a job asks for, and whether this machine can run it."""

import importlib
from collections.abc import Mapping
from typing import Any

from dare_domainbed.errors import UserError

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
