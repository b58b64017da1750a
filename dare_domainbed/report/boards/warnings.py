"""Warnings that rows differ in more than their algorithms, or that a selected run is unsound."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.experiments.backbones import step_under
from dare_domainbed.experiments.differences import differing_flags
from dare_domainbed.experiments.settings import MUST_MATCH, NETWORK, differing, grouped, value_of
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.boards import legacy
from dare_domainbed.report.boards.board import Board, Scored
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

# Steps and batch sizes rightly differ between datasets.
_MUST_MATCH_ACROSS_DATASETS = {*NETWORK, "holdout_fraction", "task", "backbone_step"}
_LONGEST_LIST = 250  # In characters.


def _labels_show(key: str, entries: Sequence[Entry]) -> bool:
    """Say whether the rows' labels already tell the reader how they differ in a setting."""
    of_bare_names = {entry.settings.get(key) for entry in entries if entry.label == entry.algorithm}
    return len(of_bare_names) < 2 and all(key in entry.distinguishing for entry in entries)


def _of_settings(table: str, entries: Sequence[Entry], keys: set[str]) -> None:
    """Warn of each of `keys` in which these rows differ."""
    for key in sorted(differing(entry.settings for entry in entries) & keys):
        if _labels_show(key, entries):
            continue
        by_value = grouped((value_of(entry.settings, key), entry.label) for entry in entries)
        values = []
        for value, labels in by_value.items():
            values.append(f"{short_value(value)} ({abridged(labels, 2)})")
        warn(f"{table}: rows differ in {key}, and not only in algorithm: {abridged(values, 3)}.")


def _of_digests(table: str, entries: Sequence[Entry]) -> None:
    """Warn if runs recorded different digests of what they were made from. No setting shows it."""
    # The key starts with what should be alike. The value has a folder for each digest of it.
    seen: dict[tuple[str | None, ...], dict[str, Path]] = defaultdict(dict)
    for entry in entries:
        size = entry.settings.get("timm_input_size", "full")
        weights = f"weights of {entry.settings['backbone']} (size {size})"
        for result in entry.results.values():
            if result.last.inputs.identifies_data:
                seen["images or labels",].setdefault(result.last.inputs.data, result.folder)
            source = result.last.source
            if source and source.sha256 and not source.fine_tuned:
                seen[weights,].setdefault(source.sha256, result.folder)
                key = "preprocessing", source.sha256, source.data, size, str(source.class_balanced)
                seen[key].setdefault(source.origin or "", result.folder)
    for (what, *_), folders in seen.items():
        if len(folders) > 1:
            first, second, *_ = folders.values()
            warn(
                f"{table}: runs were made from different {what}, so they are not comparable. "
                f"See {first} and {second}."
            )


def _unshown_flags(entries: Sequence[Entry]) -> set[str]:
    """Give the flags of a fork in which these rows differ, and which their labels do not show."""
    trained = [entry for entry in entries if entry.settings["fine_tuned"] == "true"]
    unshown = set()
    for key in differing_flags([entry.all_results() for entry in trained]):
        if not all(key in entry.distinguishing for entry in trained):
            unshown.add(key)
    return unshown


def _of_table(table: str, entries: Sequence[Entry]) -> None:
    """Warn if the rows of one table differ in more than their algorithms."""
    shared = [entry for entry in entries if entry.settings["route"] == "shared"]
    stock_heads = [entry for entry in entries if entry.all_results()[0].last.is_stock_head]
    step_unsaid = []
    for entry in shared:
        if step_under(entry.all_results()[0]) and "backbone_step=" not in entry.label:
            step_unsaid.append(entry)
    free_to_freeze = [entry for entry in entries if not entry.freezes_by_design]  # It has a note.
    _of_settings(table, entries, MUST_MATCH - {"freeze_bn"})
    _of_settings(table, free_to_freeze, {"freeze_bn"})
    _of_settings(table, [*shared, *stock_heads], {"route"})
    _of_settings(table, shared, {"backbone_draws"})
    _of_settings(table, step_unsaid, {"backbone_step"})
    _of_digests(table, entries)
    flags = _unshown_flags(entries)
    if flags:
        warn(f"{table}: rows differ in {abridged(sorted(flags))}, and not only in algorithm.")


def of_rows(entries: Sequence[Entry]) -> None:
    """Warn of differences between the rows of a table, and between the datasets of an average."""
    for table, of_table in grouped((entry.table, entry) for entry in entries).items():
        _of_table(table, of_table)
    on_large_images = [entry for entry in entries if entry.table not in SMALL_IMAGES]
    for label, of_label in grouped((entry.label, entry) for entry in on_large_images).items():
        keys = differing(entry.settings for entry in of_label) & _MUST_MATCH_ACROSS_DATASETS
        keys |= _unshown_flags(of_label)
        if len({entry.all_results()[0].last.fit.recipe for entry in of_label}) > 1:
            keys.add("recipe")
        if keys:
            warn(f"The average of {label} joins datasets that differ in {abridged(sorted(keys))}.")


def of_launches(results: Sequence[JobResult], launches: Mapping[Path, Launch]) -> None:
    """Warn if a dataset's runs differ in their commit, library versions or counts of images."""
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    counts_by_digest: dict[str, dict[str, int]] = {}
    for result in results:
        launch = launches.get(result.folder)
        if not launch:
            continue
        dataset = result.job.dataset
        for library, version in launch.versions.items():
            seen[dataset, f"versions of {library}"].add(version)
        if launch.commit:
            seen[dataset, "DomainBed commits"].add(launch.commit)
        counts = launch.images.get(dataset)
        if counts:
            if result.last.inputs.identifies_data:  # Its domains may have been renamed.
                counts = counts_by_digest.setdefault(result.last.inputs.data, counts)
            text = json.dumps(counts, ensure_ascii=False, sort_keys=True)
            seen[dataset, "image counts"].add(text)
    for (dataset, what), values in sorted(seen.items()):
        if len(values) > 1:
            listed = textwrap.shorten(" and ".join(sorted(values)), _LONGEST_LIST)
            warn(f"{dataset} mixes runs made with different {what}: {listed}.")


def is_older_than_its_backbone(head: JobResult, digest_of: Callable[[Path], str]) -> bool:
    """Say whether the checkpoint that a head was fitted on has been replaced since."""
    source = head.last.source
    if not source or not source.fine_tuned or not source.sha256:
        return False
    checkpoint = source.find_checkpoint(head.folder)
    if not checkpoint:
        return False
    # A copy has new times too, so they only say which files are worth hashing.
    if checkpoint.stat().st_ctime < (head.folder / RESULTS).stat().st_mtime:
        return False
    try:
        return digest_of(checkpoint) != source.sha256
    except OSError:
        return False


def _faults(run: Scored, is_outdated: Callable[[JobResult], bool]) -> list[str]:
    """Say what is wrong with a selected run, in words that follow "3 selected head(s)"."""
    faults = []
    if not run.record.fit.converged:
        faults.append("did not converge")
    faults += legacy.faults_of(run.result.last)
    if is_outdated(run.result):
        faults.append("are older than their backbone (`fit-heads` fits them anew)")
    return faults


def _selected_runs(board: Board) -> Iterator[tuple[str, Scored]]:
    """Give each selected run, after the name of its cell."""
    for row in board.rows:
        if row.is_redundant:
            continue
        for column, cell in zip(board.columns, row.cells, strict=True):
            for run in cell.selected.values():
                yield f"{row.label} on {board.dataset} {column}", run


def of_selected_runs(boards: Sequence[Board], is_outdated: Callable[[JobResult], bool]) -> None:
    """Repeat the warnings that the selected runs recorded, and name those that are unsound."""
    folders_by_fault = defaultdict(set)
    diverged = {}
    for board in boards:
        for cell_name, run in _selected_runs(board):
            for text in run.record.inputs.warnings:
                warn(text)
            for text in run.record.fit.warnings:
                warn(f"{board.dataset}: {text}")
            for fault in _faults(run, is_outdated):
                folders_by_fault[fault].add(run.result.folder)
            if run.result.has_diverged():
                diverged[cell_name] = run.result.folder
    for fault, folders in folders_by_fault.items():
        warn(f"{len(folders)} selected head(s) {fault}, such as {min(folders)}.")
    if diverged:
        warn(f"A backbone diverged behind {abridged(diverged)}. See {min(diverged.values())}.")
