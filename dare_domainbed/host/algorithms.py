"""Our heads as DomainBed algorithms: ERM's training, with a convex head at every checkpoint."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.heads import catalog
from dare_domainbed.heads.layers import LayerFitter
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.input_store import InputStore
from dare_domainbed.host.networks import admit_to_urm
from dare_domainbed.host.registration import foreign_layout, package_of, unsupported

_BATCH_SIZE = 64  # What DomainBed evaluates with, so it is known to fit.
_FEW_PER_CLASS = 200  # A judgement, from one seed on PACS (docs/results.md).
_LARGE_STORE_BYTES = 4e9


class RefittedHead(nn.Module):
    """Mixed in ahead of the checkout's own ERM, which does all of the training.

    Nothing tells an algorithm that a checkpoint has come. So `update` marks the head as stale,
    and whatever next needs it (`predict` or `state_dict`) refits it.
    """

    head_name: str
    featurizer: Any
    head_weight: Tensor
    head_bias: Tensor
    head_fitted: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        num_domains: int,
        hparams: Mapping[str, Any],
    ) -> None:
        our_hparams.check_job(self.head_name, hparams)
        size = hparams.get(our_hparams.STORE_SIZE) or our_hparams.DEFAULT_STORE_SIZE
        if size < 2 * num_domains:
            raise UserError(f"{our_hparams.STORE_SIZE}={size} leaves a domain under 2 inputs.")
        if size < _FEW_PER_CLASS * num_classes:
            warnings.warn(
                f"{self.head_name} fits its head on {size // num_classes} inputs a class, which "
                f"may understate it. Raise {our_hparams.STORE_SIZE}, or use `dare-domainbed "
                "fit-heads`, which takes every training row.",
                stacklevel=2,
            )
        if ignored := our_hparams.of_other_heads(self.head_name, hparams):
            warnings.warn(f"{self.head_name} ignores {', '.join(ignored)}.", stacklevel=2)
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._head_hparams = hparams
        self._store_size = size
        self._stores: list[InputStore] = []
        self._stale = self._training_step = False
        self.register_buffer("head_weight", torch.zeros(num_classes, self.featurizer.n_outputs))
        self.register_buffer("head_bias", torch.zeros(num_classes))
        self.register_buffer("head_fitted", torch.tensor(False))

    def update(self, minibatches: Sequence[tuple[Tensor, Tensor]], *args: Any, **kw: Any) -> Any:
        if not self._stores:
            self._stores = [InputStore(self._store_size // len(minibatches)) for _ in minibatches]
            n_bytes = self._store_size * InputStore.bytes_per_input(minibatches[0][0])
            if n_bytes > _LARGE_STORE_BYTES:
                warnings.warn(
                    f"{self.head_name}'s store of inputs will grow to {n_bytes / 1e9:.1f} GB. If "
                    f"the job has less memory, lower {our_hparams.STORE_SIZE}.",
                    stacklevel=2,
                )
        for store, (inputs, labels) in zip(self._stores, minibatches, strict=True):
            store.add(inputs, labels)
        self._stale = self._training_step = True
        try:
            return super().update(minibatches, *args, **kw)  # type: ignore[misc]
        finally:
            self._training_step = False

    def predict(self, x: Tensor) -> Tensor:
        if self._training_step:  # ERM's `update` takes its loss from `predict`.
            return super().predict(x)  # type: ignore[misc]
        self._refit_if_stale()
        if not self.head_fitted:
            raise RuntimeError(f"{self.head_name} has no head yet: update it or load a checkpoint.")
        return nn.functional.linear(self.featurizer(x), self.head_weight, self.head_bias)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._refit_if_stale()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._stale = False
        super()._load_from_state_dict(*args, **kwargs)

    @torch.no_grad()
    def _refit_if_stale(self) -> None:
        if not self._stale:
            return
        device = self.head_weight.device
        labels = torch.cat([store.labels() for store in self._stores]).numpy()
        domain = np.repeat(range(len(self._stores)), [len(store) for store in self._stores])
        head = catalog.recipe(self.head_name).build(self._head_hparams, device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            features = self._stored_features(device)
            [layer] = LayerFitter(features, labels, domain, len(self.head_bias)).fit([head])
        self.head_weight.copy_(torch.from_numpy(layer.weight))
        self.head_bias.copy_(torch.from_numpy(layer.bias))
        self.head_fitted.fill_(True)
        self._stale = False

    def _stored_features(self, device: torch.device) -> np.ndarray:
        modes = {module: module.training for module in self.featurizer.modules()}
        self.featurizer.eval()
        try:
            batches = (b for store in self._stores for b in store.batches(_BATCH_SIZE, device))
            return torch.cat([self.featurizer(batch).float().cpu() for batch in batches]).numpy()
        finally:
            for module, training in modes.items():
                module.training = training


def _incompatibility(algorithms: Any) -> str | None:
    package = package_of(algorithms)
    if reason := foreign_layout(package):
        return reason
    erm: Any = getattr(algorithms, "ERM", None)
    if erm is None or not hasattr(algorithms, "ALGORITHMS"):
        return unsupported(package, "it has no ERM or no list of algorithms")
    # A fork may add optional arguments, as DiWA does.
    parameters = inspect.signature(erm).parameters.values()
    built_from = [one.name for one in parameters if one.default is one.empty]
    updated_from = list(inspect.signature(erm.update).parameters)
    if built_from != ["input_shape", "num_classes", "num_domains", "hparams"]:
        return unsupported(package, f"its ERM takes {', '.join(built_from)}")
    if updated_from[1:2] != ["minibatches"]:
        return unsupported(package, f"its ERM.update takes {', '.join(updated_from[1:])}")
    return None


def _explain_absence(lookup: Callable[[str], type], algorithms: Any, reason: str | None) -> Any:
    @functools.wraps(lookup)
    def get_algorithm_class(algorithm_name: str) -> type:
        if catalog.is_head(algorithm_name) and not hasattr(algorithms, algorithm_name):
            raise UserError(
                reason
                or f"{algorithm_name} needs the test domain's inputs, which a DomainBed algorithm "
                "never sees. Add it to an ERM sweep with `dare-domainbed fit-heads`."
            )
        return lookup(algorithm_name)

    return get_algorithm_class


def extend(algorithms: Any) -> None:
    reason = _incompatibility(algorithms)
    if hasattr(algorithms, "get_algorithm_class"):
        lookup = algorithms.get_algorithm_class
        algorithms.get_algorithm_class = _explain_absence(lookup, algorithms, reason)
    if reason:
        return
    admit_to_urm(algorithms)
    for name, recipe in catalog.recipes().items():
        existing = getattr(algorithms, name, None)
        if not recipe.adapts and (existing is None or hasattr(existing, "head_name")):
            members = {"head_name": name, "__module__": algorithms.__name__}
            setattr(algorithms, name, type(name, (RefittedHead, algorithms.ERM), members))
            algorithms.ALGORITHMS.append(name)
    for alias, name in catalog.ALIASES.items():
        if not hasattr(algorithms, alias):
            setattr(algorithms, alias, getattr(algorithms, name))
