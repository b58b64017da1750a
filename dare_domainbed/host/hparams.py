"""Our search spaces in DomainBed's registry, and the check of the hparams that we own."""

import functools
import sys
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.heads import catalog

STORE_SIZE = "head_store_size"
# 2.5 GB of 224 x 224 colour images in float16, the largest that DomainBed has.
DEFAULT_STORE_SIZE = 8192
DIGITS_NETWORK = "digits_network"
_LARGEST_DIGITS_BATCH = 128  # MNIST's draws reach 512, which is more than a domain of ours.

_WHOLE_NUMBERS = {
    "timm_input_size": (8, 4096),
    "loader_workers": (0, 1024),
    STORE_SIZE: (2, 100_000_000),
}
_TRAINING_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "batch_size": ("a whole number above 0", lambda n: isinstance(n, Integral) and int(n) > 0),
    "lr": ("a number of 0 or more", lambda rate: rate >= 0),
    "weight_decay": ("a number of 0 or more", lambda decay: decay >= 0),
    "resnet_dropout": ("a number from 0 to under 1", lambda share: 0 <= share < 1),
}
FOR_EVERY_ALGORITHM = ("timm_backbone", "timm_input_size", "loader_workers")
_OUR_PREFIXES = (*catalog.PREFIXES, "timm_", "loader_")
_host_keys: set[str] = set()


def _is_someone_elses(algorithm: str) -> bool:
    registered = getattr(sys.modules.get("domainbed.algorithms"), algorithm, None)
    return registered is not None and not hasattr(registered, "head_name")


def is_our_head(algorithm: str) -> bool:
    return catalog.is_head(algorithm) and not _is_someone_elses(algorithm)


def _keys_of_heads() -> set[str]:
    return {name for recipe in catalog.recipes().values() for name in recipe.space}


def our_keys() -> set[str]:
    return {"timm_backbone", *_WHOLE_NUMBERS, *_keys_of_heads()}


def of_other_heads(head: str, hparams: Mapping[str, Any]) -> list[str]:
    """These are no mistake, since the stock sweep gives one `--hparams` to every algorithm."""
    return sorted((hparams.keys() & _keys_of_heads()) - catalog.recipe(head).space.keys())


def check_hparams(hparams: Mapping[str, Any]) -> None:
    """Refuse a mistyped or impossible hparam of ours, which DomainBed would silently accept."""
    valid = our_keys()
    for key in hparams.keys() - valid - _host_keys:
        theirs = key.startswith("dare_") and _is_someone_elses("DARE")
        if key.lower().replace("-", "_").startswith(_OUR_PREFIXES) and not theirs:
            raise unknown_name("hparam", key, valid)
    for key, (low, high) in _WHOLE_NUMBERS.items():
        value = hparams.get(key)
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if value is not None and not (whole and low <= value <= high):
            raise UserError(f"{key} must be a whole number from {low} to {high:,}, not {value!r}.")
    backbone = hparams.get("timm_backbone")
    if backbone is not None and not (isinstance(backbone, str) and backbone):
        raise UserError(f"timm_backbone must be a timm model's name or a path, not {backbone!r}.")


def check_linear_head(algorithm: str, hparams: Mapping[str, Any]) -> None:
    if hparams.get("nonlinear_classifier"):
        raise UserError(f"{algorithm} fits a linear head, so nonlinear_classifier must be false.")


def check_training(hparams: Mapping[str, Any]) -> None:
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
    if bool(hparams.get("dinov2")) != bool(hparams.get("vit")) and "dinov2" in hparams:
        raise UserError("DomainBed's DINOv2 needs both vit and dinov2 to be true.")


def check_job(algorithm: str, hparams: Mapping[str, Any]) -> None:
    check_hparams(hparams)
    if is_our_head(algorithm):
        check_linear_head(algorithm, hparams)
        catalog.recipe(algorithm).build(hparams)


def _extended(original: Callable[..., dict[str, Any]], drawn: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def hparams_for(algorithm: str, dataset: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        ours, digits = is_our_head(algorithm), dataset == "DebugDigits"
        # The registry's list of small-image datasets is fixed, so borrow a name from it.
        hparams = original(
            "ERM" if ours else algorithm, "RotatedMNIST" if digits else dataset, *args, **kwargs
        )
        _host_keys.update(hparams)
        if digits:
            hparams[DIGITS_NETWORK] = True
            hparams["batch_size"] = min(hparams["batch_size"], _LARGEST_DIGITS_BATCH)
        if ours:
            recipe = catalog.recipe(algorithm)
            of_head = recipe.random(*args[:1], **kwargs) if drawn else recipe.defaults()
            hparams.update(of_head, **{STORE_SIZE: DEFAULT_STORE_SIZE})
        return hparams

    return hparams_for


def extend(registry: Any) -> None:
    registry.default_hparams = _extended(registry.default_hparams, drawn=False)
    registry.random_hparams = _extended(registry.random_hparams, drawn=True)
