"""Progress bars that also suit a log file."""

import sys
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 30


def progress_bar(items: Any = None, desc: str = "", *, leave: bool = True, **options: Any) -> tqdm:
    """In a log, a bar is redrawn rarely, and a passing one shows only if it is slow."""
    if not sys.stderr.isatty():
        options.update(mininterval=_LOG_SECONDS, maxinterval=10 * _LOG_SECONDS)
        options.update(delay=0 if leave else _LOG_SECONDS)
        options.update(position=0)  # A bar below another would write codes that move the cursor.
    return tqdm(items, desc, leave=leave, **options)
