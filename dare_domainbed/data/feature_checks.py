"""Whether the features that a file gave are sound to learn from."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.copies import copied_rows
from dare_domainbed.data.doubts import Doubt, refuse_unless_allowed
from dare_domainbed.data.features import Features, FileContents
from dare_domainbed.data.label_sets import doubts_of_labels, lookalikes, measurement_as_label
from dare_domainbed.data.tabular.leaks import WIDE, is_whole, leaking_columns
from dare_domainbed.data.tabular.recurring_ids import (
    OF_A_FEATURE,
    OF_AN_ID,
    OF_AN_UNUSED_COLUMN,
    RequiredLikeness,
    count_recurring,
)
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged, warn

MIN_DOMAIN_ROWS = 10
_ROWS_FOR_SCALE = 500
# float32 may err by this share of a column's deviation.
_MOST_BLUR = 0.05
# A feature may be an id if it has this many different values, and at most this many rows for each.
_FEWEST_IDS = 20
_MOST_ROWS_OF_AN_ID = 50
_DOMAINS_NAMED = 3


def _check_stated_columns(place: object, offered: list[str], columns: Columns) -> None:
    """Refuse a name in --ignore_columns or --feature_columns that cannot be meant."""
    stated = [*columns.ignore, *columns.features]
    for name, is_offered in zip(stated, among(stated, offered), strict=True):
        if not is_offered:
            raise UserError(
                f"{place} has no column {name!r} to choose. It has: {abridged(offered, 40)}."
            )
    in_both = np.array(columns.features)[among(columns.features, columns.ignore)].tolist()
    if in_both:
        raise UserError(
            f"{abridged(in_both)} cannot be in both --ignore_columns and --feature_columns."
        )


def _filled(X: np.ndarray) -> np.ndarray:
    """Give each empty cell a usual value of its column, for the checks alone."""
    is_empty = np.isnan(X)
    X = X.copy(order="K")
    for place in np.flatnonzero(is_empty.any(0)):
        values = np.sort(X[~is_empty[:, place], place])
        X[is_empty[:, place], place] = values[len(values) // 2] if len(values) else 0
    return X


def _blurred_columns(X: np.ndarray) -> np.ndarray:
    """Give the columns that vary so little beside their offset that float32 would lose it."""
    sample = X[:: len(X) // _ROWS_FOR_SCALE + 1].astype(np.float64)
    is_blurred = abs(sample - sample.astype(np.float32)).max(0) > _MOST_BLUR * sample.std(0)
    # Rounding errors around a constant are no signal that could be lost.
    varies = np.ptp(sample, axis=0) > 1e-14 * abs(sample).max(0)
    return np.flatnonzero(is_blurred & varies)


def _doubts_of_columns(
    features: Features, contents: FileContents, is_stated: np.ndarray
) -> Iterator[Doubt]:
    """Name the columns that leak the label, would be blurred, or spell a category twice."""
    names = contents.columns
    X = contents.X if features.categories is None else _filled(contents.X)
    counted = "" if contents.is_table else " Columns are counted from 0."
    leaks = {} if contents.is_ours else dict(leaking_columns(X, features.y, features.domain))
    for place, reason in leaks.items():
        is_order_of_appearance = place in contents.categories and reason != "repeats the label"
        if not is_stated[place] and not is_order_of_appearance:
            text = (
                f"the column {names[place]!r} {reason}, which can give the answer away.{counted} "
                "Leave it out with --ignore_columns, or name a real feature in --feature_columns."
            )
            yield Doubt(text, column=names[place])
    for place in _blurred_columns(X):
        text = (
            f"float32 would blur the column {names[place]!r}, which varies little beside its "
            f"offset.{counted} Subtract that first."
        )
        yield Doubt(text, column=names[place])
    for place, categories in contents.categories.items():
        clash = lookalikes({f"the column {names[place]}": categories})
        if clash and not is_stated[place]:
            text = (
                f"these categories differ only in how they are written: {clash}. Write them alike."
            )
            yield Doubt(text, "similar-names")


def _without(features: Features, is_dropped: np.ndarray) -> Features:
    """Give the features with these columns made constant, as if they had been left out."""
    if not is_dropped.any():
        return features
    X = features.X.copy()
    X[:, is_dropped] = 0
    return replace(features, X=X)


def _may_hold_ids(column: np.ndarray) -> bool:
    """Say whether a column has whole numbers, each of which few rows share."""
    if not is_whole(column):
        return False
    n_values = len(np.unique(column[~np.isnan(column)]))
    return n_values >= max(_FEWEST_IDS, len(column) / _MOST_ROWS_OF_AN_ID)


def _recurring(name: str, count: int, is_a_feature: bool) -> Doubt:
    """Word the doubt about a column whose ids recur."""
    text = (
        f"{count:,} values of the column {name!r} occur in several domains, in rows that are much "
        "alike. If it is an id, a held-out domain holds what was trained on, and scores too well. "
        "Keep the rows of each id in one domain."
    )
    if not is_a_feature:
        return Doubt(text, "recurring-id")
    return Doubt(f"{text} If it is no id, name it in --feature_columns.", "recurring-id", name)


def _doubts_of_ids(
    features: Features, contents: FileContents, is_stated: np.ndarray, is_doubted: np.ndarray
) -> Iterator[Doubt]:
    """Name each column whose ids stand for the same patient or thing in several domains."""
    candidates: list[tuple[str, np.ndarray, RequiredLikeness, int | None]] = []
    for name, ids in contents.ids.items():
        candidates.append((name, ids, OF_AN_ID, None))
    for name, values in contents.unused.items():
        if _may_hold_ids(values):
            candidates.append((name, values, OF_AN_UNUSED_COLUMN, None))
    if contents.is_table and len(contents.columns) <= WIDE:
        for place in np.flatnonzero(~is_stated).tolist():
            if _may_hold_ids(contents.X[:, place]):
                required = OF_AN_UNUSED_COLUMN if is_doubted[place] else OF_A_FEATURE
                candidates.append((contents.columns[place], contents.X[:, place], required, place))
    for name, ids, required, column in candidates:
        count = count_recurring(ids, features, required, column)
        if count:
            yield _recurring(name, count, is_a_feature=required is OF_A_FEATURE)


def _is_doubted(columns: list[str], doubts: list[Doubt]) -> np.ndarray:
    """Say for each column whether the flags of a refusal would leave it out."""
    return among(columns, [doubt.column for doubt in doubts if doubt.column])


def _classes_by_domain(features: Features) -> dict[str, list[str]]:
    """Give the names of the classes that each domain has."""
    classes: dict[str, list[str]] = {name: [] for name in features.domain_names}
    for pair in np.unique(features.domain * features.n_classes + features.y).tolist():
        env, label = divmod(pair, features.n_classes)
        classes[features.domain_names[env]].append(features.class_names[label])
    return classes


def _doubts_of_labels(features: Features, contents: FileContents) -> Iterator[Doubt]:
    """Give the doubts about the classes and the domains."""
    classes = _classes_by_domain(features)
    if contents.is_table:
        yield from measurement_as_label(features.class_names, np.bincount(features.y))
        yield from doubts_of_labels(classes)
        return
    labels = {}
    for env, name in enumerate(features.domain_names):
        labels[name] = np.unique(contents.y[features.domain == env]).tolist()
    yield from doubts_of_labels(classes, labels)


def _doubts_of_sizes(features: Features) -> Iterator[Doubt]:
    """Name the domains that are too small to be split for a comparison of heads."""
    sizes = np.bincount(features.domain)
    small = []
    for env in np.flatnonzero(sizes < MIN_DOMAIN_ROWS).tolist():
        small.append(f"the domain {features.domain_names[env]} has {sizes[env]} row(s)")
    if small:
        yield Doubt(f"{abridged(small)}; each needs at least {MIN_DOMAIN_ROWS}.")


def _notes_of_absent_classes(features: Features) -> list[str]:
    """Name the domains that lack a class, or count them if they are many."""
    notes = []
    for name, present in _classes_by_domain(features).items():
        if len(present) < features.n_classes:
            absent = sorted(set(features.class_names) - set(present))
            notes.append(f"the domain {name} has no rows of the class(es) {abridged(absent)}.")
    if len(notes) > _DOMAINS_NAMED:
        return [f"{notes[0]} {len(notes) - 1:,} more domains lack a class."]
    return notes


def check_features(
    place: object, features: Features, contents: FileContents, columns: Columns, to_compare: bool
) -> None:
    """Refuse once with every finding that the user has not allowed, and warn of the rest."""
    _check_stated_columns(place, contents.all_columns, columns)
    is_stated = among(contents.columns, columns.features)
    doubts = list(contents.doubts)
    if to_compare:
        doubts += _doubts_of_sizes(features)
    doubts += _doubts_of_labels(features, contents)
    doubts += _doubts_of_columns(features, contents, is_stated)

    # What follows is judged as it will be once those columns are left out, so that the flags of one
    # refusal never lead to another.
    if len(features.domain_names) > 1:
        is_doubted = _is_doubted(contents.columns, doubts)
        doubts += _doubts_of_ids(_without(features, is_doubted), contents, is_stated, is_doubted)
    notes = list(contents.notes)
    for finding in copied_rows(_without(features, _is_doubted(contents.columns, doubts))):
        if finding.level == "error":
            doubts.append(Doubt(finding.text, "repeated-rows"))
        else:
            notes.append(finding.text)

    refuse_unless_allowed(place, doubts, columns.allow)
    for note in notes + _notes_of_absent_classes(features):
        warn(f"In {place}, {note}")
