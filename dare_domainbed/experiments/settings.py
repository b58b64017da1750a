"""Telling apart runs that share an algorithm's name but are not the same experiment."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.store.job import SETTINGS, Hparams, Job, plain
from dare_domainbed.store.records import Provenance
from dare_domainbed.store.results import JobResult

Settings = dict[str, str]  # Users' hparams are among the keys, so the set is open.
Key = TypeVar("Key")
Item = TypeVar("Item")

# The settings `backbone` and `freeze_bn` stand for these hparams.
_BACKBONE_HPARAMS = ("timm_backbone", "resnet18", "resnet50_augmix", "vit", "dinov2", "freeze_bn")
_TRAINING_HPARAMS = (
    "lr",
    "weight_decay",
    "batch_size",
    "resnet_dropout",
    "data_augmentation",
    "class_balanced",
    "nonlinear_classifier",
)
BACKBONE = {"backbone", "fine_tuned"}  # What a leaderboard's Backbone column says.
NETWORK = {*BACKBONE, "freeze_bn", "timm_input_size"}
# What must match between two algorithms for their ranking to be about the algorithms.
MUST_MATCH = {*NETWORK, "folder", "domains", "loader", *SETTINGS, *_TRAINING_HPARAMS}
# A user does not fix these for one row, so a note lists them only where they split rows.
_NOT_FIXED_BY_USER = {
    *MUST_MATCH,
    "route",
    "head",
    "revision",
    "code",
    "backbone_draws",
    "backbone_step",
    "recipe",
}

# What it means that a job lacks one of these settings.
_VALUE_IF_ABSENT = {
    "backbone_step": "last",
    "head_rows": "all",
    "dare_prior": "auto",
    "loader": "stock",
}

LOADERS = ("stock", "fast")
PUBLISHED_BACKBONE = "torchvision ResNet-50"
SMALL_NETWORK = "small network"
SHOWN_DIGITS = 6  # Of a digest in a label. They tell apart far more rows than a table has.

_as_json = json.JSONEncoder(sort_keys=True).encode


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Gather the items of each key, in the order in which they come."""
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return dict(groups)


def algorithm_name(name: str) -> str:
    """Give the name under which a leaderboard lists an algorithm that has an alias."""
    return "ERM-probe" if name == "ERMProbe" else name


def as_text(value: Any) -> str:
    """Spell an hparam's value, so that equal values get equal text."""
    return value if isinstance(value, str) else _as_json(plain(value))


def _backbone_name(dataset: str, hparams: Hparams) -> str:
    """Name the network that DomainBed builds for these hparams."""
    if hparams.get("timm_backbone"):
        return str(hparams["timm_backbone"])
    if dataset in SMALL_IMAGES:
        return SMALL_NETWORK
    if hparams.get("vit"):
        return "DINOv2"
    if hparams.get("resnet50_augmix"):  # It overrides resnet18.
        return "resnet50.ram_in1k"
    if hparams.get("resnet18"):
        return "torchvision ResNet-18"
    return PUBLISHED_BACKBONE


def _is_of_loading(key: str, value: Any) -> bool:
    """Say whether an hparam asks for a loader or its workers. Only the loader that ran counts."""
    return key == "loader_workers" or (key == "loader" and value in LOADERS)


def own_settings(result: JobResult) -> Settings:
    """Give everything besides the random draw that decides what a job measures."""
    job = result.job
    record = result.last
    source = record.source or Provenance()
    hparams = {**(record.hparams or {}), **job.overrides}
    loader = job.flags.get("loader", job.overrides.get("loader"))

    values = {}
    for key, value in job.overrides.items():
        if key not in _BACKBONE_HPARAMS and not _is_of_loading(key, value):
            values[key] = value
    for key in SETTINGS:
        values[key] = getattr(job, key)
    values.update(
        backbone=source.backbone or _backbone_name(job.dataset, hparams),
        freeze_bn=hparams.get("freeze_bn", True),  # DomainBed always froze it before this hparam.
        loader="fast" if loader == "fast" else None,
        domains=record.n_envs,
        route="shared" if record.source else "stock",
        fine_tuned=source.fine_tuned,
        head=source.head,
        backbone_step="selected" if source.weights == "selected" else None,
        revision=source.revision or record.fit.revision or None,
        backbone_draws=source.backbone_draws,
        head_rows="recent batches" if record.legacy.saw_recent_inputs else None,
        augmented_passes=source.augmented_passes or None,
    )
    return {key: as_text(value) for key, value in values.items() if value is not None}


def stated_settings(settings: Settings, distinguishing: set[str]) -> Settings:
    """Give what the user fixed for a row, and what but the backbone tells it from other rows."""
    stated = {}
    for key in sorted(settings.keys() - BACKBONE):
        if key in distinguishing or key not in _NOT_FIXED_BY_USER:
            stated[key] = settings[key]
    return stated


def differing(all_settings: Iterable[Settings]) -> set[str]:
    """Give the keys that do not have one value in all of these settings."""
    distinct = {frozenset(settings.items()) for settings in all_settings}
    if not distinct:
        return set()
    unshared = frozenset.union(*distinct) - frozenset.intersection(*distinct)
    return {key for key, _ in unshared}


def value_of(settings: Settings, key: str) -> str:
    """Give a setting's value, or what its absence means."""
    return settings.get(key, _VALUE_IF_ABSENT.get(key, "default"))


def full_label(name: str, settings: Settings, shown: Collection[str]) -> str:
    """Give a name with the `shown` settings in brackets, as in `DARE (route=stock)`."""
    if not shown:
        return name
    detail = ", ".join(f"{key}={value_of(settings, key)}" for key in sorted(shown))
    return f"{name} ({detail})"


def distinguishing_keys(
    jobs: Sequence[Job], all_settings: Sequence[Settings]
) -> dict[str, set[str]]:
    """Give, for each algorithm, the settings that vary within some dataset."""
    by_algorithm_and_dataset = defaultdict(list)
    for job, settings in zip(jobs, all_settings, strict=True):
        by_algorithm_and_dataset[algorithm_name(job.algorithm), job.dataset].append(settings)

    distinguishing: dict[str, set[str]] = defaultdict(set)
    for (name, _), group in by_algorithm_and_dataset.items():
        # The stock route has none of the shared route's settings, and `route` says that already.
        within_shared = differing(settings for settings in group if settings["route"] == "shared")
        implied_by_route = {"backbone_draws", "head"} - within_shared
        distinguishing[name] |= differing(group) - implied_by_route
    return distinguishing
