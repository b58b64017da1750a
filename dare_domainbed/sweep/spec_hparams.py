"""The `[hparams]` table of a spec: checking it, and giving each algorithm its part."""

import math
from collections.abc import Sequence
from typing import Any

from dare_domainbed.arguments import check_choice
from dare_domainbed.errors import UserError
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host import own_algorithms
from dare_domainbed.probing.search import HeadRow, hparams_of
from dare_domainbed.store.job import Hparams
from dare_domainbed.sweep.spec_file import SpecFile

# DomainBed's own hparams that choose a network.
_NETWORK_SWITCHES = ("resnet18", "resnet50_augmix", "vit", "dinov2")


def _defaults(algorithms: Sequence[str], datasets: Sequence[str]) -> Hparams:
    """Give every hparam that any of these algorithms has on any of these datasets."""
    defaults: dict[str, Any] = {}
    for algorithm in algorithms:
        for dataset in datasets:
            defaults.update(our_hparams.default_hparams(algorithm, dataset))
    return defaults


def _algorithms_that_read(key: str, datasets: Sequence[str]) -> list[str]:
    """Give the algorithms whose code reads an hparam, or else those that have a default for it."""
    known = own_algorithms.known_algorithms(())
    readers = [name for name in known if key in own_algorithms.hparams_read(name)]
    if readers:
        return readers
    # Code may read a key in a way that we cannot see.
    return [name for name in known if key in _defaults([name], datasets)]


def _suits_its_default(value: Any, default: Any) -> bool:
    """Say whether a value is of the same kind as the hparam's default."""
    if isinstance(default, bool) or isinstance(value, bool):
        return isinstance(default, bool) and isinstance(value, bool)
    if isinstance(default, int | float):
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, str | int | float | list)


def _check_effect(file: SpecFile, overrides: Hparams, trained: Sequence[str], table: str) -> None:
    """Refuse an hparam that would change no result, only the names of finished jobs."""
    reason = file.why_nothing_trains()
    for key in sorted(overrides.keys() - set(our_hparams.FOR_EVERY_ALGORITHM)):
        if reason:
            raise UserError(f"{reason} trains no network, so remove {key} from {table}.")
        readers = _algorithms_that_read(key, file.datasets)
        if set(readers).isdisjoint(trained):
            raise UserError(
                f"In {table}, {key} belongs to {', '.join(readers)}, and not to "
                f"{' or '.join(trained)}. Remove it."
            )


def networks_named(file: SpecFile) -> list[str]:
    """Give the networks that the spec names, by `backbone` or by the hparam `timm_backbone`."""
    named = file.hparams.get("timm_backbone")
    if not named:
        return file.backbone
    if file.backbone not in ([], [named]):
        raise UserError("backbone and timm_backbone name different networks. Keep one.")
    return [named]


def training_overrides(
    file: SpecFile, trained: Sequence[str], rows: Sequence[HeadRow], table: str = "[hparams]"
) -> Hparams:
    """Check the table, and give those of its hparams that are not the heads', less the network."""
    defaults = _defaults(trained or ["ERM"], file.datasets)
    of_heads = hparams_of(rows)
    overrides = {key: value for key, value in file.hparams.items() if key not in of_heads}
    valid = {*defaults, *of_heads, *our_hparams.FOR_EVERY_ALGORITHM}
    for key, value in overrides.items():
        if not _algorithms_that_read(key, file.datasets):
            check_choice(f"key in {table}:", key, valid)
        if not _suits_its_default(value, defaults.get(key, value)):
            hint = f" Its default is {defaults[key]!r}." if key in defaults else ""
            raise UserError(f"In {table}, {key} cannot be {value!r}.{hint}")
    our_hparams.check_hparams(overrides)
    networks = networks_named(file)
    overrides.pop("timm_backbone", None)
    _check_effect(file, overrides, trained, table)
    for key in _NETWORK_SWITCHES:
        if overrides.get(key) and networks:
            raise UserError(f"backbone and {key} name different networks. Keep one.")
    our_hparams.check_training({**defaults, **overrides, "timm_backbone": networks})
    if rows:
        our_hparams.check_linear_head(rows[0].label, overrides)
    return overrides


def overrides_for(
    algorithm: str, overrides: Hparams, trained: Sequence[str], datasets: Sequence[str]
) -> Hparams:
    """Give one algorithm's part of the overrides.

    The other algorithms' own hparams are left out, so that adding one renames no finished job.
    """
    of_others = _defaults(trained, datasets).keys() - _defaults([algorithm], datasets).keys()
    return {key: value for key, value in overrides.items() if key not in of_others}
