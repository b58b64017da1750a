"""Noticing domains whose labels do not mean what the other domains' do."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

RELABEL = "Give each class one label in every domain."
_SHOWN = 8
_UNLABELLED = (-1, "-1", b"-1")
_MISSING = re.compile(
    r"|n[./]?a\.?|na[nt]|inf|null|none|nil|missing|unknown|[?.-]+|#n/a|#[a-z/0]+[!?]|<na>|\\n"
    r"|unk|undefined|unassigned|unclassified|ignored?|void|tbd|not[ _-]?available",
    re.IGNORECASE,
)
_NO_LABEL = re.compile(r"[\W_]*(un|not?)[ _-]?(label(l?ed)?|annotated)[\W_]*", re.IGNORECASE)
_SURE_SPLIT = r"train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|holdout|split|fold"
_SPLIT = re.compile(rf"({_SURE_SPLIT}|dev|trn|tst|tr|te|ts)(set)?")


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


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def _missing_marks(names: Collection[str]) -> list[str]:
    """Among words, `none` may be a class, and among codes NA may be North America."""
    marks = sorted(filter(is_missing, names))
    others = set(names) - set(marks)
    if others and all(isinstance(_spelling(name), float) for name in others):
        return marks
    codes = all(name.isupper() or len(name) == 1 for name in others)
    sure = ("", "nan", "NaN", "#N/A", "<NA>", "N/A", *(() if codes else ("NA", "?", "NULL")))
    return [mark for mark in marks if mark in sure]


def _far_off(numbers: Collection[float]) -> list[float]:
    """Give numbers such as -999 or 255 that stand alone, far from labels that are consecutive."""
    lone = [
        x for x in numbers if not any(x + d in numbers or x - d in numbers for d in range(1, 9))
    ]
    rest = set(numbers) - set(lone)
    if len(rest) < 2 or max(rest) - min(rest) != len(rest) - 1:
        return [x for x in lone if x in (-99, -999, -9999)]
    # Other numbers may be a choice among many classes, unless the rest count from the start.
    if len(lone) == 1 and len(rest) > 2 and min(rest) in (0, 1) and lone[0] > 10 * max(rest):
        return lone
    return lone if all(x < 0 or x in (99, 255, 999, 9999, 65535) for x in lone) else []


def _no_class(names: Collection[str]) -> list[str]:
    """Give the labels that usually mean unlabelled. One of only two is a class."""
    numbers = {x: name for name in names if isinstance(x := _spelling(name), float)}
    marks = [-1.0] if -1 in numbers and -2 not in numbers else _far_off(numbers)
    found = [*(numbers[x] for x in marks), *filter(_NO_LABEL.fullmatch, names)]
    return found if len(names) > 2 else []


def _splits_of_one(domains: Collection[str]) -> list[str]:
    """Give domains whose names differ only in a word such as train or test, and its number."""
    by_rest, numbered = defaultdict(list), []
    for name in domains:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).casefold()
        unglued = re.sub(r"(?=train|test)|(?<=[a-z]{3})(?=val|dev)", " ", spaced)
        words = re.findall(r"train(?:ing)?|test(?:ing)?|[^\W\d]+|\d+", unglued)
        rest = [word for word in words if not _SPLIT.fullmatch(word) and word != "set"]
        if rest or len(name) > 2:  # Alone, tr and te are languages.
            by_rest[tuple(rest)].append((name, rest != words))
        if len(words) > 1 and _SPLIT.fullmatch(words[-2]) and re.fullmatch(r"\d+|.", words[-1]):
            sure = re.search(rf"\w\W+({_SURE_SPLIT})\W*\d+$", spaced)
            numbered.append((name, tuple(rest[:-1]), sure))
    # By themselves, dev1 and dev2 may be devices, as strain and strain2 may be two strains.
    for name, stem, sure in numbered:
        if sure or any(not name.startswith(other) for other, _ in by_rest[stem]):
            by_rest[stem].append((name, True))
    for group in by_rest.values():
        if len(group) > 1 and any(is_split for _, is_split in group):
            return [name for name, _ in group]
    return []


def naming_fault(classes_by_domain: Mapping[str, Collection[str]]) -> str:
    """Name a class or a domain that is none, with the remedy."""
    counts = Counter(name for names in classes_by_domain.values() for name in names)
    for what, names in (("label", counts), ("domain", classes_by_domain)):
        if marks := _missing_marks(names):
            return (
                f"The {what} {marks[0]!r} seems to mark a missing value. Fill it in, or leave "
                f"those examples out. If it is a real {what}, rename it."
            )
    if marks := _no_class(counts):
        return (
            f"The label {marks[0]} would count as a class. If it means unlabelled, leave those "
            "examples out. If it is a class, rename it, or number the classes from 0."
        )
    if splits := _splits_of_one(classes_by_domain):
        return (
            f"{' and '.join(splits)} seem to be splits of one domain, so one would be trained on "
            "while another is held out. Join them, since each trial makes its own splits. If "
            "they are different domains, rename them."
        )
    for domain, own in classes_by_domain.items():
        if len(classes_by_domain) > 1 and own and all(counts[name] == 1 for name in own):
            return (
                f"Domain {domain!r} shares no class with the others: it has {_show(own)}. Label "
                "the classes alike in every domain, or leave it out."
            )
    return ""


# DomainBed's names for the domains of its image datasets, and the folders that they stand for.
_FOLDERS_OF_DOMAINBED = {
    ("A", "C", "P", "S"): ("art_painting", "cartoon", "photo", "sketch"),
    ("C", "L", "S", "V"): ("Caltech101", "LabelMe", "SUN09", "VOC2007"),
    ("A", "C", "P", "R"): ("Art", "Clipart", "Product", "Real World"),
    ("L100", "L38", "L43", "L46"): ("location_100", "location_38", "location_43", "location_46"),
    ("clip", "info", "paint", "quick", "real", "sketch"): (
        "clipart",
        "infograph",
        "painting",
        "quickdraw",
        "real",
        "sketch",
    ),
}


def _folder_key(name: str) -> str:
    """Copies of a dataset differ in case and separators: Real World, Real_World, RealWorld."""
    return re.sub(r"[ _-]", "", name).casefold()


def same_domains(short: Sequence[str], full: Sequence[str]) -> bool:
    """Say whether the names are equal, or are DomainBed's own and those of its own folders."""
    if tuple(short) == tuple(full):
        return True
    folders = _FOLDERS_OF_DOMAINBED.get(tuple(short))
    return folders is not None and list(map(_folder_key, folders)) == list(map(_folder_key, full))


def misplaced_folders(short: Sequence[str], found: Sequence[str]) -> list[str]:
    """Give the folders of one of DomainBed's datasets that sort into another domain's place."""
    meant = list(map(_folder_key, _FOLDERS_OF_DOMAINBED.get(tuple(short), short)))
    misplaced = []
    for place, folder in enumerate(found):
        key = _folder_key(folder)
        if key in meant and meant.index(key) != place:
            misplaced.append(folder)
    return misplaced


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
