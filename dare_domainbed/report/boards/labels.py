"""Short names for rows, which stay as they are when a further sweep is added."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.experiments import legacy
from dare_domainbed.experiments.settings import (
    SHOWN_DIGITS,
    Settings,
    algorithm_name,
    full_label,
    value_of,
)
from dare_domainbed.files import json_digest
from dare_domainbed.store.job import SETTINGS, Job
from dare_domainbed.store.launches import revisions_in
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

# In characters. They keep a table within the width of a terminal.
_LONGEST_DETAIL = 40
_LONGEST_VALUE = 26
_MOST_DISTINGUISHING = ("route", "backbone", "fine_tuned", "backbone_step", "revision", "head_rows")

Values = tuple[str, ...]  # Of an algorithm's distinguishing settings. They identify an experiment.
Revisions = Callable[[Path], Mapping[str, str]]


def short_value(value: str, longest: int = _LONGEST_DETAIL) -> str:
    """Cut a long value to its end, by which a path is known."""
    if len(value) <= longest:
        return value
    return "..." + value[len("...") - longest :]


def short_label(name: str, settings: Settings, keys: Collection[str]) -> str:
    """Give a name with some settings. A long list of them is cut to its main one and a hash."""
    shown = {key: value_of(settings, key) for key in sorted(keys)}
    detail = ", ".join(f"{key}={value}" for key, value in shown.items())
    if len(detail) <= _LONGEST_DETAIL:
        return full_label(name, settings, keys)
    main_key = next(key for key in (*_MOST_DISTINGUISHING, *shown) if key in shown)
    main = f"{main_key}={short_value(shown[main_key], _LONGEST_VALUE)}"[:_LONGEST_DETAIL]
    return f"{name} ({main} #{json_digest(shown)[:SHOWN_DIGITS]})"


class _Claim(NamedTuple):
    """A job's claim to its algorithm's bare name. The least wins."""

    input_folder: int
    """The place of its sweep in `--input_dir`."""
    n_fixed: int
    """How many hparams and arguments the user fixed."""
    revision: tuple[bool, float]
    """Whether another revision of its head was asked for since, and how old it is."""
    recipe: int
    """The number of its head's recipe, negated so that the newest wins."""
    n_settings: int
    values: list[str]
    """They settle what is still equal."""


@dataclass
class _Experiment:
    """The jobs of one algorithm that agree in every distinguishing setting."""

    claim: _Claim
    """That of its best job."""
    settings: Settings
    datasets: set[str] = field(default_factory=set)


def _input_folder(result: JobResult, places: Mapping[Path, int]) -> int:
    """Give the place in `--input_dir` of the folder that a job was found in."""
    folder = result.folder
    while folder not in places and folder != folder.parent:
        folder = folder.parent
    return places[folder]


def _n_fixed(job: Job) -> int:
    changed = [key for key in SETTINGS if getattr(job, key) != getattr(Job, key)]
    return len(job.overrides) + len(changed)


def _revision_rank(
    result: JobResult, settings: Settings, asked_for: Revisions
) -> tuple[bool, float]:
    """Rank a user's head so that the revision last asked for, or else last fitted, is least."""
    wanted = asked_for(result.folder.parent).get(settings.get("head", ""))
    is_outdated = wanted is not None and wanted != settings.get("revision")
    return is_outdated, -(result.folder / RESULTS).stat().st_mtime


def _claims(
    jobs: Sequence[tuple[JobResult, Settings]], keys: Sequence[str], roots: Sequence[Path]
) -> list[_Claim]:
    """Give each job's claim. `keys` are the settings in which these jobs differ."""
    places: dict[Path, int] = {}
    for place, root in enumerate(roots):
        places.setdefault(root, place)
    asked_for = cache(revisions_in)
    claims = []
    for result, settings in jobs:
        place = _input_folder(result, places)
        if legacy.is_superseded(result, settings):  # It yields to a newer fit in any folder.
            place += len(roots)
        revision = (False, 0.0)
        if "revision" in keys:
            revision = _revision_rank(result, settings, asked_for)
        values = [settings.get(key, "") for key in keys]
        recipe = -int(settings.get("recipe", 0))
        claims.append(_Claim(place, _n_fixed(result.job), revision, recipe, len(settings), values))
    return claims


def _labels_of_algorithm(
    name: str,
    jobs: Sequence[tuple[JobResult, Settings]],
    keys: Sequence[str],
    roots: Sequence[Path],
) -> list[str]:
    """Give the label of each job of one algorithm.

    The experiment with the best claim has the bare name. On the datasets that it lacks, another has
    that name too, if no rival stands beside it in its input folder.
    """
    job_values = []
    experiments: dict[Values, _Experiment] = {}
    side_by_side: dict[tuple[int, str], set[Values]] = defaultdict(set)
    for (result, settings), claim in zip(jobs, _claims(jobs, keys, roots), strict=True):
        values = tuple(value_of(settings, key) for key in keys)
        job_values.append(values)
        experiment = experiments.setdefault(values, _Experiment(claim, settings))
        if claim < experiment.claim:
            experiment.claim = claim
            experiment.settings = settings
        experiment.datasets.add(result.job.dataset)
        side_by_side[claim.input_folder, result.job.dataset].add(values)

    ranked = sorted(experiments.items(), key=lambda item: item[1].claim)
    first = ranked[0][1]
    labels = {}
    datasets_with_bare_name: set[str] = set()
    for values, experiment in ranked:
        rivals: set[Values] = set()
        for dataset in experiment.datasets:
            rivals |= side_by_side[experiment.claim.input_folder, dataset] - {values}
        name_is_free = datasets_with_bare_name.isdisjoint(experiment.datasets)
        if experiment is first or (name_is_free and not rivals):
            labels[values] = name
            datasets_with_bare_name |= experiment.datasets
            continue
        changed = []
        for key, value in zip(keys, values, strict=True):
            if value != value_of(first.settings, key):
                changed.append(key)
        labels[values] = short_label(name, experiment.settings, changed)
    return [labels[values] for values in job_values]


def short_labels(
    results: Sequence[JobResult],
    settings: Sequence[Settings],
    distinguishing: Mapping[str, Collection[str]],
    roots: Sequence[Path],
) -> list[str]:
    """Give each job's label: its algorithm's bare name, or how it differs from that name's row.

    `distinguishing` has the settings in which each algorithm's rows differ, and `roots` are the
    folders of `--input_dir`.
    """
    labels = [algorithm_name(result.job.algorithm) for result in results]
    indices_by_name = defaultdict(list)
    for index, name in enumerate(labels):
        if distinguishing[name]:
            indices_by_name[name].append(index)
    for name, indices in indices_by_name.items():
        jobs = [(results[index], settings[index]) for index in indices]
        found = _labels_of_algorithm(name, jobs, sorted(distinguishing[name]), roots)
        for index, label in zip(indices, found, strict=True):
            labels[index] = label
    return labels
