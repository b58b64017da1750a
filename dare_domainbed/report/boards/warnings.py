"""Warnings and notes that rows which stand side by side differ in more than their algorithms."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.experiments.grouping import differing_flags
from dare_domainbed.experiments.settings import NETWORK, PROTOCOL, differing
from dare_domainbed.files import file_digest
from dare_domainbed.notices import some, warn
from dare_domainbed.report.boards.board import Board, Choice, Row
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import span
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

# Steps and batch sizes rightly differ between datasets.
_ACROSS_DATASETS = {*NETWORK, "holdout_fraction", "task"}


def _unlike_rows(dataset: str, entries: Sequence[Entry], keys: set[str]) -> None:
    for key in sorted(differing(entry.settings for entry in entries) & keys):
        of_bare_names = {e.settings.get(key) for e in entries if e.label == e.algorithm}
        if len(of_bare_names) > 1 or not all(key in entry.shown for entry in entries):
            values = "; ".join(f"{e.label}: {e.settings.get(key, 'default')}" for e in entries)
            warn(f"{dataset}: rows differ in {key}, and not only in algorithm ({values}).")


def _unlike_sources(dataset: str, entries: Sequence[Entry]) -> None:
    """Runs record digests of what they were made from, which no setting shows."""
    seen: dict[tuple[str | None, ...], dict[str, Path]] = defaultdict(dict)
    for entry in entries:
        size = entry.settings.get("timm_input_size", "full")
        weights = f"weights of {entry.settings['backbone']} (size {size})"
        for result in entry.results.values():
            source, data = result.last.source, result.last.inputs.data
            if data:
                seen["images or labels",].setdefault(data, result.folder)
            if source and source.sha256 and not source.fine_tuned:
                seen[weights,].setdefault(source.sha256, result.folder)
                alike = source.sha256, source.data, size, str(source.class_balanced)
                seen[("preprocessing", *alike)].setdefault(source.origin or "", result.folder)
    for (what, *_), folders in seen.items():
        if len(folders) > 1:
            warn(
                f"{dataset}: runs were made from different {what}, so they are not comparable. "
                f"See {' and '.join(map(str, [*folders.values()][:2]))}."
            )


def _unshown_flags(entries: Sequence[Entry]) -> set[str]:
    trained = [entry for entry in entries if entry.settings.get("fine_tuned") == "true"]
    keys = differing_flags([entry.all_results() for entry in trained])
    return {key for key in keys if not all(key in entry.shown for entry in trained)}


def within_dataset(dataset: str, entries: Sequence[Entry]) -> None:
    shared = [entry for entry in entries if entry.settings["route"] == "shared"]
    heads = [
        e
        for e in entries
        if e.settings["route"] == "shared" or e.all_results()[0].last.is_stock_head
    ]
    _unlike_rows(dataset, entries, set(PROTOCOL))
    _unlike_rows(dataset, heads, {"route"})
    _unlike_rows(dataset, shared, {"backbone_draws"})
    _unlike_sources(dataset, entries)
    if flags := _unshown_flags(entries):
        warn(f"{dataset}: rows differ in {', '.join(sorted(flags))}, and not only in algorithm.")


def across_datasets(entries: Mapping[str, Sequence[Entry]]) -> None:
    by_label: dict[str, list[Entry]] = defaultdict(list)
    for dataset, rows in entries.items():
        for entry in rows if dataset not in SMALL_IMAGES else ():
            by_label[entry.label].append(entry)
    for label, every in by_label.items():
        keys = differing(entry.settings for entry in every) & _ACROSS_DATASETS
        if keys := keys | _unshown_flags(every):
            warn(f"The average of {label} joins datasets that differ in {', '.join(sorted(keys))}.")


def inner_searches(rows: Sequence[Row]) -> list[str]:
    """Give a note on heads that search inside each draw, which the column of draws cannot show."""
    counts = ((row, [n for entry in row.entries for n in entry.inner_fits]) for row in rows)
    if not (searching := [f"{row.label}: {span(fits)}" for row, fits in counts if fits]):
        return []
    return [
        "Candidates that a head fits and chooses among inside each draw, on its training rows "
        f"alone. {'; '.join(searching)}."
    ]


def of_launches(results: Sequence[JobResult], known: Mapping[Path, Launch]) -> None:
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for result in results:
        if launch := known.get(result.folder):
            counts = launch.images.get(result.job.dataset)
            facts = {f"versions of {name}": version for name, version in launch.versions.items()}
            facts["DomainBed commits"] = launch.commit or ""
            facts["image counts"] = (
                json.dumps(counts, ensure_ascii=False, sort_keys=True) if counts else ""
            )
            for kind in filter(facts.get, facts):
                seen[result.job.dataset, kind].add(facts[kind])
    for (dataset, kind), values in sorted(seen.items()):
        if len(values) > 1:
            warn(
                f"{dataset} mixes runs made with different {kind}: {' and '.join(sorted(values))}."
            )


def _doubts(choice: Choice, digest: Callable[[Path], str]) -> Iterator[str]:
    result, source = choice.result, choice.result.last.source
    if not choice.record.fit.converged:
        yield "did not converge"
    if result.last.saw_recent_inputs:
        yield "saw only the last batches and not every row, which understates them (run them anew)"
    if source and not source.matches_its_job:
        yield "come from data or weights that changed after training"
    if source and (result.last.hparams or {}).get("class_balanced") and not source.class_balanced:
        yield "ignored class_balanced, as release 1's did (`fit-heads` fits them anew)"
    if (
        source
        and source.fine_tuned
        and source.sha256
        and (file := source.find_checkpoint(result.folder))
    ):
        # A copy has new times too, so they only say which files are worth hashing.
        touched = file.stat().st_ctime >= (result.folder / RESULTS).stat().st_mtime
        with suppress(OSError):
            if touched and digest(file) != source.sha256:
                yield "are older than their backbone (`fit-heads` fits them anew)"


def warn_of_doubtful_cells(boards: Sequence[Board]) -> None:
    doubtful: dict[str, set[Path]] = defaultdict(set)
    of_data: dict[str, None] = {}
    diverged, digest = {}, cache(file_digest)
    for board in boards:
        for row in board.rows:
            for column, cell in zip(board.columns, row.cells, strict=True):
                for choice in cell.choices.values():
                    for doubt in _doubts(choice, digest):
                        doubtful[doubt].add(choice.result.folder)
                    of_data.update(dict.fromkeys(choice.record.inputs.warnings))
                    of_fits = choice.record.fit.warnings
                    of_data.update(dict.fromkeys(f"{board.dataset}: {text}" for text in of_fits))
                    if choice.result.has_diverged():
                        diverged[f"{row.label} on {board.dataset} {column}"] = choice.result.folder
    for text in of_data:
        warn(text)
    for doubt, folders in doubtful.items():
        warn(f"{len(folders)} selected head(s) {doubt}, such as {min(folders)}.")
    if diverged:
        warn(f"A backbone diverged behind {some(diverged)}. See {min(diverged.values())}.")
