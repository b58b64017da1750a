"""Noticing classes and domains that are none, or that are named in different ways."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from dare_domainbed.data.doubts import Doubt
from dare_domainbed.data.tabular.cells import as_number, is_missing, likeness

RELABEL = "Give each class one label in every domain."
_LABELS_SHOWN = 8
_UNLABELLED = (-1, "-1", b"-1")
_NO_LABEL = re.compile(r"[\W_]*(un|not?)[ _-]?(label(l?ed)?|annotated)[\W_]*", re.IGNORECASE)
_SURE_SPLIT = r"train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|holdout|split|fold"
_SPLIT = re.compile(rf"({_SURE_SPLIT}|dev|trn|tst|tr|te|ts)(set)?")
# A label with no neighbour this near stands alone.
_NEAR = 8
# These mean "unlabelled" among any labels, and those among consecutive ones.
_SURE_MARKS = (-99, -999, -9999)
_USUAL_MARKS = (99, 255, 999, 9999, 65535)
# So does any one label that is this many times the largest of the others.
_FAR_FACTOR = 10
# Shares of a range that numbered classes take, and that codes take at most.
_NEARLY_ALL = 0.8
_SPARSE = 0.5
# A measurement has more than a few values with this few rows.
_FEW = 0.1
_RARE_ROWS = 2
# A scale of classes has at most this many steps: of whole numbers, or else of fractions.
_MOST_WHOLE_STEPS = 20
_MOST_FRACTIONS = 10

LabelSets = Mapping[Any, set[Any]]  # The labels that each domain has.


def _plain(label: Any) -> Any:
    """Give a NumPy scalar as Python's own."""
    return label.item() if hasattr(label, "item") else label


def _sorting_key(label: Any) -> tuple[int, Any]:
    return (0, label) if isinstance(label, Real) else (1, repr(label))


def _show(labels: Collection[Any]) -> str:
    ordered = sorted(map(_plain, labels), key=_sorting_key)
    shown = ", ".join(map(repr, ordered[:_LABELS_SHOWN]))
    return f"{shown}, ..." if len(ordered) > _LABELS_SHOWN else shown


def _spelling(label: Any) -> Any:
    """Reduce a text to its number, or else drop its case, its separators and a plural."""
    if not isinstance(label, str | bytes):
        return label
    text = label.decode(errors="replace") if isinstance(label, bytes) else label
    try:
        return float(text)
    except ValueError:
        word = re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", text.casefold())
        return re.sub(r"(?<=\w\w\w)s$", "", word)


def _count_domains(sets: Mapping[Any, Collection[Any]]) -> Counter[Any]:
    """Count the domains that have each label."""
    counts: Counter[Any] = Counter()
    for labels in sets.values():
        counts.update(list(labels))
    return counts


def _unlabelled(sets: LabelSets) -> str | None:
    """Find a domain in which -1 seems to mean that a row has no label."""
    every = set().union(*sets.values())
    for mark in every.intersection(_UNLABELLED):
        holders = {name: labels for name, labels in sets.items() if mark in labels}
        name = min(holders, key=lambda holder: len(sets[holder]))
        # It is a class if it is one of two, or if most domains hold it among the others.
        is_usual = len(every) <= 2 or (2 * len(holders) > len(sets) and len(sets[name]) > 1)
        if not is_usual or every != set().union(*holders.values()):
            return (
                f"Domain {name!r} has the label -1, beside the classes {_show(every - {mark})}. "
                "If -1 means unlabelled, leave those rows out: it would count as a class."
            )
    return None


def _respelled(sets: LabelSets) -> str | None:
    """Find a label that two domains spell in different ways."""
    first_seen: dict[Any, tuple[Any, Any]] = {}
    for name, labels in sets.items():
        for label in sorted(labels, key=repr):
            other, theirs = first_seen.setdefault(_spelling(label), (name, label))
            # A domain that holds both spellings tells them apart, as 'a' and 'A' among letters.
            if theirs != label and not any({label, theirs} <= both for both in sets.values()):
                return (
                    f"Domain {name!r} has the label {_show([label])} where domain {other!r} has "
                    f"{_show([theirs])}. They would count as two classes."
                )
    return None


def _shifted(sets: LabelSets) -> str | None:
    """Find a domain that counts its classes from 1 where another counts from 0."""
    numbers = {name: set(map(_spelling, labels)) for name, labels in sets.items()}
    every = set().union(*numbers.values())
    if not all(isinstance(label, Real) for label in every):
        return None
    low, high = min(every), max(every)
    with_low = [name for name in numbers if low in numbers[name]]
    with_high = [name for name in numbers if high in numbers[name]]
    if set(with_low) & set(with_high) or high - low < 2:
        return None
    if not any(high - 1 in numbers[name] for name in with_low):
        return None
    first = max(with_low, key=lambda name: len(sets[name]))
    second = max(with_high, key=lambda name: len(sets[name]))
    if min(numbers[second]) != low + 1:
        return None
    return (
        f"Domain {second!r} has the labels {_show(sets[second])}, but domain {first!r} has "
        f"{_show(sets[first])}. One seems to count from {low + 1:g}, and the other from {low:g}."
    )


def _foreign(sets: LabelSets) -> str | None:
    """Find a domain whose labels are mostly its own, while it lacks most that the rest share."""
    counts = _count_domains(sets)
    in_all_but_one = {label for label, count in counts.items() if count == len(sets) - 1}
    for name, labels in reversed(list(sets.items())):
        own = {label for label in labels if counts[label] == 1}
        lacked = in_all_but_one - labels
        if min(len(own), len(lacked)) > len(labels - own) and len(own) + len(lacked) > 2:
            return (
                f"Domain {name!r} has the labels {_show(own)}, which no other domain has, and "
                f"lacks {_show(lacked)}, which all the others have."
            )
    return None


def label_mismatch(labels_by_domain: Mapping[Any, Collection[Any]]) -> str | None:
    """Name a domain that seems to label its classes in another way, or give None.

    A domain that merely lacks some classes is ordinary.
    """
    sets = {_plain(name): set(labels) for name, labels in labels_by_domain.items() if len(labels)}
    if len(sets) < 2:
        return None
    return _unlabelled(sets) or _respelled(sets) or _shifted(sets) or _foreign(sets)


def _like_missing_values(names: Collection[str]) -> list[str]:
    """Give the names that seem to mark a missing value.

    Among words, `none` may be a class, and among codes NA may be North America.
    """
    marks = sorted(filter(is_missing, names))
    others = set(names) - set(marks)
    if others and all(isinstance(_spelling(name), float) for name in others):
        return marks
    sure = ["", "nan", "NaN", "#N/A", "<NA>", "N/A"]
    if not all(name.isupper() or len(name) == 1 for name in others):
        sure += ["NA", "?", "NULL"]
    return [mark for mark in marks if mark in sure]


def _stands_alone(number: float, numbers: Collection[float]) -> bool:
    for distance in range(1, _NEAR + 1):
        if number + distance in numbers or number - distance in numbers:
            return False
    return True


def _far_off(numbers: Collection[float]) -> list[float]:
    """Give numbers such as -999 or 255 that stand alone, far from labels that are consecutive."""
    lone = [number for number in numbers if _stands_alone(number, numbers)]
    rest = set(numbers) - set(lone)
    if len(rest) < 2 or max(rest) - min(rest) != len(rest) - 1:
        return [number for number in lone if number in _SURE_MARKS]
    # Other numbers may be a choice among many classes, unless the rest count from the start.
    if (
        len(lone) == 1
        and len(rest) > 2
        and min(rest) in (0, 1)
        and lone[0] > _FAR_FACTOR * max(rest)
    ):
        return lone
    if all(number < 0 or number in _USUAL_MARKS for number in lone):
        return lone
    return []


def _like_unlabelled(names: Collection[str]) -> list[str]:
    """Give the labels that usually mean unlabelled. One of only two is a class."""
    if len(names) <= 2:
        return []
    name_of_number = {}
    for name in names:
        number = _spelling(name)
        if isinstance(number, float):
            name_of_number[number] = name
    if -1 in name_of_number and -2 not in name_of_number:
        marks = [-1.0]
    else:
        marks = _far_off(name_of_number)
    return [name_of_number[mark] for mark in marks] + list(filter(_NO_LABEL.fullmatch, names))


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).casefold()


def _words_of(name: str) -> list[str]:
    """Divide a name such as dayTrain1 or daytest into its words and numbers."""
    unglued = re.sub(r"(?=train|test)|(?<=[a-z]{3})(?=val|dev)", " ", _spaced(name))
    return re.findall(r"train(?:ing)?|test(?:ing)?|[^\W\d]+|\d+", unglued)


def _splits_of_one(domains: Collection[str]) -> list[str]:
    """Give domains whose names differ only in a word such as train or test, and its number."""
    # By the other words of their names: the domains, and whether each is named as a split.
    groups: dict[tuple[str, ...], list[tuple[str, bool]]] = defaultdict(list)
    numbered_splits = []
    for name in domains:
        words = _words_of(name)
        rest = [word for word in words if not _SPLIT.fullmatch(word) and word != "set"]
        if rest or len(name) > 2:  # Alone, tr and te are languages.
            groups[tuple(rest)].append((name, rest != words))
        if len(words) > 1 and _SPLIT.fullmatch(words[-2]) and re.fullmatch(r"\d+|.", words[-1]):
            numbered_splits.append((name, tuple(rest[:-1])))
    # By themselves, dev1 and dev2 may be devices, as strain and strain2 may be two strains.
    for name, stem in numbered_splits:
        is_sure = re.search(rf"\w\W+({_SURE_SPLIT})\W*\d+$", _spaced(name))
        if is_sure or any(not name.startswith(other) for other, _ in groups[stem]):
            groups[stem].append((name, True))
    for group in groups.values():
        if len(group) > 1 and any(is_split for _, is_split in group):
            return [name for name, _ in group]
    return []


def naming_doubts(classes_by_domain: Mapping[str, Collection[str]]) -> Iterator[Doubt]:
    """Name each class or domain that seems to be none, with the remedy."""
    counts = _count_domains(classes_by_domain)
    for what, names in (("label", counts), ("domain", classes_by_domain)):
        marks = _like_missing_values(names)
        if marks:
            text = (
                f"The {what} {marks[0]!r} seems to mark a missing value. Fill it in, or leave "
                f"those examples out. If it is a real {what}, rename it."
            )
            yield Doubt(text, "odd-label")
    marks = _like_unlabelled(counts)
    if marks:
        text = (
            f"The label {marks[0]} would count as a class. If it means unlabelled, leave those "
            "examples out. If it is a class, rename it, or number the classes from 0."
        )
        yield Doubt(text, "odd-label")
    splits = _splits_of_one(classes_by_domain)
    if splits:
        text = (
            f"{' and '.join(splits)} seem to be splits of one domain, so one would be trained on "
            "while another is held out. Join them, since each trial makes its own splits. If "
            "they are different domains, rename them."
        )
        yield Doubt(text, "split-domains")
    for domain, own in classes_by_domain.items():
        if len(classes_by_domain) > 1 and own and all(counts[name] == 1 for name in own):
            text = (
                f"Domain {domain!r} shares no class with the others: it has {_show(own)}. Label "
                "the classes alike in every domain, or leave it out."
            )
            yield Doubt(text, "label-mismatch")
            return


def naming_fault(classes_by_domain: Mapping[str, Collection[str]]) -> str:
    """Give the first of the `naming_doubts` in words, or "" if there is none."""
    for doubt in naming_doubts(classes_by_domain):
        return doubt.text
    return ""


def lookalikes(names_by_place: Mapping[str, Collection[str]]) -> str:
    """List the names that differ only by case, Unicode form, spaces, zeros or a full stop."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for place, names in names_by_place.items():
        for name in names:
            spellings[likeness(name)].setdefault(name, place)
    places = list(map(set, names_by_place.values()))
    clashes = []
    for found in spellings.values():
        # If several places all have each spelling, as with the letters a and A, they are meant.
        are_meant = len(places) > 1 and all(found.keys() <= names for names in places)
        if len(found) > 1 and not are_meant:
            clashes.append(" and ".join(f"{name!a} (in {place})" for name, place in found.items()))
    return "; ".join(clashes)


def doubts_of_labels(
    classes_by_domain: Mapping[str, Collection[str]],
    labels_by_domain: Mapping[str, Collection[Any]] | None = None,
) -> Iterator[Doubt]:
    """Give every doubt about the classes' names, and about an array's own labels for them."""
    mismatch = label_mismatch(labels_by_domain or classes_by_domain)
    if mismatch:
        yield Doubt(f"the domains' labels do not match. {mismatch} {RELABEL}", "label-mismatch")
    clash = lookalikes(classes_by_domain) or lookalikes({"the domains": list(classes_by_domain)})
    if clash:
        text = f"these names differ only in how they are written: {clash}. Write them alike."
        yield Doubt(text, "similar-names")
    yield from naming_doubts(classes_by_domain)


def _are_numbered_classes(numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Say whether many whole numbers name classes: they count from the start, or are codes."""
    step = math.gcd(*np.diff(np.sort(numbers)).astype(np.int64).tolist()) or 1
    share_taken = len(numbers) / (np.ptp(numbers) / step + 1)
    if numbers.min() in (0, 1) and step == 1 and share_taken >= _NEARLY_ALL:
        return True
    # A measurement fills its range, or else has values that hardly any row has.
    return share_taken < _SPARSE and (counts <= _RARE_ROWS).mean() < _FEW


def measurement_as_label(classes: Sequence[str], counts: np.ndarray) -> Iterator[Doubt]:
    """Give a doubt if the classes are numbers on a scale. `counts` has each one's rows."""
    numbers = np.array(list(map(as_number, classes)), float)
    is_number = np.isfinite(numbers)
    if is_number.mean() < 1 - _FEW:
        return
    numbers, counts = numbers[is_number], counts[is_number]
    if (numbers == numbers.round()).all():
        if len(numbers) <= _MOST_WHOLE_STEPS or _are_numbered_classes(numbers, counts):
            return
    elif len(numbers) <= _MOST_FRACTIONS:
        return
    text = (
        f"the label looks like a measurement: it has {len(numbers):,} different numbers, from "
        f"{numbers.min():g} to {numbers.max():g}, and each would be a class. Group them into "
        "classes, or name another column in --label_column."
    )
    yield Doubt(text, "numeric-label")
