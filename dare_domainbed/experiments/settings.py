"""Telling apart runs that share an algorithm's name but are not the same experiment."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.store.job import SETTINGS, Hparams, Job, plain
from dare_domainbed.store.records import Provenance
from dare_domainbed.store.results import JobResult

Settings = dict[str, str]
Key = TypeVar("Key")
Item = TypeVar("Item")

_BACKBONE_HPARAMS = ("timm_backbone", "resnet18", "resnet50_augmix", "vit", "dinov2", "freeze_bn")
_TRAINING = (
    *("lr", "weight_decay", "batch_size", "resnet_dropout"),
    *("data_augmentation", "class_balanced", "nonlinear_classifier"),
)
BACKBONE = {"backbone", "fine_tuned"}  # What a leaderboard's Backbone column says.
NETWORK = {*BACKBONE, "freeze_bn", "timm_input_size"}
# What must match between two algorithms for their ranking to be about the algorithms.
MUST_MATCH = {*NETWORK, "folder", "domains", *SETTINGS, *_TRAINING}
_NO_CHOICE_OF_A_ROW = {*MUST_MATCH, "route", "head", "revision", "code", "backbone_draws"}

_UNSTATED = {"backbone_step": "last", "head_rows": "all", "dare_prior": "auto"}

_as_json = json.JSONEncoder(sort_keys=True).encode

PUBLISHED_BACKBONE = "torchvision ResNet-50"


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return dict(groups)


def algorithm_name(name: str) -> str:
    return "ERM-probe" if name == "ERMProbe" else name


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(plain(value))


def _backbone(dataset: str, hparams: Hparams) -> str:
    if hparams.get("timm_backbone"):
        return str(hparams["timm_backbone"])
    if dataset in SMALL_IMAGES:
        return "small network"
    if hparams.get("vit"):
        return "DINOv2"
    if hparams.get("resnet50_augmix"):  # It overrides resnet18.
        return "resnet50.ram_in1k"
    return "torchvision ResNet-18" if hparams.get("resnet18") else PUBLISHED_BACKBONE


def own_settings(result: JobResult) -> Settings:
    """Give everything besides the random draw that decides what a job measures."""
    job, last = result.job, result.last
    hparams, source = {**(last.hparams or {}), **job.overrides}, last.source or Provenance()
    values = {
        k: v for k, v in job.overrides.items() if k not in (*_BACKBONE_HPARAMS, "loader_workers")
    }
    values.update({key: getattr(job, key) for key in SETTINGS})
    values.update(
        backbone=source.backbone or _backbone(job.dataset, hparams),
        freeze_bn=hparams.get("freeze_bn", True),  # Always frozen before this hparam existed.
        domains=last.n_envs,
        route="shared" if last.source else "stock",
        fine_tuned=source.fine_tuned,
        head=source.head,
        backbone_step="selected" if source.weights == "selected" else None,
        revision=source.revision or last.fit.revision or None,
        backbone_draws=source.backbone_draws,
        head_rows="recent batches" if last.saw_recent_inputs else None,
        code=last.inputs.code[:6] or None,
        augmented_passes=source.augmented_passes or None,
    )
    return {key: as_text(value) for key, value in values.items() if value is not None}


def stated_settings(one: Settings, distinguishing: set[str]) -> Settings:
    """Give what the user fixed for a row, and what but the backbone tells it from other rows."""
    keys = (one.keys() - _NO_CHOICE_OF_A_ROW) | (one.keys() & distinguishing)
    return {key: one[key] for key in sorted(keys - BACKBONE)}


def differing(every: Iterable[Settings]) -> set[str]:
    distinct = {frozenset(one.items()) for one in every}
    if not distinct:
        return set()
    return {key for key, _ in frozenset.union(*distinct) - frozenset.intersection(*distinct)}


def value_of(one: Settings, key: str) -> str:
    return one.get(key, _UNSTATED.get(key, "default"))


def full_label(name: str, one: Settings, shown: Collection[str]) -> str:
    detail = ", ".join(f"{key}={value_of(one, key)}" for key in sorted(shown))
    return f"{name} ({detail})" if detail else name


def distinguishing_keys(jobs: Sequence[Job], every: Sequence[Settings]) -> dict[str, set[str]]:
    """Give, for each algorithm, the settings that vary within some dataset."""
    rows = ((algorithm_name(job.algorithm), job.dataset) for job in jobs)
    distinguishing: dict[str, set[str]] = defaultdict(set)
    for (name, _), group in grouped(zip(rows, every, strict=True)).items():
        # The stock route has none of the shared route's settings, and `route` says that already.
        shared = differing(one for one in group if one["route"] == "shared")
        distinguishing[name] |= differing(group) - ({"backbone_draws", "head"} - shared)
    return distinguishing
