"""Telling apart runs that share an algorithm's name but are not the same experiment."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dare_domainbed.report.records import Run, parse_overrides

Settings = dict[str, str]

_ARGS = {
    "steps": None,
    "checkpoint_freq": None,
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0,
    "task": "domain_generalization",
}
_BACKBONE_HPARAMS = ("timm_backbone", "resnet18", "resnet50_augmix", "vit", "dinov2", "freeze_bn")
_TRAINING = (
    *("lr", "weight_decay", "batch_size", "resnet_dropout"),
    *("data_augmentation", "class_balanced", "nonlinear_classifier"),
)
# What must match between two algorithms for their ranking to be about the algorithms.
PROTOCOL = ("backbone", "freeze_bn", "timm_input_size", "fine_tuned", "domains", *_ARGS, *_TRAINING)
_NO_CHOICE_OF_A_ROW = (*PROTOCOL, "route", "head", "revision", "backbone_draws")
MNIST_DATASETS = ("ColoredMNIST", "RotatedMNIST")
SMALL_IMAGES = (*MNIST_DATASETS, "Debug28", "DebugDigits")
PUBLISHED_BACKBONE = "torchvision ResNet-50"


def algorithm_name(name: str) -> str:
    return "ERM-probe" if name == "ERMProbe" else name


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _backbone(dataset: str, hparams: Mapping[str, Any]) -> str:
    if hparams.get("timm_backbone"):
        return str(hparams["timm_backbone"])
    if dataset in SMALL_IMAGES:
        return "small network"
    if hparams.get("vit"):
        return "DINOv2"
    if hparams.get("resnet50_augmix"):  # It overrides resnet18.
        return "resnet50.ram_in1k"
    return "torchvision ResNet-18" if hparams.get("resnet18") else PUBLISHED_BACKBONE


def settings(run: Run) -> Settings:
    """Give everything besides the random draw that decides what a run measures."""
    overrides = parse_overrides(run.args.get("hparams"))
    recorded, source = run.last.get("hparams"), run.last.get("source")
    hparams = {**(recorded if isinstance(recorded, dict) else {}), **overrides}
    source = source if isinstance(source, dict) else {}
    values = {k: v for k, v in overrides.items() if k not in (*_BACKBONE_HPARAMS, "loader_workers")}
    values.update({key: run.args.get(key, default) for key, default in _ARGS.items()})
    values.update(
        backbone=_backbone(run.args["dataset"], hparams),
        freeze_bn=hparams.get("freeze_bn", True),  # Always frozen before this hparam existed.
        domains=run.n_envs,
        route="shared" if source else "stock",
        fine_tuned=source.get("fine_tuned", True),
        head=source.get("head"),
        revision=source.get("revision") or None,
        backbone_draws=source.get("backbone_draws"),
        augmented_passes=source.get("augmented_passes") or None,
    )
    return {key: _text(value) for key, value in values.items() if value is not None}


def fixed_for(label: str, one: Settings) -> list[str]:
    """Give the settings that the user fixed for a row, and that its label does not show."""
    chosen = sorted(one.keys() - set(_NO_CHOICE_OF_A_ROW))
    return [f"{key}={one[key]}" for key in chosen if f"{key}=" not in label]


def differing(every: Iterable[Settings]) -> set[str]:
    distinct = {frozenset(one.items()) for one in every}
    if not distinct:
        return set()
    return {key for key, _ in frozenset.union(*distinct) - frozenset.intersection(*distinct)}


def row_labels(runs: Sequence[Run], every: Sequence[Settings]) -> list[str]:
    """Name each run's row: its algorithm, and the settings that vary within some dataset."""
    names = [algorithm_name(run.args["algorithm"]) for run in runs]
    grouped = defaultdict(list)
    for name, run, one in zip(names, runs, every, strict=True):
        grouped[name, run.args["dataset"]].append(one)
    telling: dict[str, set[str]] = defaultdict(set)
    for (name, _), group in grouped.items():
        # The stock route has none of the shared route's settings, and `route` says that already.
        shared = differing(one for one in group if one["route"] == "shared")
        telling[name] |= differing(group) - ({"backbone_draws", "head", "revision"} - shared)
    labels = []
    for name, one in zip(names, every, strict=True):
        detail = ", ".join(f"{key}={one.get(key, 'default')}" for key in sorted(telling[name]))
        labels.append(f"{name} ({detail})" if detail else name)
    return labels
