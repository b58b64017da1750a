"""Short names for rows, which stay as they are when a further sweep is added."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

from dare_domainbed.experiments.settings import Settings, algorithm_name, full_label, value_of
from dare_domainbed.files import json_digest
from dare_domainbed.store.job import SETTINGS, Job
from dare_domainbed.store.launches import revisions_in
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

_LONGEST_DETAIL = 40
_LONGEST_VALUE = 26
_MOST_DISTINGUISHING = ("route", "backbone", "fine_tuned", "backbone_step", "revision", "head_rows")


def short_value(value: str, longest: int = _LONGEST_DETAIL) -> str:
    """A path is known by its end."""
    return value if len(value) <= longest else "..." + value[3 - longest :]


def short_label(name: str, own: Settings, keys: Collection[str]) -> str:
    """A long list of settings is cut to its main one and a hash."""
    pairs = {key: value_of(own, key) for key in sorted(keys)}
    if len(", ".join(map("=".join, pairs.items()))) <= _LONGEST_DETAIL:
        return full_label(name, own, keys)
    key = next(key for key in (*_MOST_DISTINGUISHING, *pairs) if key in pairs)
    main = f"{key}={short_value(pairs[key], _LONGEST_VALUE)}"[:_LONGEST_DETAIL]
    return f"{name} ({main} #{json_digest(pairs)[:6]})"


def short_labels(
    results: Sequence[JobResult],
    settings: Sequence[Settings],
    distinguishing: Mapping[str, Collection[str]],
    roots: Sequence[Path],
) -> list[str]:
    """One row of each algorithm has its bare name, and the others say how they differ from it.

    That row is in the first folder that has the algorithm. Of several, it fixes the least. On a
    dataset that it lacks, it takes the first folder's runs if those are all one experiment.
    """
    names = [algorithm_name(result.job.algorithm) for result in results]
    keys = {name: sorted(distinguishing[name]) for name in set(names)}
    places = {root: at for at, root in reversed(list(enumerate(roots)))}
    asked_for = cache(revisions_in)

    def precedence(at: int) -> tuple[object, ...]:
        folder, job, own = results[at].folder, results[at].job, settings[at]
        place = next(places[one] for one in (folder, *folder.parents) if one in places)
        n_fixed = len(job.overrides) + sum(getattr(job, k) != getattr(Job, k) for k in SETTINGS)
        if not results[at].last.fit.rows and own.keys() & {"revision", "dare_prior"}:
            place += len(roots)  # It was fitted by rules that have since been corrected.
        age = False, 0.0
        if "revision" in keys[names[at]]:  # The name stands for the one last asked for, or fitted.
            wanted = asked_for(folder.parent).get(own.get("head", ""))
            age = wanted not in (None, own.get("revision")), -(folder / RESULTS).stat().st_mtime
        return place, n_fixed, age, len(own), [own.get(key, "") for key in keys[names[at]]]

    rows = [
        (name, *(value_of(own, key) for key in keys[name]))
        for name, own in zip(names, settings, strict=True)
    ]
    order = sorted((precedence(at), at) for at, name in enumerate(names) if keys[name])
    datasets, side_by_side = defaultdict(set), defaultdict(set)
    for (place, *_), at in order:
        datasets[rows[at]].add(where := (names[at], results[at].job.dataset))
        side_by_side[place, where].add(rows[at])
    labels: dict[tuple[str, ...], str] = {}
    plain: dict[str, Settings] = {}
    taken: set[tuple[str, str]] = set()
    for (place, *_), at in order:
        if (row := rows[at]) in labels:
            continue
        name, own = names[at], settings[at]
        first = plain.setdefault(name, own)
        is_alone = all(side_by_side[place, where] <= {row} for where in datasets[row])
        if first is own or (is_alone and taken.isdisjoint(datasets[row])):
            taken |= datasets[row]
            labels[row] = name
        else:
            changed = [key for key in keys[name] if value_of(own, key) != value_of(first, key)]
            labels[row] = short_label(name, own, changed)
    return [labels.get(row, row[0]) for row in rows]
