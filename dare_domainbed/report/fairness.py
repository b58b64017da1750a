"""Warnings that rows which stand side by side differ in more than their algorithms."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from dare_domainbed.report import variants
from dare_domainbed.report.leaderboard import Entry

# Steps and batch sizes rightly differ between datasets.
_ACROSS_DATASETS = {
    "backbone",
    "freeze_bn",
    "timm_input_size",
    "fine_tuned",
    "holdout_fraction",
    "task",
}


def _is_head(entry: Entry) -> bool:
    return entry.any_run().is_stock_head or entry.settings["route"] == "shared"


def _unlike_rows(dataset: str, entries: Sequence[Entry], keys: set[str]) -> list[str]:
    lines = []
    for key in sorted(variants.differing(entry.settings for entry in entries) & keys):
        if not all(f"{key}=" in entry.label for entry in entries):
            values = "; ".join(f"{e.label}: {e.settings.get(key, 'default')}" for e in entries)
            lines.append(f"{dataset}: rows differ in {key}, and not only in algorithm ({values}).")
    return lines


def _unlike_sources(dataset: str, entries: Sequence[Entry]) -> list[str]:
    """Heads record hashes of what they were fitted on, which no setting shows."""
    seen: dict[str, dict[str, Path]] = defaultdict(dict)
    for entry in entries:
        for run in entry.runs.values():
            if isinstance(source := run.last.get("source"), dict):
                hashes = {"images or labels": source.get("data")}
                if source.get("fine_tuned") is False:
                    size = entry.settings.get("timm_input_size", "full")
                    weights = f"weights of {entry.settings['backbone']} (size {size})"
                    hashes[weights] = source.get("sha256")
                for what, digest in hashes.items():
                    if isinstance(digest, str):
                        seen[what].setdefault(digest, run.folder)
    return [
        f"{dataset}: heads were fitted on different {what}, so they are not comparable. See "
        f"{' and '.join(map(str, [*folders.values()][:2]))}."
        for what, folders in seen.items()
        if len(folders) > 1
    ]


def within_dataset(dataset: str, entries: Sequence[Entry]) -> list[str]:
    heads = list(filter(_is_head, entries))
    shared = [entry for entry in heads if entry.settings["route"] == "shared"]
    return [
        *_unlike_rows(dataset, entries, set(variants.PROTOCOL)),
        *_unlike_rows(dataset, heads, {"route"}),
        *_unlike_rows(dataset, shared, {"backbone_draws"}),
        *_unlike_sources(dataset, entries),
    ]


def across_datasets(entries: Mapping[str, Sequence[Entry]]) -> list[str]:
    by_label: dict[str, list[variants.Settings]] = defaultdict(list)
    for dataset, rows in entries.items():
        for entry in rows if dataset not in variants.SMALL_IMAGES else ():
            by_label[entry.label].append(entry.settings)
    return [
        f"The average of {label} joins datasets that differ in {', '.join(sorted(keys))}."
        for label, every in by_label.items()
        if (keys := variants.differing(every) & _ACROSS_DATASETS)
    ]
