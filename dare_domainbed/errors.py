"""The error for a user's mistake, and help in wording it."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can correct. The command line prints it and exits with 2."""


def unknown_name(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """Build the error for a name that is not among `valid`, with the nearest one that is."""
    by_lower = {choice.lower(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    choices = ", ".join(sorted(by_lower.values())) or "none"
    return UserError(f"Unknown {kind} {name!r}.{hint} Valid: {choices}.")
