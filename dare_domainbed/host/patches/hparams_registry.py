"""Our search spaces in DomainBed's registry."""

import functools
from collections.abc import Callable
from typing import Any

from dare_domainbed.heads import registry
from dare_domainbed.host import hparams as ours

_LARGEST_DIGITS_BATCH = 128  # MNIST's draws reach 512, which is more than a domain of ours.


def _extended(original: Callable[..., Any], drawn: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def hparams_for(algorithm: str, dataset: str, *args: Any, **kwargs: Any) -> Any:
        is_head, digits = ours.is_our_head(algorithm), dataset == "DebugDigits"
        # The registry's list of small-image datasets is fixed, so borrow a name from it.
        hparams = original(
            "ERM" if is_head else algorithm, "RotatedMNIST" if digits else dataset, *args, **kwargs
        )
        ours.host_keys.update(hparams)
        if digits:
            hparams[ours.DIGITS_NETWORK] = True
            hparams["batch_size"] = min(hparams["batch_size"], _LARGEST_DIGITS_BATCH)
        if is_head:
            head_spec = registry.head_spec(algorithm)
            of_head = head_spec.random(*args[:1], **kwargs) if drawn else head_spec.defaults()
            hparams.update(of_head, **{ours.MOST_ROWS: None})
        return hparams

    return hparams_for


def add_search_spaces(registry: Any) -> None:
    """Give a head ERM's hparams and its own, and DebugDigits those of small images."""
    registry.default_hparams = _extended(registry.default_hparams, drawn=False)
    registry.random_hparams = _extended(registry.random_hparams, drawn=True)


PATCHES = {add_search_spaces: "default_hparams random_hparams"}
