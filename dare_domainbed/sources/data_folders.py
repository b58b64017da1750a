"""Noticing that one dataset's name has stood for two folders."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.data.manifests import domains_of, list_own
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations
from dare_domainbed.notices import abridged, warn
from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.results import JobResult


class _Place(NamedTuple):
    """Where a job's images lay."""

    folder: Path
    n_envs: int
    declared: bool = False
    """Whether a launch recorded it as the user's own dataset, perhaps with its `content`."""
    content: str = ""


def _place(result: JobResult, launch: Launch | None) -> _Place | None:
    name, n_envs = result.job.dataset, result.last.n_envs
    if launch and name in launch.folders:
        return _Place(Path(launch.folders[name]), n_envs, True, launch.contents.get(name, ""))
    if not (given := Path(result.last.data_dir or "")).is_absolute():
        return None
    if builtin := declarations.builtin_datasets().get(name):
        return _Place(given / builtin.folder, n_envs) if builtin.folder else None
    return _Place(given, n_envs)


def _content_now(place: _Place) -> str:
    try:
        is_the_dataset = len(domains_of(place.folder)) == place.n_envs
        return list_own(place.folder).fingerprint() if is_the_dataset else ""
    except (UserError, OSError):
        return ""


def _labels(dataset: str, places: Collection[_Place]) -> dict[_Place, str]:
    """Name each place by the first folder with its content. Give nothing if all are copies."""
    contents = {place: place.content or _content_now(place) for place in sorted(places)}
    gone = {place.folder for place in places if place.declared and not contents[place]}
    if len(set(filter(None, contents.values()))) < 2 and len(gone) < 2:
        if gone and len({place.folder for place in places}) > 1:
            warn(
                f"{dataset} was also read from {abridged(gone)}, which is gone. It counts as moved."
            )
        return {}
    names: dict[str | Path, str] = {}
    for place, content in contents.items():
        edited = f"#{content[:6]}" if str(place.folder) in names.values() else ""
        names.setdefault(content or place.folder, f"{place.folder}{edited}")
    return {place: names[content or place.folder] for place, content in contents.items()}


def data_folders(results: Sequence[JobResult]) -> dict[int, str]:
    """Give a name for each job's data, by the job's `id`, wherever a dataset's folders differ."""
    facts = launches.of_results(results)
    by_dataset: dict[str, dict[int, _Place]] = defaultdict(dict)
    for result in results:
        if place := _place(result, facts.get(result.folder)):
            by_dataset[result.job.dataset][id(result)] = place
    # Where every job has recorded a digest of its data, the folders need not be looked at.
    unrecorded = {result.job.dataset for result in results if not result.last.inputs.data}
    told = {}
    for dataset, of_jobs in by_dataset.items():
        places = set(of_jobs.values())
        if dataset in unrecorded and len(places) > 1 and (labels := _labels(dataset, places)):
            told.update({job: labels[place] for job, place in of_jobs.items()})
    return told
