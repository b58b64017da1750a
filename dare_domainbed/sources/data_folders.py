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
    """Give the folder that a job read its images from, if that can be told."""
    name = result.job.dataset
    n_envs = result.last.n_envs
    if launch and name in launch.folders:
        content = launch.contents.get(name, "")
        return _Place(Path(launch.folders[name]), n_envs, declared=True, content=content)
    data_dir = Path(result.last.data_dir or "")
    if not data_dir.is_absolute():
        return None
    builtin = declarations.builtin_datasets().get(name)
    if builtin is None:
        return _Place(data_dir, n_envs)
    if builtin.folder:
        return _Place(data_dir / builtin.folder, n_envs)
    return None


def _content_now(place: _Place) -> str:
    """Give the folder's fingerprint, or nothing if the dataset is no longer there."""
    try:
        if len(domains_of(place.folder)) != place.n_envs:
            return ""
        return list_own(place.folder).fingerprint()
    except (UserError, OSError):
        return ""


def _labels(dataset: str, places: Collection[_Place]) -> dict[_Place, str]:
    """Name each place by the first folder with its content. Give nothing if all are copies."""
    contents = {place: place.content or _content_now(place) for place in sorted(places)}
    known_contents = set(contents.values()) - {""}
    gone = {place.folder for place in places if place.declared and not contents[place]}
    if len(known_contents) < 2 and len(gone) < 2:
        if gone and len({place.folder for place in places}) > 1:
            warn(
                f"{dataset} was also read from {abridged(gone)}, which is gone. It counts as moved."
            )
        return {}
    names: dict[str | Path, str] = {}
    labels = {}
    for place, content in contents.items():
        name = str(place.folder)
        if name in names.values():  # The folder was edited between two launches.
            name += f"#{content[:6]}"
        labels[place] = names.setdefault(content or place.folder, name)
    return labels


def data_folders(results: Sequence[JobResult]) -> dict[int, str]:
    """Give a name for each job's data, by the job's `id`, wherever a dataset's folders differ."""
    launch_of = launches.of_results(results)
    places_by_dataset: dict[str, dict[int, _Place]] = defaultdict(dict)
    # Where every job has recorded a digest of its data, the folders need not be looked at.
    unidentified = set()
    for result in results:
        place = _place(result, launch_of.get(result.folder))
        if place:
            places_by_dataset[result.job.dataset][id(result)] = place
        if not result.last.inputs.identifies_data:
            unidentified.add(result.job.dataset)
    names = {}
    for dataset, place_of_job in places_by_dataset.items():
        places = set(place_of_job.values())
        if dataset not in unidentified or len(places) < 2:
            continue
        labels = _labels(dataset, places)
        for job, place in place_of_job.items():
            if place in labels:
                names[job] = labels[place]
    return names
