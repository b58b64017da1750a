"""What a sweep's jobs ran on: the commit, library versions and data counts."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed.files import STATE_FOLDER, write_json
from dare_domainbed.report.records import Run

FORMAT = 1


class Provenance(msgspec.Struct):
    format: int
    commit: str | None
    versions: dict[str, str]
    images: dict[str, dict[str, int]]
    """dataset -> domain -> count, for the datasets that are folders of images."""
    jobs: list[str]
    folders: dict[str, str] = {}
    """Where the user's own datasets lay."""


def record(sweep: Path, facts: Mapping[str, Any], jobs: Iterable[str]) -> None:
    """Add a file for this launch. A later one wins for the jobs that it runs again."""
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    content = {"format": FORMAT, **facts, "jobs": sorted(jobs)}
    write_json(sweep / STATE_FOLDER / "provenance" / name, content)


def of_sweep(sweep: Path, unreadable: list[Path]) -> dict[Path, Provenance]:
    known = {}
    for path in sorted((sweep / STATE_FOLDER / "provenance").glob("[0-9]*.json")):
        try:
            launch = msgspec.json.decode(path.read_bytes(), type=Provenance)
        except (OSError, ValueError):
            unreadable.append(path)
            continue
        known.update({sweep / job: launch for job in launch.jobs})
    return known


def of_runs(runs: Sequence[Run], unreadable: list[Path]) -> dict[Path, Provenance]:
    sweeps = sorted({run.folder.parent for run in runs})
    return {job: one for sweep in sweeps for job, one in of_sweep(sweep, unreadable).items()}


def mixture_warnings(runs: Sequence[Run], known: Mapping[Path, Provenance]) -> list[str]:
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in runs:
        if launch := known.get(run.folder):
            dataset = run.args["dataset"]
            counts = launch.images.get(dataset)
            facts = {f"versions of {name}": version for name, version in launch.versions.items()}
            facts["DomainBed commits"] = launch.commit or ""
            facts["image counts"] = json.dumps(counts, ensure_ascii=False) if counts else ""
            for kind, value in facts.items():
                if value:
                    seen[dataset, kind].add(value)
    return [
        f"{dataset} mixes runs made with different {kind}: {' and '.join(sorted(values))}."
        for (dataset, kind), values in sorted(seen.items())
        if len(values) > 1
    ]
