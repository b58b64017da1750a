"""Copying what an archive holds of some sweeps into a folder, without the machine's paths."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.experiments.settings import grouped
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.report.archives.code_of_jobs import CopyPlace
from dare_domainbed.report.archives.paths import PathRemover, quoted_values
from dare_domainbed.report.archives.records import Rewriting, rewritten, rewritten_lines
from dare_domainbed.store.head_folders import failures_in
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.legacy import NEEDS_NO_PRIOR
from dare_domainbed.store.parsing import decode
from dare_domainbed.store.records import DONE, RESULTS

# Of a sweep's own folder, only these are taken. The rest has features, labels, logs and commands.
_NOTES = (
    "provenance/[!.]*.json",
    "failures/[!.]*.json",
    "same_code/[!.]*.json",
    "backbone_step.json",
)
_PLAIN_NOTES = ("revisions/[!.]*",)
# Any other file that the user's code reads may be data, or weights.
_SUFFIXES_OF_SETTINGS = (".toml", ".yaml", ".yml", ".ini", ".cfg")
_MARKS = (DONE, NEEDS_NO_PRIOR)  # A job's files that say something by existing.


@dataclass
class Contents:
    """What is to be copied. Each mapping gives the name in the archive of a file or a folder."""

    sweeps: list[str] = field(default_factory=list)
    jobs: dict[Path, str] = field(default_factory=dict)
    notes: dict[Path, str] = field(default_factory=dict)
    """Files of JSON."""
    plain_notes: dict[Path, str] = field(default_factory=dict)
    specs: dict[Path, str] = field(default_factory=dict)
    code: dict[Path, str] = field(default_factory=dict)
    settings_of_code: dict[Path, str] = field(default_factory=dict)
    """The files of settings that the code names. They lose their paths, as a spec does."""
    left_out_of_code: list[str] = field(default_factory=list)
    """The names of the other files in the copies of the code."""


def _root_of(job: Path, roots: Sequence[Path]) -> Path:
    return next(folder for folder in (job, *job.parents) if folder in roots)


def _state_files(sweep: Path, patterns: Sequence[str], name: str) -> Iterator[tuple[Path, str]]:
    """Give some files of a sweep's own folder, each with its name below the folder `name`."""
    state = sweep / STATE_FOLDER
    for pattern in patterns:
        for file in sorted(state.glob(pattern)):
            if file.is_file():
                yield file, f"{name}/{file.relative_to(state).as_posix()}"


def _add_code(sweep: Path, copy: Path, name: Path, contents: Contents) -> None:
    """Add a launch's copy of the user's code. Its links to their other files are not followed."""
    for folder, _, file_names in os.walk(copy):
        for file_name in sorted(file_names):
            file = Path(folder, file_name)
            if file.is_symlink() or file.suffix == ".pyc":
                continue
            archived_as = (name / file.relative_to(sweep)).as_posix()
            if file.suffix == ".py":
                contents.code[file] = archived_as
            elif file.suffix in _SUFFIXES_OF_SETTINGS:
                contents.settings_of_code[file] = archived_as
            else:
                contents.left_out_of_code.append(file.relative_to(copy).as_posix())


def _add_specs(sweep: Path, launches: Sequence[Launch], name: Path, contents: Contents) -> None:
    """Add the specs of these launches, to the sweep's folder `name` in the archive."""
    for spec in sorted({launch.spec for launch in launches if launch.spec}):
        if (sweep / spec).is_file():
            contents.specs[sweep / spec] = (name / spec).as_posix()


def contents_of(
    roots: Sequence[Path],
    jobs: Sequence[Path],
    launch_of: Mapping[Path, Launch],
    copies: Iterable[CopyPlace],
) -> Contents:
    """List the files of the sweeps in `roots`, whose jobs lie in these folders.

    Only the specs of those jobs' launches are taken, and of the stored code only these `copies`.
    """
    launches = grouped((job.parent, launch_of[job]) for job in jobs if job in launch_of)
    copies_by_sweep = grouped(sorted(copies))
    jobs_by_root = grouped((_root_of(job, roots), job) for job in dict.fromkeys(jobs))
    used = [root for root in dict.fromkeys(roots) if root in jobs_by_root or failures_in(root)]
    contents = Contents()
    for number, root in enumerate(used, 1):
        name = "sweep" if len(used) == 1 else f"sweep{number}"
        contents.sweeps.append(name)
        sweeps = {root}
        for job in jobs_by_root.get(root, ()):
            contents.jobs[job] = (name / job.relative_to(root)).as_posix()
            if job != root:
                sweeps.add(job.parent)
        for sweep in sorted(sweeps):
            state = (name / sweep.relative_to(root) / STATE_FOLDER).as_posix()
            contents.notes.update(_state_files(sweep, _NOTES, state))
            contents.plain_notes.update(_state_files(sweep, _PLAIN_NOTES, state))
            archived_as = name / sweep.relative_to(root)
            _add_specs(sweep, launches.get(sweep, []), archived_as, contents)
            for place in copies_by_sweep.get(sweep, []):
                _add_code(sweep, sweep / place, archived_as, contents)
    return contents


def _text_of(file: Path) -> str:
    return file.read_text("utf-8", errors="replace")


def _rewritten_note(file: Path, rewriting: Rewriting) -> str:
    """Give a note's JSON. A broken one becomes `null`, which its readers cannot use either."""
    return json.dumps(rewritten(decode(file.read_bytes()), rewriting)) + "\n"


def remover_for(contents: Contents, roots: Sequence[Path], named: set[str]) -> PathRemover:
    """Read everything once, to number its paths. Those in `named` will keep their last part."""
    values = {str(root.absolute()) for root in roots} | {os.path.expanduser("~")} | named
    prose = set()

    def note_value(value: str) -> str:
        values.add(value)
        return value

    def note_prose(text: str) -> str:
        prose.add(text)
        return text

    noting = Rewriting(note_value, note_prose)
    for job in contents.jobs:
        list(rewritten_lines(job, noting))
    for file in contents.notes:
        _rewritten_note(file, noting)
    for file in contents.specs | contents.settings_of_code:
        values.update(quoted_values(note_prose(_text_of(file))))
    return PathRemover(values, prose, named)


def _place(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def copy_contents(contents: Contents, remover: PathRemover, folder: Path) -> None:
    """Write everything into `folder`. Code is copied as it is, since it is what ran."""
    rewriting = Rewriting(remover.from_value, remover.from_prose)
    for job, name in contents.jobs.items():
        with _place(folder, f"{name}/{RESULTS}").open("w", encoding="utf-8") as records:
            for line in rewritten_lines(job, rewriting):
                records.write(line + "\n")
        for mark in _MARKS:
            if (job / mark).is_file():
                (folder / name / mark).touch()
    for file, name in contents.notes.items():
        _place(folder, name).write_text(_rewritten_note(file, rewriting), "utf-8")
    for file, name in (contents.specs | contents.settings_of_code).items():
        _place(folder, name).write_text(remover.from_prose(_text_of(file)), "utf-8")
    for file, name in (contents.plain_notes | contents.code).items():
        shutil.copyfile(file, _place(folder, name))
