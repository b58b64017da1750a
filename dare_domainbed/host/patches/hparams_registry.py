"""Our search spaces in DomainBed's registry."""

from functools import partial
from typing import Any

from dare_domainbed.heads import registry
from dare_domainbed.host import hparams as ours
from dare_domainbed.host import own_algorithms
from dare_domainbed.host.registration import wrapping

_LARGEST_DIGITS_BATCH = 128  # MNIST's draws reach 512, which is more than a domain of ours.


def _hparams(drawn: bool, stock: Any, algorithm: str, dataset: str, *args: Any, **kw: Any) -> Any:
    is_head, digits = ours.is_our_head(algorithm), dataset == "DebugDigits"
    added = own_algorithms.spec_of(algorithm)
    parent = "ERM" if is_head else added.parent if added else algorithm
    # The registry's list of small-image datasets is fixed, so borrow a name from it.
    hparams = stock(parent, "RotatedMNIST" if digits else dataset, *args, **kw)
    ours.host_keys.update(hparams)
    if digits:
        hparams[ours.DIGITS_NETWORK] = True
        hparams["batch_size"] = min(hparams["batch_size"], _LARGEST_DIGITS_BATCH)
    if added:
        hparams.update(added.random(*args[:1], **kw) if drawn else added.defaults())
        ours.host_keys.update(added.space)
    if is_head:
        head_spec = registry.head_spec(algorithm)
        of_head = head_spec.random(*args[:1], **kw) if drawn else head_spec.defaults()
        hparams.update(of_head, **{ours.MOST_ROWS: None})
    return hparams


def add_search_spaces(module: Any) -> None:
    """Give a head ERM's hparams and its own, and DebugDigits those of small images."""
    for name, drawn in (("default_hparams", False), ("random_hparams", True)):
        wrapping(module, name)(partial(_hparams, drawn))


PATCHES = {add_search_spaces: "default_hparams random_hparams"}
