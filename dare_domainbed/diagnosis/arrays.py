"""The diagnosis of anyone's features, from an .npz file."""

import zipfile
import zlib
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from dare_domainbed.backbone.extraction import best_device
from dare_domainbed.diagnosis.arms import MIN_DOMAIN_ROWS, Case
from dare_domainbed.diagnosis.study import Study, measure
from dare_domainbed.errors import UserError
from dare_domainbed.features import Features
from dare_domainbed.heads.inputs import MAX_FEATURES
from dare_domainbed.progress import progress_bar
from dare_domainbed.splits import split_domains

MAX_BYTES = 64 << 30
MAX_DOMAINS = 100
MAX_CLASSES = 50_000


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
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
        if "pickle" in str(error):
            raise UserError(
                f"{path} holds Python objects, which are not loaded because they could run code. "
                "Save numbers or text, as in np.asarray(names, dtype=str)."
            ) from error
        raise UserError(f"{path} cannot be read as an .npz file: {error}") from error


def _codes(path: Path, name: str, values: Any, n_rows: int, most: int) -> tuple[Any, np.ndarray]:
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise UserError(f"In {path}, {name} has the shape {values.shape}; X has {n_rows} rows.")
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


def read_features(path: Path) -> tuple[Features, list[str]]:
    """Give the rows, with labels and domains numbered, and the domains' names."""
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
    _, y = _codes(path, "y", arrays["y"], len(X), MAX_CLASSES)
    values, domain = _codes(path, "domain", arrays["domain"], len(X), MAX_DOMAINS)
    names = arrays.get("domain_names", np.array([])).ravel()
    if values.dtype.kind in "iu" and 0 <= values[0] <= values[-1] < len(names):
        values = names[values]
    envs, sizes = list(map(_text, values.tolist())), np.bincount(domain)
    if sizes.min() < MIN_DOMAIN_ROWS:
        small = f"the domain {envs[sizes.argmin()]} has {sizes.min()} row(s)"
        raise UserError(f"In {path}, {small}; each needs at least {MIN_DOMAIN_ROWS}.")
    return Features(X, y, domain), envs


def study_features(path: Path, n_trials: int, n_hparams: int) -> Study:
    rows, envs = read_features(path)
    study = Study(path.stem, envs)
    study.notes.append("Trials share one backbone, so the intervals leave out its variation.")
    cases = list(product(range(len(envs)), range(n_trials)))
    for env, trial in progress_bar(cases, "Diagnosing", leave=False):
        splits = split_domains(rows.domain, trial)
        case = Case(rows, splits, env, trial, int(rows.y.max()) + 1, best_device())
        study.measures[env, trial] = measure(case, n_hparams)
    return study
