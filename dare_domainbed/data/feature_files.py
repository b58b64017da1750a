"""Reading anyone's features from an .npz file."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.data.label_sets import label_mismatch
from dare_domainbed.errors import UserError
from dare_domainbed.notices import some, warn

MAX_BYTES = 64 << 30
MAX_FEATURES = 65_536
MAX_DOMAINS = 100
MIN_DOMAIN_ROWS = 10
MAX_CLASSES = 50_000
_FEW_REPEATS = 0.01
# Rows of unit length, such as CLIP's, always fall below this.
_SMALL_VARIANCE = 1.0
_ROWS_FOR_SCALE = 2_000


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of {MAX_BYTES >> 30} GB.")
        with np.load(path, allow_pickle=False) as file:
            if missing := [name for name in ("X", "y", "domain") if name not in file]:
                raise UserError(f"{path} lacks {', '.join(missing)}. It has: {', '.join(file)}.")
            return {
                name: file[name] for name in ("X", "y", "domain", "domain_names") if name in file
            }
    except UserError:
        raise
    except ValueError as error:
        raise UserError(
            f"{path} is damaged, or holds Python objects, which are not loaded because they could "
            "run code. Save numbers or text, as in np.asarray(names, dtype=str)."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise UserError(f"{path} cannot be read as an .npz file: {error}") from error


def _codes(path: Path, name: str, values: Any, n_rows: int, most: int) -> tuple[Any, np.ndarray]:
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise UserError(
            f"In {path}, {name} has the shape {values.shape}; X has {n_rows} rows. It must hold "
            "one label for each. Of one-hot labels, save argmax(1)."
        )
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise UserError(f"In {path}, {name} has NaN or fractions. It must hold labels.")
        values = values.astype(np.int64)
    names, codes = np.unique(values.ravel(), return_inverse=True)
    if not 2 <= len(names) <= most:
        raise UserError(f"In {path}, {name} has {len(names):,} value(s); it needs 2 to {most:,}.")
    return names, codes.astype(np.int64)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _domain_names(path: Path, values: Any, domain: np.ndarray, given: Any) -> list[str]:
    """Name the domains, whose sorted `values` the numbers in `domain` point at."""
    if given is not None and values.dtype.kind in "iub":
        given, numbers = given.ravel(), values.astype(np.int64)
        of_first_rows = np.unique(domain, return_index=True)[1]
        if len(given) == len(domain) and (given[of_first_rows][domain] == given).all():
            values = given[of_first_rows]
        elif len(given) == len(numbers):
            values = given
        elif len(given) != len(domain) and 0 <= numbers[0] <= numbers[-1] < len(given):
            values = given[numbers]
        else:
            raise UserError(
                f"In {path}, domain_names has {len(given):,} name(s), which do not match the "
                f"{len(numbers)} domains. Give one for each, in the order of their numbers."
            )
    names = list(map(_text, values.tolist()))
    if len(set(names)) < len(names):
        raise UserError(f"In {path}, two domains have the same name: {', '.join(names)}.")
    return names


def _doubts(X: np.ndarray, classes: np.ndarray) -> Iterator[str]:
    """Name what can be diagnosed, but would mislead."""
    repeated = len(X) - len({hash(row.tobytes()) for row in X})
    if repeated > _FEW_REPEATS * len(X):
        yield (
            f"{repeated:,} of the {len(X):,} rows repeat another. If they are copies of one "
            "example, arms are scored on what they were fitted on. Keep one row for each example."
        )
    variance = float(X[:: len(X) // _ROWS_FOR_SCALE + 1].var(0, dtype=np.float64).sum())
    if 0 < variance < _SMALL_VARIANCE:
        yield (
            f"The features' total variance is only {variance:.2g}, so every draw of l2 and "
            f"shrinkage is strong. Multiply X by {(X.shape[1] / variance) ** 0.5:.2g} to give "
            "them a mean variance of 1."
        )
    if len(classes) > 2 and classes.dtype.kind == "i" and classes[0] < 0:
        yield f"The label {classes[0]} counts as a class. If it marks unlabelled rows, drop them."


def read_features(path: Path) -> Features:
    arrays = _read(path)
    X = arrays["X"]
    if X.ndim != 2 or X.dtype.kind not in "fiub" or not 0 < X.shape[1] <= MAX_FEATURES:
        raise UserError(
            f"In {path}, X is {X.dtype} of shape {X.shape}. It must hold numbers: a row for each "
            f"example, and at most {MAX_FEATURES:,} columns."
        )
    X = np.ascontiguousarray(X, np.float32)
    if not (usable := (np.abs(X) < 1e15).all(1)).all():
        raise UserError(f"In {path}, row {usable.argmin()} of X has NaN, infinity or a huge value.")
    classes, y = _codes(path, "y", arrays["y"], len(X), MAX_CLASSES)
    values, domain = _codes(path, "domain", arrays["domain"], len(X), MAX_DOMAINS)
    envs = _domain_names(path, values, domain, arrays.get("domain_names"))
    sizes = np.bincount(domain)
    if sizes.min() < MIN_DOMAIN_ROWS:
        small = f"the domain {envs[sizes.argmin()]} has {sizes.min()} row(s)"
        raise UserError(f"In {path}, {small}; each needs at least {MIN_DOMAIN_ROWS}.")
    by_domain = {name: classes[np.unique(y[domain == env])] for env, name in enumerate(envs)}
    if mismatch := label_mismatch(by_domain):
        raise UserError(f"In {path}, the domains' labels do not match. {mismatch}")
    for name, own in by_domain.items():
        if len(lacked := np.setdiff1d(classes, own)):
            warn(
                f"In {path}, the domain {name} has no rows of {some(map(_text, lacked.tolist()))}."
            )
    for doubt in _doubts(X, classes):
        warn(doubt)
    return Features(X, y, domain, list(map(_text, classes.tolist())), envs)
