"""Whether the features that a file gave are sound to learn from."""

from pathlib import Path

import numpy as np

from dare_domainbed.data.columns import REMEDY, Columns, among, giveaways
from dare_domainbed.data.copies import copied_rows
from dare_domainbed.data.features import Features, FileContents
from dare_domainbed.data.label_sets import RELABEL, label_mismatch, lookalikes, naming_fault
from dare_domainbed.errors import UserError
from dare_domainbed.notices import Finding, abridged, enforce, warn

MIN_DOMAIN_ROWS = 10
# Rows of unit length, such as CLIP's, always fall below this.
_SMALL_VARIANCE = 1.0
_ROWS_FOR_SCALE = 2_000


def _check_columns(path: Path, features: Features, held: FileContents, columns: Columns) -> None:
    X, names, offered = held.X, held.columns, held.all_columns
    if features.categories is not None:  # For these checks alone, a gap gets a usual value.
        X = np.where(np.isnan(X), np.ma.median(np.ma.masked_invalid(X), axis=0).filled(0), X)
    for name in (*columns.ignore, *columns.features):
        if not among(offered, [name]).any():
            raise UserError(
                f"{path} has no column {name!r} to choose. It has: {abridged(offered, 40)}."
            )
    if both := np.array(columns.features)[among(columns.features, columns.ignore)].tolist():
        raise UserError(
            f"{abridged(both)} cannot be in both --ignore_columns and --feature_columns."
        )
    counted = " (counted from 0)" if offered[0] == "0" else ""
    stated = among(names, columns.features)
    for at, texts in (features.categories or {}).items():
        if not stated[at] and (clash := lookalikes({f"the column {names[at]}": texts})):
            raise UserError(
                f"In {path}, these categories differ only in how they are written: {clash}. Write "
                "them alike, or name the column in --feature_columns if they do differ."
            )
    found = () if held.is_ours else giveaways(X, features.y, features.domain)
    if faults := [f"the column {names[at]!r} {why}" for at, why in found if not stated[at]]:
        raise UserError(
            f"In {path}, {abridged(faults)}{counted}, which can give the answer away. {REMEDY}."
        )
    given = X[:: len(X) // _ROWS_FOR_SCALE + 1].astype(np.float64)
    blurred = abs(given - given.astype(np.float32)).max(0) > 0.05 * given.std(0)
    # Rounding errors around a constant are no signal that could be lost.
    blurred &= np.ptp(given, axis=0) > 1e-14 * abs(given).max(0)
    if blurred.any():
        raise UserError(
            f"In {path}, float32 would blur the column(s) {abridged(np.array(names)[blurred])}"
            f"{counted}, which vary little beside their offset. Subtract that first, or leave "
            "them out with --ignore_columns."
        )


def _warn_of_small_scale(X: np.ndarray) -> None:
    variance = float(X[:: len(X) // _ROWS_FOR_SCALE + 1].var(0, dtype=np.float64).sum())
    if 0 < variance < _SMALL_VARIANCE:
        warn(
            f"The features' total variance is only {variance:.2g}, so every draw of l2 and "
            f"shrinkage is strong. Multiply X by {(X.shape[1] / variance) ** 0.5:.2g} to give "
            "them a mean variance of 1. Heads that tune themselves do not need that."
        )


def _check_domains(path: Path, features: Features, labels: np.ndarray, to_compare: bool) -> None:
    sizes = np.bincount(features.domain)
    if to_compare and sizes.min() < MIN_DOMAIN_ROWS:
        small = f"the domain {features.domain_names[int(sizes.argmin())]} has {sizes.min()} row(s)"
        raise UserError(f"In {path}, {small}; each needs at least {MIN_DOMAIN_ROWS}.")
    members = {name: features.domain == env for env, name in enumerate(features.domain_names)}
    if mismatch := label_mismatch(
        {name: np.unique(labels[rows]) for name, rows in members.items()}
    ):
        raise UserError(f"In {path}, the domains' labels do not match. {mismatch} {RELABEL}")
    classes = np.array(features.class_names)
    present = {
        name: classes[np.unique(features.y[rows])].tolist() for name, rows in members.items()
    }
    if clash := lookalikes(present) or lookalikes({"domain": features.domain_names}):
        raise UserError(f"In {path}, these names differ only in how they are written: {clash}.")
    if fault := naming_fault(present):
        raise UserError(f"{path}: {fault}")
    for name, rows in members.items():
        if len(lacked := np.setdiff1d(range(features.n_classes), features.y[rows])):
            absent = abridged(features.class_names[k] for k in lacked)
            warn(f"In {path}, the domain {name} has no rows of the class(es) {absent}.")


def check_file(
    path: Path, features: Features, held: FileContents, columns: Columns, to_compare: bool
) -> None:
    _check_domains(path, features, held.y, to_compare)
    _check_columns(path, features, held, columns)
    enforce(Finding(one.level, f"In {path}, {one.text}") for one in copied_rows(features))
    if not features.categories:
        _warn_of_small_scale(features.X)
