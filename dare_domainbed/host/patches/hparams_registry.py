"""Our search spaces in DomainBed's registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from dare_domainbed.heads import registry
from dare_domainbed.host import code_names, legacy, own_algorithms
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.registration import wrapping
from dare_domainbed.host.training import train_script
from dare_domainbed.notices import warn

_LARGEST_DIGITS_BATCH = 128  # MNIST's draws reach 512, which is more than a domain of ours.


@dataclass(frozen=True)
class _Lookup:
    """One call of DomainBed's `default_hparams` or `random_hparams`, less its algorithm."""

    stock: Callable[..., dict[str, Any]]
    is_random: bool
    dataset: str
    args: tuple[Any, ...]
    """What follows the dataset: the seed, and anything that a fork adds."""
    keywords: Mapping[str, Any]

    def _of_domainbed(self, algorithm: str) -> dict[str, Any]:
        is_digits = self.dataset == "DebugDigits"
        # The registry's list of small-image datasets is fixed, so borrow a name from it.
        dataset = "RotatedMNIST" if is_digits else self.dataset
        hparams = self.stock(algorithm, dataset, *self.args, **self.keywords)
        our_hparams.host_keys.update(hparams)
        if is_digits:
            hparams[our_hparams.DIGITS_NETWORK] = True
            hparams["batch_size"] = min(hparams["batch_size"], _LARGEST_DIGITS_BATCH)
        return hparams

    def _of_search(self, search: registry.Searched) -> Mapping[str, Any]:
        if self.is_random:
            return search.random(*self.args[:1], **self.keywords)
        return search.defaults()

    def _of_added(self, added: own_algorithms.AlgorithmSpec) -> dict[str, Any]:
        search = added.search
        our_hparams.host_keys.update(search.space)
        hparams = {**self.hparams(added.parent), **self._of_search(search)}
        if not code_names.of_running_job(added.name, added.digests).has_old_defaults:
            return hparams
        old = self._of_domainbed(added.parent_in_release3)
        old.update(self._of_search(legacy.search_of(added.name, added.space)))
        changed = sorted(key for key in hparams if key not in old or old[key] != hparams[key])
        if changed:
            warn(
                f"An earlier release began the {added.name} jobs in this folder, so this one keeps "
                f"that release's defaults for {', '.join(changed)}. A new folder gets today's."
            )
        return old

    def hparams(self, algorithm: str) -> dict[str, Any]:
        """Give an algorithm's hparams, whoever's it is."""
        if our_hparams.is_our_head(algorithm):
            of_head = self._of_search(registry.head_spec(algorithm))
            return {**self._of_domainbed("ERM"), **of_head, our_hparams.MOST_ROWS: None}
        added = own_algorithms.spec_of(algorithm)
        return self._of_added(added) if added else self._of_domainbed(algorithm)


def _hparams(
    is_random: bool, stock: Any, algorithm: str, dataset: str, *args: Any, **keywords: Any
) -> dict[str, Any]:
    parent = train_script.parent_of(algorithm)
    return _Lookup(stock, is_random, dataset, args, keywords).hparams(parent)


def add_search_spaces(module: Any) -> None:
    """Give heads and added algorithms their hparams, and DebugDigits those of small images."""
    wrapping(module, "default_hparams")(partial(_hparams, False))
    wrapping(module, "random_hparams")(partial(_hparams, True))


PATCHES = {add_search_spaces: "default_hparams random_hparams"}
