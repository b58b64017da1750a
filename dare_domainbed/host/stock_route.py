"""Our heads as DomainBed algorithms: ERM's training, with a convex head at every checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, Split
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.predictors import Predictor
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import catalog
from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.normalizing import Normalizer
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.input_store import InputStore
from dare_domainbed.notices import warn
from dare_domainbed.store.job import Hparams

_BATCH_SIZE = 64  # What DomainBed evaluates with, so it is known to fit.
_FEW_PER_CLASS = 200  # A judgement, from one seed on PACS (docs/results.md).
_LARGE_STORE_BYTES = 4e9


def normalizer_in(buffer: Tensor | None) -> Normalizer | None:
    """Read a `head_normalizer`: whether rows are rooted, and their length, or 0 for plain ones."""
    rooted, length = (0, 0) if buffer is None else buffer.tolist()
    return Normalizer(bool(rooted), length) if length else None


class RefittedHead(nn.Module):
    """Mixed in ahead of the checkout's own ERM, which does all of the training.

    Nothing tells an algorithm that a checkpoint has come. So `update` marks the head as stale,
    and whatever next needs it (`predict` or `state_dict`) refits it.
    """

    derived_state = ("_own",)  # A save leaves it out: the next step makes it stale.
    head_name: str
    featurizer: Any
    head_weight: Tensor
    head_bias: Tensor
    head_fitted: Tensor
    head_normalizer: Tensor | None

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        our_hparams.check_job(self.head_name, hparams)
        size = hparams.get(our_hparams.STORE_SIZE) or our_hparams.DEFAULT_STORE_SIZE
        if size < 2 * num_domains:
            raise UserError(f"{our_hparams.STORE_SIZE}={size} leaves a domain under 2 inputs.")
        if size < _FEW_PER_CLASS * num_classes:
            warn(
                f"{self.head_name} fits its head on {size // num_classes} inputs a class, which "
                f"may understate it. Raise {our_hparams.STORE_SIZE}, or use `dare-domainbed "
                "fit-heads`, which takes every training row."
            )
        if ignored := our_hparams.of_other_heads(self.head_name, hparams):
            warn(f"{self.head_name} ignores {', '.join(ignored)}.")
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._head_hparams = hparams
        self._store_size = size
        self._stores: list[InputStore] = []
        self._stale = self._training_step = False
        self._own: Predictor | None = None  # A user's head that answers for itself.
        self.register_buffer("head_weight", torch.zeros(num_classes, self.featurizer.n_outputs))
        self.register_buffer("head_bias", torch.zeros(num_classes))
        self.register_buffer("head_fitted", torch.tensor(False))
        # None is left out of a checkpoint, so those of other heads stay as release 1 wrote them.
        head = catalog.recipe(self.head_name).build(hparams)
        may = isinstance(head, LinearClassifier) and bool(head.normalize or head.inner_fits)
        self.register_buffer("head_normalizer", torch.zeros(2) if may else None)
        self._logged = {"inner_fits": n} if (n := getattr(head, "inner_fits", 0)) else {}

    def update(self, minibatches: Sequence[tuple[Tensor, Tensor]], *args: Any, **kw: Any) -> Any:
        if not self._stores:
            self._stores = [InputStore(self._store_size // len(minibatches)) for _ in minibatches]
            n_bytes = self._store_size * InputStore.bytes_per_input(minibatches[0][0])
            if n_bytes > _LARGE_STORE_BYTES:
                warn(
                    f"{self.head_name}'s store of inputs will grow to {n_bytes / 1e9:.1f} GB. If "
                    f"the job has less memory, lower {our_hparams.STORE_SIZE}."
                )
        for store, (inputs, labels) in zip(self._stores, minibatches, strict=True):
            store.add(inputs, labels)
        self._stale = self._training_step = True
        try:
            return super().update(minibatches, *args, **kw) | self._logged  # type: ignore[misc]
        finally:
            self._training_step = False

    def predict(self, x: Tensor) -> Tensor:
        if self._training_step:  # ERM's `update` takes its loss from `predict`.
            return super().predict(x)  # type: ignore[misc]
        self._refit_if_stale()
        if self._own:
            features = self.featurizer(x).detach().float().cpu().numpy()
            return torch.from_numpy(self._own.logits(features)).to(x.device)
        if not self.head_fitted:
            raise RuntimeError(f"{self.head_name} has no head yet: update it or load a checkpoint.")
        rows = self.featurizer(x)
        if normalizer := normalizer_in(self.head_normalizer):
            rows = normalizer(rows, torch)
        return nn.functional.linear(rows, self.head_weight, self.head_bias)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._refit_if_stale()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._stale, self._own = False, None
        super()._load_from_state_dict(*args, **kwargs)

    @torch.no_grad()
    def _refit_if_stale(self) -> None:
        if not self._stale:
            return
        device = self.head_weight.device
        labels = torch.cat([store.labels() for store in self._stores]).numpy()
        domain = np.repeat(range(len(self._stores)), [len(store) for store in self._stores])
        # An algorithm is given only the training domains' in splits, so nothing is held out.
        holdout = Holdout([Split(np.arange(len(labels)), np.arange(0))], test_envs=())
        draws = Draws(self.head_name, [self._head_hparams])
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            classes = list(map(str, range(len(self.head_bias))))
            rows = Features(self._stored_features(device), labels, domain, classes)
            source = GivenFeatures(rows, seen_domains=range(len(self._stores)))
            [predictor] = evaluate(source, holdout, [draws], device)[0].predictors
        if layer := predictor.layer:
            self.head_weight.copy_(torch.from_numpy(layer.weight))
            self.head_bias.copy_(torch.from_numpy(layer.bias))
            if self.head_normalizer is not None:
                normalizer = layer.form.normalizer or Normalizer(False, 0.0)
                self.head_normalizer.copy_(torch.tensor([normalizer.rooted, normalizer.length]))
        self.head_fitted.fill_(layer is not None)
        self._stale, self._own = False, None if predictor is layer else predictor

    def _stored_features(self, device: torch.device) -> np.ndarray:
        modes = {module: module.training for module in self.featurizer.modules()}
        self.featurizer.eval()
        try:
            batches = (b for store in self._stores for b in store.batches(_BATCH_SIZE, device))
            return torch.cat([self.featurizer(batch).float().cpu() for batch in batches]).numpy()
        finally:
            for module, training in modes.items():
                module.training = training
