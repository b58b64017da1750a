"""Anyone's features: a file with every domain, or a folder with a file for each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.data.array_files import READERS, Arrays, read_arrays, refuse_other_formats
from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.feature_checks import check_file
from dare_domainbed.data.feature_tables import Reading, read_table
from dare_domainbed.data.features import Features, FileContents
from dare_domainbed.data.image_folders import is_clutter
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged, warnings_kept

MAX_FEATURES = 65_536
MAX_DOMAINS, _MAX_DOMAINS_OF_A_MODEL = 100, 10_000
MAX_CLASSES = 50_000
_SPELLINGS = {
    "X": ("x", "fts", "fea", "feas", "features"),
    "y": ("Y", "labels", "label", "gnd"),
    "domain": ("domains",),
}
_OPTIONAL = ("class_names", "domain_names", "row_names", "seen_domains", "stored_by_us")
TABLES = (".csv", ".tsv")


@dataclass(frozen=True)
class FeatureFile:
    """What a file holds. Only those that this package wrote can say what their network saw."""

    features: Features
    seen_domains: Sequence[int] | None = ()
    """None: it is one of ours, perhaps of a fine-tuned network, but too old to say."""
    n_unnamed: int = 0
    """The width of an array, with any ignored columns. A table's columns have names."""


def _named_arrays(path: Path, needed: Sequence[str]) -> Arrays:
    held = read_arrays(path, {*_SPELLINGS, *sum(_SPELLINGS.values(), ()), *_OPTIONAL})
    arrays = {name: held[name] for name in _OPTIONAL if name in held}
    lacking = []
    for name, more in _SPELLINGS.items():
        found = [name] if name in held else [one for one in more if one in held]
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
    if values.shape not in ((n_rows,), (n_rows, 1), (1, n_rows)):
        raise UserError(
            f"In {path}, {name} has the shape {values.shape}; X has {n_rows} rows. It must hold "
            "one label for each. Of one-hot labels, save argmax(1)."
        )
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise UserError(f"In {path}, {name} has NaN or fractions. It must hold labels.")
        values = values.astype(np.int64)
    return (
        np.char.decode(values.ravel(), "utf-8", "replace")
        if values.dtype.kind == "S"
        else values.ravel()
    )


def _check_shape(path: Path, X: np.ndarray) -> None:
    if X.ndim != 2 or X.dtype.kind not in "fiub" or not X.size or X.shape[1] > MAX_FEATURES:
        raise UserError(
            f"In {path}, X is {X.dtype} of shape {X.shape}. It must hold numbers: a row for each "
            f"example, and at most {MAX_FEATURES:,} columns."
        )


def _seen_domains(path: Path, arrays: Arrays) -> list[int] | None:
    """For a file that this package wrote."""
    stored = Features(arrays["X"], arrays["y"], arrays["domain"])
    if stored.checksum() != arrays["stored_by_us"]["sha256"]:
        raise UserError(f"{path} is damaged: its arrays do not match their checksum.")
    if "seen_domains" not in arrays:
        return None
    return np.flatnonzero(np.isin(np.unique(stored.domain), arrays["seen_domains"])).tolist()


def _read_array_file(path: Path, needs_domains: bool, columns: Columns) -> FileContents:
    arrays = _named_arrays(path, ["X", "y", "domain"] if needs_domains else ["X", "y"])
    _check_shape(path, X := arrays["X"])
    numbers = list(map(str, range(X.shape[1])))
    if (ignored := among(numbers, columns.ignore)).all():
        raise UserError(f"--ignore_columns leaves no feature of {path}.")
    is_ours = "stored_by_us" in arrays
    return FileContents(
        X[:, ~ignored] if ignored.any() else X,
        arrays["y"],
        arrays.get("domain", np.zeros(len(X), int)),
        np.array(numbers)[~ignored].tolist(),
        numbers,
        class_names=arrays.get("class_names"),
        domain_names=arrays.get("domain_names"),
        row_names=arrays.get("row_names"),
        is_ours=is_ours,
        seen_domains=_seen_domains(path, arrays) if is_ours else (),
    )


def _read_file(path: Path, with_domains: bool, reading: Reading) -> FileContents:
    needs_domains = with_domains and reading.to_compare
    if path.suffix.lower() in TABLES:
        held = read_table(path, needs_domains, reading)
        _check_shape(path, held.X)
        X = np.where(np.isnan(held.X), 0, held.X)
    else:
        held = _read_array_file(path, needs_domains, reading.columns)
        X = held.X
    if not with_domains and len(np.unique(held.domain)) > 1:
        raise UserError(
            f"{path} holds several domains, but each file of a folder is one domain. Name the "
            "file itself, with all rows in it."
        )
    if not (usable := (X.min(1).astype(float) > -1e15) & (X.max(1).astype(float) < 1e15)).all():
        row = usable.argmin()
        column = held.columns[(abs(X[row].astype(float)) < 1e15).argmin()]
        raise UserError(
            f"In {path}, row {row} of X has NaN, infinity or a huge value in the column {column}. "
            "Correct it, or leave the column out with --ignore_columns."
        )
    held.y = _as_labels(path, "y", held.y, len(X))
    if with_domains:
        held.domain = _as_labels(path, "domain", held.domain, len(X))
    return held


def _align_columns(files: Sequence[Path], parts: Sequence[FileContents]) -> None:
    """CSV files name their features, and need not have them in the same order."""
    tables = [
        (file, part, [name.casefold() for name in part.columns])
        for file, part in zip(files, parts, strict=True)
        if file.suffix.lower() in TABLES
    ]
    for file, part, names in tables[1:]:
        first, _, wanted = tables[0]
        if extra := set(names) ^ set(wanted):
            raise UserError(
                f"{file} and {first} differ in the columns {abridged(sorted(extra))}. Name them "
                "alike, or leave them out with --ignore_columns."
            )
        order = np.argsort(names, kind="stable")
        part.X = part.X[:, order[np.argsort(np.argsort(wanted, kind="stable"))]]


def _read_folder(folder: Path, reading: Reading) -> FileContents:
    held = sorted(path for path in folder.iterdir() if not is_clutter(path.name))
    files = [path for path in held if path.suffix.lower() in (*READERS, *TABLES)]
    for path in held:  # It would be a domain that is left out in silence.
        if not reading.by_name and path.stem not in {file.stem for file in files}:
            refuse_other_formats(path)
    if len({path.stem for path in files}) < max(len(files), 2):
        raise UserError(
            f"{folder} must hold one features file for each of two or more domains. It has: "
            f"{abridged((path.name for path in held), 20) or 'nothing'}."
        )
    parts = [_read_file(path, False, reading) for path in files]
    for path, part in zip(files, parts, strict=True):
        for at in np.flatnonzero(among(part.columns, list(reading.codes))):
            name = part.columns[at]
            if (
                name.casefold() not in (part.text_columns or ())
                and np.isfinite(part.X[:, at]).any()
            ):
                raise UserError(
                    f"The column {name} has numbers in {path}, and text in another file. Write it "
                    "alike in all, or leave it out with --ignore_columns."
                )
    if len({part.X.shape[1] for part in parts}) > 1:
        widths = (f"{p.name} {part.X.shape[1]}" for p, part in zip(files, parts, strict=True))
        raise UserError(
            f"The files in {folder} differ in their number of features: {abridged(widths, 20)}."
        )
    _align_columns(files, parts)
    return _joined(files, parts, reading)


def _joined(files: Sequence[Path], parts: Sequence[FileContents], reading: Reading) -> FileContents:
    """Each file may number the classes in its own way, so names come first where all have them."""
    first, labels = parts[0], [part.y for part in parts]
    given = [part.class_names for part in parts if part.class_names is not None]
    named = len(given) == len(parts)
    alike = named and all(np.array_equal(names, given[0]) for names in given)
    if named and not alike:
        for at, path in enumerate(files):
            names, codes = _names(path, "class", labels[at], given[at])
            labels[at] = np.array(names)[codes]
    return FileContents(
        np.concatenate([part.X for part in parts]),
        np.concatenate(labels),
        np.repeat([path.stem for path in files], list(map(len, labels))),
        first.columns,
        list(dict.fromkeys(name for part in parts for name in part.all_columns)),
        None if first.text_columns is None else set(reading.codes),
        first.class_names if alike else None,
    )


def _names(
    path: Path, what: str, labels: np.ndarray, given: np.ndarray | None
) -> tuple[list[str], np.ndarray]:
    """Give the names of the classes or the domains, in order, and each row's place among them."""
    values, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    if given is not None and values.dtype.kind in "iub":
        given, numbers = given.ravel(), values.astype(np.int64)
        if len(given) == len(codes) and (given[firsts][codes] == given).all():
            values = given[firsts]
        elif len(given) == len(numbers):
            values = given
        elif len(given) != len(codes) and 0 <= numbers[0] <= numbers[-1] < len(given):
            values = given[numbers]
        elif what == "domain":
            raise UserError(
                f"In {path}, domain_names has {len(given):,} name(s), which do not match the "
                f"{len(numbers)} domains. Give one for each, in the order of their numbers."
            )
    names = [
        v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.tolist()
    ]
    if what == "domain" and len(set(names)) < len(names):
        raise UserError(f"In {path}, two domains have the same name: {', '.join(names)}.")
    return names, codes.astype(np.int64)


def _load(path: Path, reading: Reading) -> tuple[Features, FileContents]:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_dir():
        refuse_other_formats(path)  # Parquet is often written as a folder.
        held = _read_folder(path, reading)
    else:
        held = _read_file(path, True, reading)
    classes, y = _names(path, "class", held.y, held.class_names)
    envs, domain = _names(path, "domain", held.domain, held.domain_names)
    limits = (2, MAX_DOMAINS) if reading.to_compare else (1, _MAX_DOMAINS_OF_A_MODEL)
    for name, found, (least, most) in (("y", classes, (2, MAX_CLASSES)), ("domain", envs, limits)):
        if not least <= len(found) <= most:
            raise UserError(
                f"In {path}, {name} has {len(found):,} value(s); it needs {least} to {most:,}."
            )
    row_names = held.row_names if getattr(held.row_names, "shape", None) == y.shape else None
    X = np.ascontiguousarray(held.X, np.float32)
    names, codes, categories = held.columns, reading.codes, None
    if held.text_columns is not None and (codes or np.isnan(X).any()):
        texts = np.flatnonzero(among(names, list(codes))).tolist()
        categories = {at: list(codes[names[at].casefold()]) for at in texts}
    return Features(X, y, domain, classes, envs, row_names, names, categories), held


def read_features(path: Path, columns: Columns = Columns(), to_compare: bool = True) -> FeatureFile:  # noqa: B008
    features, held = _load(path, Reading(columns, to_compare))
    check_file(path, features, held, columns, to_compare)
    n_unnamed = len(held.all_columns) if held.text_columns is None else 0
    return FeatureFile(features, held.seen_domains, n_unnamed)


def read_unlabelled(path: Path) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Give the `X` of a file of arrays, and its rows' domains and names if it has them."""
    arrays, others = _named_arrays(path, ["X"]), {}
    _check_shape(path, X := arrays["X"])
    if np.shape(arrays.get("row_names", ())) == (len(X),):
        others["row_names"] = arrays["row_names"].astype(str).tolist()
    if "domain" in arrays:
        domain = _as_labels(path, "domain", arrays["domain"], len(X))
        names, codes = _names(path, "domain", domain, arrays.get("domain_names"))
        others["domain"] = [names[code] for code in codes]
    return X, others


def reread_features(path: Path, columns: Columns, digest: str) -> Features | None:
    """Give the features that stored heads were fitted on, unjudged; None if the file changed."""
    with warnings_kept():  # They were given when the heads were fitted.
        with suppress(UserError):
            if (features := _load(path, Reading(columns))[0]).digest() == digest:
                return features
        features = _load(path, Reading(columns, by_name=True))[0]
    return features if features.digest() == digest else None
