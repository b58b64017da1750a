"""What the user states about the columns of a features file."""

from collections.abc import Iterable, Sequence
from numbers import Integral

import msgspec
import numpy as np

from dare_domainbed.data.doubts import check_codes
from dare_domainbed.errors import UserError

Names = str | Sequence[str]  # One name, or several.


def as_names(option: str, given: Names) -> tuple[str, ...]:
    """Give the value of an option that takes one name or several, without repeats."""
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = []
    for name in names:
        if not isinstance(name, str | Integral):  # A DataFrame's columns may be numbered.
            raise UserError(f"--{option} takes names, and {name!r} is none.")
        texts.append(str(name))
    return tuple(dict.fromkeys(texts))


def _one_name(option: str, given: str | None) -> str | None:
    if given is None:
        return None
    names = as_names(option, given)
    if len(names) != 1 or not names[0].strip():
        raise UserError(f"--{option} takes the name of one column, not {given!r}.")
    return names[0]


class Columns(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user states about a features file. A head's record keeps it."""

    ignore: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    """Columns that are features, whatever they look like."""
    label: str | None = None
    """The column of labels, if it is not called `label`."""
    domain: str | None = None
    """The column of domains, if it is not called `domain`."""
    allow: tuple[str, ...] = ()
    """The codes of the findings that the user accepts."""

    @classmethod
    def from_options(
        cls,
        *,
        label_column: str | None = None,
        domain_column: str | None = None,
        ignore_columns: Names = (),
        feature_columns: Names = (),
        allow: Names = (),
    ) -> "Columns":
        """Check the options that a command, a function or a spec was given, and gather them."""
        codes = as_names("allow", allow)
        check_codes(codes)
        columns = cls(
            ignore=as_names("ignore_columns", ignore_columns),
            features=as_names("feature_columns", feature_columns),
            label=_one_name("label_column", label_column),
            domain=_one_name("domain_column", domain_column),
            allow=codes,
        )
        if among([columns.label_name], [columns.domain_name]).any():
            raise UserError(
                f"The column {columns.label_name} cannot hold both the label and the domain. Name "
                "two columns in --label_column and --domain_column."
            )
        return columns

    @property
    def label_name(self) -> str:
        return self.label or "label"

    @property
    def domain_name(self) -> str:
        return self.domain or "domain"

    def given_options(self) -> list[str]:
        """Give the names of the options that are not at their defaults."""
        values = {
            "label_column": self.label,
            "domain_column": self.domain,
            "ignore_columns": self.ignore,
            "feature_columns": self.features,
            "allow": self.allow,
        }
        return [option for option, value in values.items() if value]

    def require_features(self, has_features: bool) -> None:
        """Refuse these options in a command that was given no features file."""
        options = self.given_options()
        if options and not has_features:
            flags = " and ".join(f"--{option}" for option in options)
            raise UserError(f"{flags} can go with --features only.")


def among(names: Sequence[str], chosen: Sequence[str]) -> np.ndarray:
    """Say for each name whether it is one of the `chosen`, whatever its case."""
    wanted = {name.strip().casefold() for name in chosen}
    return np.array([name.strip().casefold() in wanted for name in names], bool)
