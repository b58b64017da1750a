"""One zip file with the evidence of some sweeps: for `archive`, and for Python."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, atomic_path, require_new_file
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.archives.code_of_jobs import CodeOfJobs, CopyPlace
from dare_domainbed.report.archives.contents import (
    Contents,
    contents_of,
    copy_contents,
    remover_for,
)
from dare_domainbed.report.archives.manifest import DatasetFacts, Manifest
from dare_domainbed.report.archives.paths import PathRemover, paths_in_code
from dare_domainbed.report.archives.zip_files import Unpacked, is_archive, pack
from dare_domainbed.report.boards.board import Board
from dare_domainbed.report.destination import Place
from dare_domainbed.report.evidence.protocol import recorded_versions
from dare_domainbed.report.inputs import Inputs, input_places
from dare_domainbed.report.leaderboard import Report, ReportRequest, report_of
from dare_domainbed.report.render.formats import as_csv, as_markdown
from dare_domainbed.store import same_code
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

_README = """\
These are the records of a DomainBed sweep, with no weights and no data.

leaderboard.md, leaderboard.csv  The results.
versions.json                    The software that the jobs ran on, where they recorded it.
launches.json                    The spec and the code with which each row was launched.
sweep*/*/results.jsonl           Each job's records, in DomainBed's layout.
sweep*/_dare/specs               The spec of each launch.
sweep*/_dare/code                The author's own code, as it ran.

A path of the author's machine appears as /removed-N. With dare-domainbed and a checkout of
DomainBed, these commands work out the results again from the zip file, and run none of its code:

dare-domainbed collect --input_dir THIS.zip --output report.html
dare-domainbed runs --input_dir THIS.zip --output runs.csv
"""
_KEPT = """
With --keep, the author has stated that these edits of the code changed no result. So results from
before and after an edit share a row. Nothing has checked that statement.

"""


@dataclass(frozen=True)
class Archive:
    """What `archive` wrote."""

    path: Path
    n_bytes: int
    n_jobs: int
    specs: list[str]
    """The names of the specs in the zip file."""
    code: list[str]
    """The names of the files of plugin code in it."""
    paths_in_code: dict[str, list[str]]
    """The absolute paths that are still in that code, by the file and line of each."""


def _all_results(report: Report) -> list[JobResult]:
    return [*report.jobs.sweeps.results, *report.jobs.sweeps.unfinished]


def _shown_values(report: Report) -> set[str]:
    """Give the values that a label, a note or the column of backbones may show."""
    values: set[str] = set()
    for entry in report.jobs.entries:
        values.update(entry.settings.values())
    return values


def _outdated_heads(boards: Sequence[Board], inputs: Inputs) -> set[Path]:
    folders = set()
    for board in boards:
        for cell in board.cells():
            for run in cell.selected.values():
                if inputs.is_outdated(run.result):
                    folders.add(run.result.folder)
    return folders


def _manifest(report: Report, inputs: Inputs, contents: Contents, remover: PathRemover) -> Manifest:
    """State all that the report took from this machine, and not from the files that are copied."""
    datasets = {}
    data_folders = {}
    for result in _all_results(report):
        dataset = result.job.dataset
        if dataset not in datasets:
            domains = inputs.declared_domains(dataset)
            datasets[dataset] = DatasetFacts(domains, inputs.default_steps(dataset))
        if id(result) in report.jobs.data_folders:
            name = remover.from_value(report.jobs.data_folders[id(result)])
            data_folders[contents.jobs[result.folder]] = name
    by_time = defaultdict(list)
    for job, name in contents.jobs.items():
        by_time[(job / RESULTS).stat().st_mtime].append(name)
    return Manifest(
        sweeps=contents.sweeps,
        datasets=datasets,
        jobs_by_age=[by_time[time] for time in sorted(by_time)],
        data_folders=data_folders,
        outdated_heads=sorted(contents.jobs[job] for job in _outdated_heads(report.boards, inputs)),
    )


def _rows_of(report: Report) -> Counter[Hashable]:
    """Give each row's name and numbers. Of a name that may show a path, only its kind counts."""
    rows: Counter[Hashable] = Counter()
    for board in report.boards:
        if board.is_averages:
            continue
        for row in board.rows:
            [entry] = row.entries
            name: Hashable = row.label
            if any("/" in entry.settings.get(key, "") for key in entry.distinguishing):
                name = entry.algorithm, entry.step, row.label == entry.algorithm
            cells = tuple((cell.estimate.mean, cell.estimate.stderr) for cell in row.cells)
            rows[board.rule.key, board.dataset, tuple(board.columns), name, cells] += 1
    return rows


def _code_of_jobs(report: Report) -> CodeOfJobs:
    return CodeOfJobs(_all_results(report), report.jobs.names.launches)


def _copies_behind(report: Report) -> set[CopyPlace]:
    """Give the copies of the user's code from which any of the results came."""
    code = _code_of_jobs(report)
    copies = set()
    for result in _all_results(report):
        copies.update(code.copies_of(result))
    return copies


def _launches_by_row(report: Report, folder: Path) -> dict[str, dict[str, list[str]]]:
    """Give, by table and row, the specs and copies of code in `folder` that its jobs ran with."""
    code = _code_of_jobs(report)
    found: dict[str, dict[str, list[str]]] = {}
    for entry in report.jobs.entries:
        places = set()
        for result in entry.all_results():
            launch = report.jobs.names.launches.get(result.folder)
            if launch and launch.spec:
                places.add(result.folder.parent / launch.spec)
            places.update(copy.sweep / copy.place for copy in code.copies_of(result))
        names = [place.relative_to(folder).as_posix() for place in places if place.exists()]
        found.setdefault(entry.table, {})[entry.label] = sorted(names)
    return found


def _readme(sweeps: Iterable[Path]) -> str:
    """Describe the archive, with each edit that its author has stated to change no result."""
    kept = []
    for sweep in sorted(sweeps):
        for statement in same_code.statements_in(sweep):
            for digest in statement.kept:
                kept.append(f"{statement.name}: the digests {statement.stored} and {digest}\n")
    if not kept:
        return _README
    return _README + _KEPT + "".join(dict.fromkeys(kept))


def _write_leaderboard(original: Report, manifest: Manifest, folder: Path) -> None:
    """Add the leaderboard of the copies in `folder`, which must be that of the originals."""
    copied = Unpacked(folder, Path("."), manifest)
    copied.restore_ages()
    report = report_of(Inputs(copied.roots, [copied]), ReportRequest())
    if _rows_of(report) != _rows_of(original):
        raise UserError(
            "The copied records do not give the sweep's leaderboard, so no archive is written. If "
            "jobs were finishing meanwhile, run the command again."
        )
    versions = recorded_versions(report.jobs.sweeps.results, report.jobs.names.launches)
    texts = {
        "leaderboard.md": as_markdown(report.document),
        "leaderboard.csv": as_csv(report.document),
        "versions.json": json.dumps(versions, indent=1) + "\n",
        "launches.json": json.dumps(_launches_by_row(report, folder), indent=1) + "\n",
        "README.txt": _readme({result.folder.parent for result in _all_results(report)}),
    }
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode("utf-8", "backslashreplace"))


def _paths_in_code(contents: Contents) -> dict[str, list[str]]:
    found = {}
    for file, name in contents.code.items():
        for number, line in enumerate(file.read_text("utf-8", "replace").splitlines(), 1):
            paths = [] if line.startswith("#!") else paths_in_code(line)
            if paths:
                found[f"{name}:{number}"] = paths
    return found


def _warn_of_gaps(report: Report, contents: Contents) -> None:
    """Say what a reviewer would look for in vain."""
    if not contents.specs:
        warn("The archive has no spec, since no launch stored one in the sweep.")
    if contents.left_out_of_code:
        names = abridged(sorted(set(contents.left_out_of_code)))
        warn(f"The archive leaves out {names} from the copy of your code, which may be data.")
    without_code = set()
    code = _code_of_jobs(report)
    for result in _all_results(report):
        if code.is_missing(result):
            without_code.add(result.job.algorithm)
    if without_code:
        warn(
            f"The archive lacks the code of {abridged(sorted(without_code))}: a sweep has a copy "
            "only of the plugins that `launch` ran. Hand that code in beside it."
        )


def _require_settled(sweeps: Iterable[Path]) -> None:
    for sweep in sorted(sweeps):
        if (sweep / STATE_FOLDER / "redo.json").exists():
            raise UserError(
                f"A --redo in {sweep} is half done, so a row may be incomplete. Launch again to "
                "finish it."
            )


@isolated()
def archive(input_dir: Place | Iterable[Place], *, output: Place) -> Archive:
    """Write a sweep's evidence to one small zip file, as `dare-domainbed archive` does.

    It holds the records, the spec, the plugin code that ran, the versions and the leaderboard, and
    no weights or data. Absolute paths are taken out of all but the code. `leaderboard` and `runs`
    read it as they read the sweep.

    Parameters
    ----------
    input_dir : path or list of paths
        The folders that were sweeps' `output_dir`, in the order that `leaderboard` would get them.
    output : path
        The zip file, which must not exist yet.

    Returns
    -------
    Archive
        The file's `path`, `n_bytes` and `n_jobs`, the names of its `specs` and its `code`, and any
        `paths_in_code`.

    Examples
    --------
    >>> from dare_domainbed import archive, leaderboard
    >>> written = archive("runs", output="evidence.zip")
    >>> leaderboard(written.path) == leaderboard("runs")
    True
    """
    roots = input_places(input_dir)
    for root in roots:
        if is_archive(root):
            raise UserError(f"{root} is a zip file already. Give a sweep's folder.")
    file = Path(output).expanduser()
    if file.suffix.lower() != ".zip":
        raise UserError(f"--output {file} must end in .zip.")
    require_new_file(file)

    inputs = Inputs(roots)
    report = report_of(inputs, ReportRequest())
    for warning in report.document.warnings:
        warn(warning)
    jobs = [result.folder for result in _all_results(report)]
    _require_settled({*roots, *(job.parent for job in jobs)})
    contents = contents_of(roots, jobs, report.jobs.names.launches, _copies_behind(report))
    remover = remover_for(contents, roots, _shown_values(report))
    manifest = _manifest(report, inputs, contents, remover)
    with tempfile.TemporaryDirectory(prefix="dare-archive-") as folder:
        copy_contents(contents, remover, Path(folder))
        _write_leaderboard(report, manifest, Path(folder))
        with atomic_path(file, overwrite=False) as temporary:
            pack(Path(folder), manifest, temporary, file)

    _warn_of_gaps(report, contents)
    left = _paths_in_code(contents)
    for place, paths in left.items():
        warn(f"The code is archived as it ran, and {place} has the path {', '.join(paths)}.")
    specs = list(contents.specs.values())
    code = list(contents.code.values())
    return Archive(file, file.stat().st_size, len(_all_results(report)), specs, code, left)
