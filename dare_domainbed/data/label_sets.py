"""Noticing domains whose labels do not mean what the other domains' do."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

_SHOWN = 8
_UNLABELLED = (-1, "-1", b"-1")


def _show(labels: Collection[Any]) -> str:
    plain = [label.item() if hasattr(label, "item") else label for label in labels]
    ordered = sorted(plain, key=lambda x: (0, x) if isinstance(x, Real) else (1, repr(x)))
    return ", ".join(map(repr, ordered[:_SHOWN])) + ", ..." * (len(ordered) > _SHOWN)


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


def _unlabelled(sets: Mapping[Any, set[Any]]) -> str | None:
    every = set().union(*sets.values())
    for mark in every.intersection(_UNLABELLED):
        holders = {name: labels for name, labels in sets.items() if mark in labels}
        name = min(holders, key=lambda holder: len(sets[holder]))
        # It is a class if it is one of two, or if most domains hold it among the others.
        usual = len(every) <= 2 or (2 * len(holders) > len(sets) and len(sets[name]) > 1)
        if not usual or every != set().union(*holders.values()):
            return (
                f"Domain {name!r} has the label -1, beside the classes {_show(every - {mark})}. "
                "If -1 means unlabelled, leave those rows out: it would count as a class."
            )
    return None


def _respelled(sets: Mapping[Any, set[Any]]) -> str | None:
    first: dict[Any, tuple[Any, Any]] = {}
    for name, labels in sets.items():
        for label in sorted(labels, key=repr):
            other, theirs = first.setdefault(_spelling(label), (name, label))
            # A domain that holds both spellings tells them apart, as 'a' and 'A' among letters.
            if theirs != label and not any({label, theirs} <= both for both in sets.values()):
                return (
                    f"Domain {name!r} has the label {_show([label])} where domain {other!r} has "
                    f"{_show([theirs])}. They would count as two classes."
                )
    return None


def _shifted(sets: Mapping[Any, set[Any]]) -> str | None:
    numbers = {name: set(map(_spelling, labels)) for name, labels in sets.items()}
    every = set().union(*numbers.values())
    if not all(isinstance(label, Real) for label in every):
        return None
    low, high = min(every), max(every)
    early = [name for name, labels in numbers.items() if low in labels]
    late = [name for name, labels in numbers.items() if high in labels]
    if set(early) & set(late) or high - low < 2:
        return None
    if not any(high - 1 in numbers[name] for name in early):
        return None
    first, second = (max(names, key=lambda name: len(sets[name])) for names in (early, late))
    if min(numbers[second]) != low + 1:
        return None
    return (
        f"Domain {second!r} has the labels {_show(sets[second])}, but domain {first!r} has "
        f"{_show(sets[first])}. One seems to count from {low + 1:g}, and the other from {low:g}."
    )


def _foreign(sets: Mapping[Any, set[Any]]) -> str | None:
    """Find a domain whose labels are mostly its own, while it lacks most that the rest share."""
    counts = Counter(label for labels in sets.values() for label in labels)
    for name, labels in reversed(list(sets.items())):
        own = {label for label in labels if counts[label] == 1}
        lacked = {x for x, count in counts.items() if count == len(sets) - 1 and x not in labels}
        if min(len(own), len(lacked)) > len(labels - own) and len(own) + len(lacked) > 2:
            return (
                f"Domain {name!r} has the labels {_show(own)}, which no other domain has, and "
                f"lacks {_show(lacked)}, which all the others have."
            )
    return None


def minus_one_as_a_class(classes: Collection[Any]) -> str:
    if len(classes) <= 2 or not set(classes).intersection(_UNLABELLED):
        return ""
    return "The label -1 counts as a class. If it marks unlabelled rows, drop them."


def same_domains(short: Sequence[str], full: Sequence[str]) -> bool:
    """Say whether each name is, or abbreviates, the other's in its place: A for art_painting."""
    return len(short) == len(full) and all(
        re.match(".*".join(map(re.escape, one)), other, re.IGNORECASE)
        for one, other in zip(short, full, strict=True)
    )


def _as_read(name: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c)[0] != "C")
    return "".join(letters).casefold().strip().rstrip(".")


def lookalikes(names_by_place: Mapping[str, Collection[str]]) -> str:
    """List the names that differ only by case, Unicode form, outer spaces or a full stop."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for place, names in names_by_place.items():
        for name in names:
            spellings[_as_read(name)].setdefault(name, place)
    places = list(map(set, names_by_place.values()))
    return "; ".join(
        " and ".join(f"{name!a} (in {place})" for name, place in found.items())
        for found in spellings.values()
        # If several places all have each spelling, as with the letters a and A, they are meant.
        if len(found) > 1 and not (len(places) > 1 and all(found.keys() <= one for one in places))
    )


def label_mismatch(labels_by_domain: Mapping[Any, Collection[Any]]) -> str | None:
    """Name a domain that seems to label its classes in another way, or give None.

    A domain that merely lacks some classes is ordinary.
    """
    sets = {
        name.item() if hasattr(name, "item") else name: set(labels)
        for name, labels in labels_by_domain.items()
        if len(labels)
    }
    if len(sets) < 2:
        return None
    return _unlabelled(sets) or _respelled(sets) or _shifted(sets) or _foreign(sets)
