"""Our heads as DomainBed algorithms: ERM's training, with a convex head at every checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Scorer
from dare_domainbed.heads import registry
from dare_domainbed.heads.feature_map import PREFIX, FeatureMap
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.heads.normalizing import Normalizer
from dare_domainbed.host import code_names
from dare_domainbed.host import hparams as our_hparams
from dare_domainbed.host.hparams import MOST_ROWS
from dare_domainbed.host.training import loaders, train_script
from dare_domainbed.notices import warn
from dare_domainbed.store.inputs import FIT
from dare_domainbed.store.job import Hparams

Batches = list[tuple[Tensor, Tensor]]


def layer_in(state: Mapping[str, Tensor], prefix: str = "head_") -> Layer:
    """Read a checkpoint's head. Its normalizer has whether rows are rooted, and their length."""
    weight = state[prefix + "weight"].float().cpu().numpy()
    bias = state[prefix + "bias"].float().cpu().numpy()
    rooted, length = state.get(prefix + "normalizer", torch.zeros(2)).tolist()
    config = LayerConfig(Normalizer(bool(rooted), length) if length else None)
    arrays = {}
    for name, tensor in state.items():
        if name.startswith(prefix + PREFIX):
            arrays[name.removeprefix(prefix)] = tensor.float().cpu().numpy()
    return Layer(weight, bias, config, feature_map=FeatureMap.stored(arrays))


def _tensors_of(layer: Layer) -> dict[str, Tensor]:
    """Give what a checkpoint holds of a head, which `layer_in` reads."""
    tensors = {name: torch.tensor(array) for name, array in layer.arrays.items()}
    normalizer = layer.config.normalizer
    if normalizer:
        tensors["normalizer"] = torch.tensor(
            [normalizer.rooted, normalizer.length], dtype=torch.float64
        )
    return tensors


def _capped(domains: Sequence[Any], most: int) -> list[Any]:
    """Take the same rows at every checkpoint: as many from each domain, if it has them."""
    each = most // len(domains)
    samples = []
    for rows in domains:
        order = np.random.RandomState(0).permutation(len(rows)).tolist()
        samples.append(Subset(rows, order[:each]))
    return samples


class RefittedHead(nn.Module):
    """Mixed in ahead of the checkout's own ERM, which does all of the training.

    Nothing tells an algorithm that a checkpoint has come. So `update` marks the head as stale,
    and whatever next needs it refits it on every training row. Saves depend on the names of its
    attributes.
    """

    derived_state = ("_head", "_layer", "_domains", "_scored")  # The next step makes each anew.
    head_name: str
    featurizer: Any

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        our_hparams.check_job(self.head_name, hparams)
        most = hparams.get(MOST_ROWS)
        if most and most < 2 * num_domains:
            raise UserError(f"{MOST_ROWS}={most} leaves a domain under 2 rows.")
        ignored = our_hparams.of_other_heads(self.head_name, hparams)
        if ignored:
            warn(f"{self.head_name} ignores {', '.join(ignored)}.")
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._head_hparams = hparams
        self._domains: list[Any] = []
        self._scored: dict[int, Batches] = {}  # Features and labels, by the id of their loader.
        self._stale = False
        self._training_step = False
        self._given_features = False  # Whether `predict` is being given features, and not inputs.
        self._n_classes = num_classes
        self._head: Scorer | None = None
        self._layer: Layer | None = None  # What a checkpoint can hold of the head.

    def update(self, minibatches: Batches, unlabeled: Any = None, *args: Any, **kw: Any) -> Any:
        if not self._domains:
            self._domains = loaders.training_rows(self.head_name, minibatches, unlabeled)
        self._stale = True
        self._scored = {}
        self._training_step = True
        try:
            return super().update(minibatches, unlabeled, *args, **kw)  # type: ignore[misc]
        finally:
            self._training_step = False

    def predict(self, x: Tensor) -> Tensor:
        if self._training_step:  # ERM's `update` takes its loss from `predict`.
            return super().predict(x)  # type: ignore[misc]
        self._refit_if_stale()
        if not self._head:
            raise RuntimeError(f"{self.head_name} has no head yet: update it or load a checkpoint.")
        rows = x if self._given_features else self.featurizer(x)
        return torch.from_numpy(self._head.logits(rows.detach().float().cpu().numpy())).to(x.device)

    @contextmanager
    def dare_scoring(self, loader: Any) -> Iterator[Any]:
        """Give the batches that DomainBed is to score in the place of `loader`'s."""
        every = train_script.variables().get("eval_loaders", [])
        if self._stale and every[:1] == [loader]:
            self._fit_while_scoring(every)
        self._given_features = id(loader) in self._scored
        try:
            yield self._scored.pop(id(loader), loader)
        finally:
            self._given_features = False

    def _save_to_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        self._refit_if_stale()
        super()._save_to_state_dict(state, prefix, *args)
        shape = self._n_classes, self.featurizer.n_outputs
        blank = Layer(np.zeros(shape, np.float32), np.zeros(self._n_classes, np.float32))
        tensors = {**_tensors_of(self._layer or blank), "fitted": torch.tensor(bool(self._layer))}
        for name, tensor in tensors.items():
            state[f"{prefix}head_{name}"] = tensor

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        ours = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}head_")}
        self._layer = layer_in(ours, f"{prefix}head_") if ours.get(f"{prefix}head_fitted") else None
        self._head = self._layer
        self._stale = False
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _fit_while_scoring(self, every: Sequence[Any]) -> None:
        """Make the script's passes up to the last training domain's now, and keep their features.

        They go in the script's own order, since each draws from the random stream of training.
        """
        place_of_rows = {}
        for place, loader in enumerate(every):
            place_of_rows[id(getattr(loader, "dare_rows", None))] = place
        needed = [place_of_rows[id(rows)] for rows in self._domains if id(rows) in place_of_rows]
        if len(needed) < len(self._domains) or self._head_hparams.get(MOST_ROWS):
            return
        with loaders.evaluating(self.featurizer):
            for loader in every[: max(needed) + 1]:
                self._scored[id(loader)] = self._features_and_labels(loader)
        features, labels, domains = [], [], []
        for domain, place in enumerate(needed):
            for X, y in self._scored[id(every[place])]:
                features.append(X)
                labels.append(y)
                domains.append(np.full(len(y), domain))
        rows = torch.cat(features).float().numpy()
        self._fit(Features(rows, torch.cat(labels).numpy(), np.concatenate(domains)))

    def _features_and_labels(self, loader: Any) -> Batches:
        """Pass a loader's batches through the featurizer."""
        device = self._device
        batches = []
        for x, y in loader:
            # Both are copied. Features may be a view of all of a ViT's tokens, and a tensor that a
            # loader's worker made holds a file open.
            batches.append((self.featurizer(x.to(device)).to("cpu", copy=True), y.clone()))
        return batches

    def _refit_if_stale(self) -> None:
        """Make a pass of our own, where the script's cannot serve."""
        if self._stale:
            most = self._head_hparams.get(MOST_ROWS)
            domains = _capped(self._domains, most) if most else self._domains
            self._fit(loaders.features_of(self.featurizer, domains, self._head_hparams))

    @torch.no_grad()
    def _fit(self, rows: Features) -> None:
        """Fit the head on these features, and note how that went in the job's next record."""
        evaluation = loaders.fit_head(
            self.head_name, rows, self._n_classes, self._head_hparams, self._device
        )
        [predictor] = evaluation.predictors
        summary = evaluation.fit_summary(0)
        head_spec = registry.head_spec(self.head_name)
        if head_spec.version is None:
            revision = code_names.of_running_job(self.head_name, head_spec.digests).stored
            summary = msgspec.structs.replace(summary, revision=revision)
        train_script.note_in_records(FIT, summary)
        self._stale = False
        self._layer = predictor.layer
        # A predictor holds the training rows, which may take gigabytes.
        self._head = replace(predictor, trained_on=rows.X[:0].copy())
