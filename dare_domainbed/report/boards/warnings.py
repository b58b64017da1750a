"""Warnings that rows differ in more than their algorithms, or that a selected run is unsound."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.experiments.grouping import differing_flags
from dare_domainbed.experiments.settings import MUST_MATCH, NETWORK, differing, grouped, value_of
from dare_domainbed.files import file_digest
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.boards.board import Board, Scored
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

# Steps and batch sizes rightly differ between datasets.
_ACROSS_DATASETS = {*NETWORK, "holdout_fraction", "task"}


def _of_settings(dataset: str, entries: Sequence[Entry], keys: set[str]) -> None:
    for key in sorted(differing(entry.settings for entry in entries) & keys):
        of_bare_names = {e.settings.get(key) for e in entries if e.label == e.algorithm}
        if len(of_bare_names) > 1 or not all(key in entry.distinguishing for entry in entries):
            rows = grouped((value_of(entry.settings, key), entry.label) for entry in entries)
            values = (f"{short_value(value)} ({abridged(rows[value], 2)})" for value in rows)
            warn(
                f"{dataset}: rows differ in {key}, and not only in algorithm: "
                f"{abridged(values, 3)}."
            )


def _of_digests(dataset: str, entries: Sequence[Entry]) -> None:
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
    trained = [entry for entry in entries if entry.settings["fine_tuned"] == "true"]
    keys = differing_flags([entry.all_results() for entry in trained])
    return {key for key in keys if not all(key in entry.distinguishing for entry in trained)}


def of_rows(entries: Sequence[Entry]) -> None:
    for dataset, rows in grouped((entry.table, entry) for entry in entries).items():
        shared = [entry for entry in rows if entry.settings["route"] == "shared"]
        stock = [entry for entry in rows if entry.all_results()[0].last.is_stock_head]
        _of_settings(dataset, rows, MUST_MATCH)
        _of_settings(dataset, [*shared, *stock], {"route"})
        _of_settings(dataset, shared, {"backbone_draws"})
        _of_digests(dataset, rows)
        if flags := _unshown_flags(rows):
            warn(f"{dataset}: rows differ in {abridged(sorted(flags))}, and not only in algorithm.")
    for label, every in grouped(
        (e.label, e) for e in entries if e.table not in SMALL_IMAGES
    ).items():
        keys = differing(entry.settings for entry in every) & _ACROSS_DATASETS
        if keys := keys | _unshown_flags(every):
            warn(f"The average of {label} joins datasets that differ in {abridged(sorted(keys))}.")


def of_launches(results: Sequence[JobResult], known: Mapping[Path, Launch]) -> None:
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    of_data: dict[str, dict[str, int]] = {}
    for result in results:
        if launch := known.get(result.folder):
            facts = {f"versions of {name}": version for name, version in launch.versions.items()}
            facts["DomainBed commits"] = launch.commit or ""
            if counts := launch.images.get(result.job.dataset):
                if data := result.last.inputs.data:  # Its domains may have been renamed.
                    counts = of_data.setdefault(data, counts)
                facts["image counts"] = json.dumps(counts, ensure_ascii=False, sort_keys=True)
            for what in filter(facts.get, facts):
                seen[result.job.dataset, what].add(facts[what])
    for (dataset, what), values in sorted(seen.items()):
        if len(values) > 1:
            listed = textwrap.shorten(" and ".join(sorted(values)), 250)
            warn(f"{dataset} mixes runs made with different {what}: {listed}.")


def _faults(selected: Scored, digest: Callable[[Path], str]) -> Iterator[str]:
    result, source = selected.result, selected.result.last.source
    if not selected.record.fit.converged:
        yield "did not converge"
    if result.last.saw_recent_inputs:
        yield "saw only the last batches and not every row, which understates them (run them anew)"
    if not source:
        return
    if not source.matches_its_job:
        yield "come from data or weights that changed after training"
    if (result.last.hparams or {}).get("class_balanced") and not source.class_balanced:
        yield "ignored class_balanced (`fit-heads` fits them anew)"
    if source.fine_tuned and source.sha256 and (file := source.find_checkpoint(result.folder)):
        # A copy has new times too, so they only say which files are worth hashing.
        touched = file.stat().st_ctime >= (result.folder / RESULTS).stat().st_mtime
        with suppress(OSError):
            if touched and digest(file) != source.sha256:
                yield "are older than their backbone (`fit-heads` fits them anew)"


def of_selected_runs(boards: Sequence[Board]) -> None:
    runs = [
        (board.dataset, f"{row.label} on {board.dataset} {column}", one)
        for board in boards
        for row in board.rows
        for column, cell in zip(board.columns, row.cells, strict=True)
        for one in cell.selected.values()
    ]
    for dataset, _, (_, record, _) in runs:
        for text in (*record.inputs.warnings, *(f"{dataset}: {w}" for w in record.fit.warnings)):
            warn(text)
    digest = cache(file_digest)
    faults = ((fault, one.result.folder) for *_, one in runs for fault in _faults(one, digest))
    for fault, folders in grouped(faults).items():
        warn(f"{len(set(folders))} selected head(s) {fault}, such as {min(folders)}.")
    if diverged := {cell: one.result.folder for _, cell, one in runs if one.result.has_diverged()}:
        warn(f"A backbone diverged behind {abridged(diverged)}. See {min(diverged.values())}.")
