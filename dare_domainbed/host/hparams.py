"""DomainBed's default hparams, and the check of those that we own."""

import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.heads import registry
from dare_domainbed.host import modules
from dare_domainbed.loading.choice import FAST, LOADER, STOCK
from dare_domainbed.store.job import Hparams

MOST_ROWS = "head_store_size"
DIGITS_NETWORK = "digits_network"

_WHOLE_NUMBERS = {  # With the least and the most that each may be.
    "timm_input_size": (8, 4096),
    "loader_workers": (0, 1024),
    MOST_ROWS: (2, 100_000_000),
}
_TRAINING_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "batch_size": ("a whole number above 0", lambda n: isinstance(n, Integral) and int(n) > 0),
    "lr": ("a number of 0 or more", lambda rate: rate >= 0),
    "weight_decay": ("a number of 0 or more", lambda decay: decay >= 0),
    "resnet_dropout": ("a number from 0 to under 1", lambda share: 0 <= share < 1),
}
FOR_EVERY_ALGORITHM = ("timm_backbone", "timm_input_size", "loader", "loader_workers")
_OUR_PREFIXES = (*registry.PREFIXES, "timm_", "loader_")
host_keys: set[str] = set()  # The registry's own, as far as it has been asked.


def default_hparams(algorithm: str, dataset: str) -> Hparams:
    return modules.load("hparams_registry").default_hparams(algorithm, dataset)


def _is_someone_elses(algorithm: str) -> bool:
    """Say whether the checkout has an algorithm of this name that is not one of our heads."""
    registered = getattr(sys.modules.get("domainbed.algorithms"), algorithm, None)
    return registered is not None and not hasattr(registered, "head_name")


def is_our_head(algorithm: str) -> bool:
    return registry.is_head(algorithm) and not _is_someone_elses(algorithm)


def _keys_of_heads() -> set[str]:
    keys: set[str] = set()
    for head_spec in registry.head_specs().values():
        keys.update(head_spec.space)
    return keys


def of_other_heads(head: str, hparams: Hparams) -> list[str]:
    """Give the hparams that only other heads have. A stock sweep gives every algorithm the same."""
    return sorted((hparams.keys() & _keys_of_heads()) - set(registry.head_spec(head).space))


def check_hparams(hparams: Hparams) -> None:
    """Refuse a mistyped or impossible hparam of ours, which DomainBed would silently accept."""
    valid = {"timm_backbone", *_WHOLE_NUMBERS, *_keys_of_heads()}
    for key in hparams.keys() - valid - host_keys:
        theirs = key.startswith("dare_") and _is_someone_elses("DARE")
        if key.lower().replace("-", "_").startswith(_OUR_PREFIXES) and not theirs:
            raise unknown_name("hparam", key, valid)
    for key, (low, high) in _WHOLE_NUMBERS.items():
        value = hparams.get(key)
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if value is not None and not (whole and low <= value <= high):
            raise UserError(f"{key} must be a whole number from {low} to {high:,}, not {value!r}.")
    loader = hparams.get(LOADER, STOCK)
    if loader not in (STOCK, FAST) and LOADER not in host_keys:
        raise unknown_name("loader", str(loader), (STOCK, FAST))
    backbone = hparams.get("timm_backbone")
    if backbone is not None and not (isinstance(backbone, str) and backbone):
        raise UserError(f"timm_backbone must be a timm model's name or a path, not {backbone!r}.")


def check_linear_head(algorithm: str, hparams: Hparams) -> None:
    if hparams.get("nonlinear_classifier"):
        raise UserError(f"{algorithm} fits a linear head, so nonlinear_classifier must be false.")


def check_training(hparams: Hparams) -> None:
    """Refuse values of DomainBed's own hparams that would crash every job, or mislead."""
    for key, (words, allowed) in _TRAINING_VALUES.items():
        value = hparams.get(key)
        if key in hparams and not (isinstance(value, Real) and allowed(value)):
            raise UserError(f"The hparam {key} must be {words}, not {value!r}.")
    if hparams.get("timm_backbone"):
        return
    if hparams.get("resnet18") and hparams.get("resnet50_augmix"):
        raise UserError(
            "DomainBed would train a ResNet-50, since resnet50_augmix overrides resnet18. Set "
            "resnet50_augmix to false too."
        )
    if "dinov2" in hparams and bool(hparams["dinov2"]) != bool(hparams.get("vit")):
        raise UserError("DomainBed's DINOv2 needs both vit and dinov2 to be true.")


def check_job(algorithm: str, hparams: Hparams) -> None:
    """Refuse hparams of ours that a job of this algorithm could not run with."""
    check_hparams(hparams)
    if is_our_head(algorithm):
        check_linear_head(algorithm, hparams)
        registry.head_spec(algorithm).build(hparams)


def check_algorithm(algorithm: str) -> None:
    """Refuse a name that DomainBed's training script would not know."""
    algorithms = modules.load("algorithms")
    try:
        algorithms.get_algorithm_class(algorithm)
    except NotImplementedError:
        raise unknown_name("algorithm", algorithm, algorithms.ALGORITHMS) from None
