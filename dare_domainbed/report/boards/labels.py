"""Short names for rows, which stay as they are when a further sweep is added."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from dare_domainbed.experiments.settings import Settings, algorithm_name, value_of
from dare_domainbed.files import json_digest
from dare_domainbed.store.job import SETTINGS, Job
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

_LONGEST_DETAIL = 40
_LONGEST_VALUE = 26
_MOST_DISTINGUISHING = ("route", "backbone", "fine_tuned", "backbone_step", "revision", "head_rows")


def short_value(value: str, longest: int = _LONGEST_DETAIL) -> str:
    """A path is known by its end."""
    return value if len(value) <= longest else "..." + value[3 - longest :]


def _detail(own: Settings, plain: Settings, keys: Collection[str]) -> str:
    pairs = {k: value_of(own, k) for k in sorted(keys) if value_of(own, k) != value_of(plain, k)}
    if len(whole := ", ".join(map("=".join, pairs.items()))) <= _LONGEST_DETAIL:
        return whole
    key = next(key for key in (*_MOST_DISTINGUISHING, *pairs) if key in pairs)
    return (
        f"{key}={short_value(pairs[key], _LONGEST_VALUE)}"[:_LONGEST_DETAIL]
        + f" #{json_digest(pairs)[:6]}"
    )


def short_labels(
    results: Sequence[JobResult],
    settings: Sequence[Settings],
    distinguishing: Mapping[str, Collection[str]],
    roots: Sequence[Path],
) -> list[str]:
    """One row of each algorithm has its bare name, and the others say how they differ from it.

    That row is in the first folder that has the algorithm. Of several, it fixes the least. On a
    dataset that it lacks, it takes the first folder's runs if those are all of one kind.
    """
    names = [algorithm_name(result.job.algorithm) for result in results]
    places = {root: at for at, root in reversed(list(enumerate(roots)))}

    def precedence(at: int) -> tuple[object, ...]:
        folder, job, own = results[at].folder, results[at].job, settings[at]
        place = next(places[one] for one in (folder, *folder.parents) if one in places)
        n_fixed = len(job.overrides) + sum(getattr(job, k) != getattr(Job, k) for k in SETTINGS)
        # Of a head's revisions, the one that was fitted last is the one that its name stands for.
        age = -(folder / RESULTS).stat().st_mtime if "revision" in distinguishing[names[at]] else 0
        return (
            place,
            n_fixed,
            age,
            len(own),
            [own.get(key, "") for key in sorted(distinguishing[names[at]])],
        )

    kinds = [
        (name, *(value_of(own, key) for key in sorted(distinguishing[name])))
        for name, own in zip(names, settings, strict=True)
    ]
    order = sorted((precedence(at), at) for at, name in enumerate(names) if distinguishing[name])
    datasets, side_by_side = defaultdict(set), defaultdict(set)
    for (place, *_), at in order:
        datasets[kinds[at]].add(where := (names[at], results[at].job.dataset))
        side_by_side[place, where].add(kinds[at])
    labels: dict[tuple[str, ...], str] = {}
    plain: dict[str, Settings] = {}
    taken: set[tuple[str, str]] = set()
    for (place, *_), at in order:
        if (kind := kinds[at]) in labels:
            continue
        name, is_first = kind[0], kind[0] not in plain
        first = plain.setdefault(name, settings[at])
        is_alone = all(side_by_side[place, where] <= {kind} for where in datasets[kind])
        if is_first or (is_alone and taken.isdisjoint(datasets[kind])):
            taken |= datasets[kind]
            labels[kind] = name
        else:
            labels[kind] = f"{name} ({_detail(settings[at], first, distinguishing[name])})"
    return [labels.get(kind, kind[0]) for kind in kinds]
