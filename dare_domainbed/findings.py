"""What a check found."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from dare_domainbed.errors import UserError


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "error"]
    """An error would crash a run or give wrong numbers."""
    text: str


def some(names: Iterable[object], most: int = 5) -> str:
    listed = list(map(str, names))
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def enforce(findings: Iterable[Finding]) -> None:
    errors = []
    for finding in dict.fromkeys(findings):
        if finding.level == "warning":
            warnings.warn(finding.text, stacklevel=2)
        elif finding.level == "error":
            errors.append(finding.text)
    if errors:
        raise UserError("\n".join(errors))
