"""Anyone's features: a file with every domain, a folder with a file for each, or a DataFrame."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dare_domainbed.data.array_files import READERS, read_arrays, refuse_other_formats
from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.feature_checks import check_features
from dare_domainbed.data.features import DATAFRAME, LARGEST_VALUE, Features, FileContents
from dare_domainbed.data.image_folders import is_clutter
from dare_domainbed.data.stored_features import origin_of, read_stored
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged

if TYPE_CHECKING:
    import pandas as pd

    from dare_domainbed.data.tabular.training import LabelledTable

MAX_FEATURES = 65_536
MAX_DOMAINS = 100
_MAX_DOMAINS_OF_A_MODEL = 10_000
MAX_CLASSES = 50_000
TABLES = (".csv", ".tsv")

_OTHER_SPELLINGS = {
    "X": ("x", "fts", "fea", "feas", "features"),
    "y": ("Y", "labels", "label", "gnd"),
    "domain": ("domains",),
}
_OPTIONAL = ("class_names", "domain_names", "row_names")
_NOTHING_STATED = Columns()


@dataclass(frozen=True)
class FeatureFile:
    """What a file holds. Only those that this package wrote can say what their network saw."""

    features: Features
    seen_domains: Sequence[int] | None = ()
    """None: it is one of ours, perhaps of a fine-tuned network, but too old to say."""
    n_unnamed: int = 0
    """The width of an array, with any ignored columns. A table's columns have names."""
    missing_codes: Mapping[str, list[float]] = field(default_factory=dict)
    """The numbers that stood for a missing value in a table, by column."""


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES and not path.is_dir()


def _named_arrays(path: Path, needed: Sequence[str]) -> dict[str, Any]:
    """Give a file's arrays under their usual names, and refuse it if one is `needed` and absent."""
    wanted = set(_OPTIONAL)
    for name, spellings in _OTHER_SPELLINGS.items():
        wanted.update([name, *spellings])
    held = read_arrays(path, wanted)
    arrays = {name: held[name] for name in _OPTIONAL if name in held}
    lacking = []
    for name, spellings in _OTHER_SPELLINGS.items():
        found = [name] if name in held else [other for other in spellings if other in held]
        if len(found) > 1:
            raise UserError(f"{path} has {' and '.join(found)}, and either may be {name}.")
        if found:
            arrays[name] = held[found[0]]
        elif name in needed:
            lacking.append(name)
    if lacking:
        raise UserError(
            f"{path} lacks {', '.join(lacking)}. It has: {abridged(held, 20) or 'nothing'}. Save "
            f"it again with an array named {' and one named '.join(lacking)}."
        )
    return arrays


def _as_labels(path: Path, name: str, values: np.ndarray, n_rows: int) -> np.ndarray:
    """Give an array of labels or domains as a flat one of whole numbers or text."""
    if values.shape not in ((n_rows,), (n_rows, 1), (1, n_rows)):
        raise UserError(
            f"In {path}, {name} has the shape {values.shape}; X has {n_rows} rows. It must hold "
            "one label for each. Of one-hot labels, save argmax(1)."
        )
    values = values.ravel()
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise UserError(f"In {path}, {name} has NaN or fractions. It must hold labels.")
        return values.astype(np.int64)
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "replace")
    return values


def _check_shape(place: object, X: np.ndarray) -> None:
    """Refuse an `X` that is no matrix of numbers, or is too wide."""
    if X.ndim != 2 or X.dtype.kind not in "fiub" or not X.size or X.shape[1] > MAX_FEATURES:
        raise UserError(
            f"In {place}, X is {X.dtype} of shape {X.shape}. It must hold numbers: a row for each "
            f"example, and at most {MAX_FEATURES:,} columns."
        )


def _check_values(path: Path, X: np.ndarray, columns: Sequence[str]) -> None:
    """Refuse an array that has NaN, infinity or a huge value."""
    is_usable = (X.min(1).astype(float) > -LARGEST_VALUE) & (X.max(1).astype(float) < LARGEST_VALUE)
    if not is_usable.all():
        row = is_usable.argmin()
        column = columns[(abs(X[row].astype(float)) < LARGEST_VALUE).argmin()]
        raise UserError(
            f"In {path}, row {row} of X has NaN, infinity or a huge value in the column {column}. "
            "Correct it, or leave the column out with --ignore_columns."
        )


def _our_arrays(path: Path) -> tuple[dict[str, Any], list[int] | None]:
    """Give the arrays of a file that this package wrote, and the domains that its network saw."""
    stored = read_stored(path)
    features = stored.features
    arrays = {
        "X": features.X,
        "y": features.y,
        "domain": features.domain,
        "class_names": np.array(features.class_names) if features.class_names else None,
        "domain_names": np.array(features.domain_names) if features.domain_names else None,
        "row_names": features.row_names,
    }
    if stored.seen_domains is None:
        return arrays, None
    is_seen = np.isin(np.unique(features.domain), stored.seen_domains)
    return arrays, np.flatnonzero(is_seen).tolist()


def _read_array_file(path: Path, needs_domains: bool, columns: Columns) -> FileContents:
    """Read a file of arrays, less the ignored columns. Without domains, it is one domain."""
    if columns.label or columns.domain:
        raise UserError(
            f"{path} holds arrays, whose labels are y and domain. --label_column and "
            "--domain_column go with a table only."
        )
    is_ours = origin_of(path) is not None
    if is_ours:
        arrays, seen_domains = _our_arrays(path)
    else:
        arrays = _named_arrays(path, ["X", "y", "domain"] if needs_domains else ["X", "y"])
        seen_domains = []
    X = arrays["X"]
    _check_shape(path, X)
    all_columns = list(map(str, range(X.shape[1])))
    ignored = among(all_columns, columns.ignore)
    if ignored.all():
        raise UserError(f"--ignore_columns leaves no feature of {path}.")
    if ignored.any():
        X = X[:, ~ignored]
    used_columns = np.array(all_columns)[~ignored].tolist()
    _check_values(path, X, used_columns)
    return FileContents(
        X,
        _as_labels(path, "y", arrays["y"], len(X)),
        _as_labels(path, "domain", arrays.get("domain", np.zeros(len(X), int)), len(X)),
        used_columns,
        all_columns,
        class_names=arrays.get("class_names"),
        domain_names=arrays.get("domain_names"),
        row_names=arrays.get("row_names"),
        is_ours=is_ours,
        seen_domains=seen_domains,
    )


def _domain_files(folder: Path) -> list[Path]:
    """Give the features files of a folder, which must be two or more."""
    held = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    files = [path for path in held if path.suffix.lower() in (*READERS, *TABLES)]
    if len({path.stem for path in files}) < max(len(files), 2):
        _refuse_unread_domains(folder, files)
        raise UserError(
            f"{folder} must hold one features file for each of two or more domains. It has: "
            f"{abridged((path.name for path in held), 20) or 'nothing'}."
        )
    return files


def _refuse_unread_domains(folder: Path, files: Sequence[Path]) -> None:
    """Refuse a file in another format, which would be a domain that is left out in silence."""
    refuse_other_formats(folder)  # Parquet is often written as a folder.
    domains = {file.stem for file in files}
    for path in sorted(folder.iterdir()):
        if not is_clutter(path.name) and path.stem not in domains:
            refuse_other_formats(path)


def _table_among_arrays(path: Path, columns: Columns) -> FileContents:
    """Read a table whose neighbours are arrays, so that its columns count by their places."""
    from dare_domainbed.data.tabular import training

    contents = training.numbers_only(training.read_labelled(path, columns, False), columns)
    _check_shape(path, contents.X)
    _check_values(path, contents.X, contents.columns)
    return contents


def _read_arrays_of_folder(folder: Path, files: Sequence[Path], columns: Columns) -> FileContents:
    """Read a folder with a file for each domain, whose columns count by their places."""
    parts = []
    for path in files:
        if is_table(path):
            part = _table_among_arrays(path, columns)
        else:
            part = _read_array_file(path, False, columns)
        if len(np.unique(part.domain)) > 1:
            raise UserError(
                f"{path} holds several domains, but each file of a folder is one domain. Name the "
                "file itself, with all rows in it."
            )
        parts.append(part)
    widths = {path.name: part.X.shape[1] for path, part in zip(files, parts, strict=True)}
    if len(set(widths.values())) > 1:
        listed = abridged([f"{name} {width}" for name, width in widths.items()], 20)
        raise UserError(f"The files in {folder} differ in their number of features: {listed}.")
    return _joined(files, parts)


def _joined(files: Sequence[Path], parts: Sequence[FileContents]) -> FileContents:
    """Join a folder's files. Each may number the classes in its own way, so names come first."""
    labels = [part.y for part in parts]
    given = [part.class_names for part in parts if part.class_names is not None]
    all_have_names = len(given) == len(parts)
    names_agree = all_have_names and all(np.array_equal(names, given[0]) for names in given)
    if all_have_names and not names_agree:
        for place, path in enumerate(files):
            names, codes = _numbered(path, "class", labels[place], given[place])
            labels[place] = np.array(names)[codes]
    all_columns: dict[str, None] = {}
    for part in parts:
        all_columns.update(dict.fromkeys(part.all_columns))
    return FileContents(
        np.concatenate([part.X for part in parts]),
        np.concatenate(labels),
        np.repeat([path.stem for path in files], list(map(len, labels))),
        parts[0].columns,
        list(all_columns),
        class_names=given[0] if names_agree else None,
    )


def _as_name(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _numbered(
    place: object, what: str, labels: np.ndarray, given: np.ndarray | None
) -> tuple[list[str], np.ndarray]:
    """Give the names of the classes or the domains, in order, and each row's place among them.

    The `given` names may be one for each row, one for each value, or a list that the values index.
    """
    values, first_rows, codes = np.unique(labels, return_index=True, return_inverse=True)
    if given is not None and values.dtype.kind in "iub":
        given = given.ravel()
        numbers = values.astype(np.int64)
        if len(given) == len(codes) and (given[first_rows][codes] == given).all():
            values = given[first_rows]
        elif len(given) == len(numbers):
            values = given
        elif len(given) != len(codes) and 0 <= numbers[0] <= numbers[-1] < len(given):
            values = given[numbers]
        elif what == "domain":
            raise UserError(
                f"In {place}, domain_names has {len(given):,} name(s), which do not match the "
                f"{len(numbers)} domains. Give one for each, in the order of their numbers."
            )
    names = list(map(_as_name, values.tolist()))
    if what == "domain" and len(set(names)) < len(names):
        raise UserError(f"In {place}, two domains have the same name: {', '.join(names)}.")
    return names, codes.astype(np.int64)


def _as_features(place: object, contents: FileContents) -> Features:
    """Number the classes and the domains, and put `X` into float32."""
    _check_shape(place, contents.X)
    class_names, y = _numbered(place, "class", contents.y, contents.class_names)
    domain_names, domain = _numbered(place, "domain", contents.domain, contents.domain_names)
    row_names = contents.row_names
    if row_names is not None and row_names.shape != y.shape:
        row_names = None
    X = np.ascontiguousarray(contents.X, np.float32)
    needs_encoding = contents.is_table and (contents.categories or np.isnan(X).any())
    categories = contents.categories if needs_encoding else None
    return Features(
        X, y, domain, class_names, domain_names, row_names, contents.columns, categories
    )


def _check_counts(place: object, features: Features, to_compare: bool) -> None:
    """Refuse too few or too many classes or domains."""
    fewest_domains, most_domains = (2, MAX_DOMAINS) if to_compare else (1, _MAX_DOMAINS_OF_A_MODEL)
    for name, count, fewest, most in (
        ("y", len(features.class_names), 2, MAX_CLASSES),
        ("domain", len(features.domain_names), fewest_domains, most_domains),
    ):
        if not fewest <= count <= most:
            raise UserError(
                f"In {place}, {name} has {count:,} value(s); it needs {fewest} to {most:,}."
            )


def _open(
    data: "Path | pd.DataFrame", columns: Columns, needs_domains: bool
) -> "FileContents | LabelledTable":
    """Read arrays as they are, and a table up to the choice of its rows and columns."""
    if isinstance(data, Path):
        if not data.exists():
            raise UserError(f"{data} does not exist.")
        if data.is_dir():
            files = _domain_files(data)
            if not all(map(is_table, files)):
                return _read_arrays_of_folder(data, files, columns)
        elif not is_table(data):
            return _read_array_file(data, needs_domains, columns)
    from dare_domainbed.data.tabular import training

    if isinstance(data, Path) and data.is_dir():
        return training.read_labelled_folder(data, files, columns)
    return training.read_labelled(data, columns, needs_domains)


def _todays_reading(
    opened: "FileContents | LabelledTable", columns: Columns, to_compare: bool
) -> FileContents:
    """Choose a table's rows and columns. Arrays stay as they are."""
    if isinstance(opened, FileContents):
        return opened
    from dare_domainbed.data.tabular import training

    return training.table_contents(opened, columns, for_a_model=not to_compare)


def _feature_file(features: Features, contents: FileContents) -> FeatureFile:
    n_unnamed = 0 if contents.is_table else len(contents.all_columns)
    return FeatureFile(features, contents.seen_domains, n_unnamed, contents.missing_codes)


def read_features(
    data: "Path | pd.DataFrame", columns: Columns = _NOTHING_STATED, to_compare: bool = True
) -> FeatureFile:
    """Read labelled features, and refuse those that are not sound to learn from.

    Without `to_compare` they are for one model, which needs no second domain.
    """
    if isinstance(data, Path) and data.is_dir():
        _refuse_unread_domains(data, _domain_files(data))
    place = data if isinstance(data, Path) else DATAFRAME
    contents = _todays_reading(_open(data, columns, to_compare), columns, to_compare)
    features = _as_features(place, contents)
    _check_counts(place, features, to_compare)
    check_features(place, features, contents, columns, to_compare)
    return _feature_file(features, contents)


def read_unlabelled(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Give the `X` of a file of arrays, and its rows' domains and names if it has them."""
    arrays = _our_arrays(path)[0] if origin_of(path) is not None else _named_arrays(path, ["X"])
    X = arrays["X"]
    _check_shape(path, X)
    others = {}
    row_names = arrays.get("row_names")
    if row_names is not None and row_names.shape == (len(X),):
        others["row_names"] = row_names.astype(str)
    if "domain" in arrays:
        domain = _as_labels(path, "domain", arrays["domain"], len(X))
        names, codes = _numbered(path, "domain", domain, arrays.get("domain_names"))
        others["domain"] = np.array(names)[codes]
    return X, others


def _all_readings(path: Path, columns: Columns) -> Iterator[FileContents]:
    """Give a file as it is read today, and then in each way that an earlier release had."""
    opened = _open(path, columns, needs_domains=True)
    if isinstance(opened, FileContents):
        yield opened
        return
    from dare_domainbed.data.tabular import legacy

    with suppress(UserError):  # An earlier release may have read what is refused today.
        yield _todays_reading(opened, columns, to_compare=True)
    yield from legacy.earlier_readings(opened, columns)


def reread_features(path: Path, columns: Columns, *digests: str) -> Features | None:
    """Give the features that stored heads were fitted on, unjudged; None if the file changed."""
    for contents in _all_readings(path, columns):
        if contents.X.size:
            features = _as_features(path, contents)
            if features.digest() in digests:
                return features
    return None
