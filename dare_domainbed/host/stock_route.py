"""Our heads as DomainBed algorithms: ERM's training, with a convex head at every checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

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
from dare_domainbed.host import loaders, training_script
from dare_domainbed.host.hparams import MOST_ROWS
from dare_domainbed.networks.device import random_state_kept
from dare_domainbed.networks.extraction import extract
from dare_domainbed.notices import warn
from dare_domainbed.store.inputs import FIT
from dare_domainbed.store.job import Hparams

Batches = list[tuple[Tensor, Tensor]]


def normalizer_in(buffer: Tensor | None) -> Normalizer | None:
    """Read a `head_normalizer`: whether rows are rooted, and their length, or 0 for plain ones."""
    rooted, length = (0, 0) if buffer is None else buffer.tolist()
    return Normalizer(bool(rooted), length) if length else None


def _capped(domains: Sequence[Any], most: int) -> list[Any]:
    """Take the same rows at every checkpoint: as many from each domain, if it has them."""
    orders = (np.random.RandomState(0).permutation(len(rows)).tolist() for rows in domains)
    each = most // len(domains)
    return [Subset(rows, order[:each]) for rows, order in zip(domains, orders, strict=True)]


class RefittedHead(nn.Module):
    """Mixed in ahead of the checkout's own ERM, which does all of the training.

    Nothing tells an algorithm that a checkpoint has come. So `update` marks the head as stale,
    and whatever next needs it refits it on every training row.
    """

    derived_state = ("_own", "_domains", "_scored")  # The next step makes each anew.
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
        most = hparams.get(MOST_ROWS)
        if most and most < 2 * num_domains:
            raise UserError(f"{MOST_ROWS}={most} leaves a domain under 2 rows.")
        if ignored := our_hparams.of_other_heads(self.head_name, hparams):
            warn(f"{self.head_name} ignores {', '.join(ignored)}.")
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self._head_hparams = hparams
        self._domains: list[Any] = []
        self._scored: dict[int, Batches] = {}  # Features and labels, by the id of their loader.
        self._stale = self._training_step = self._given_features = False
        self._own: Predictor | None = None  # A user's head that answers for itself.
        self.register_buffer("head_weight", torch.zeros(num_classes, self.featurizer.n_outputs))
        self.register_buffer("head_bias", torch.zeros(num_classes))
        self.register_buffer("head_fitted", torch.tensor(False))
        # None is left out of a checkpoint, so those of other heads stay as release 1 wrote them.
        head = catalog.recipe(self.head_name).build(hparams)
        may = isinstance(head, LinearClassifier) and bool(head.normalize or head.inner_fits)
        self.register_buffer("head_normalizer", torch.zeros(2) if may else None)

    def update(self, minibatches: Batches, unlabeled: Any = None, *args: Any, **kw: Any) -> Any:
        if not self._domains:
            labels = [y for _, y in minibatches]
            self._domains = loaders.rows_behind(labels, len(unlabeled or ()))
        self._stale, self._training_step, self._scored = True, True, {}
        try:
            return super().update(minibatches, unlabeled, *args, **kw)  # type: ignore[misc]
        finally:
            self._training_step = False

    def predict(self, x: Tensor) -> Tensor:
        if self._training_step:  # ERM's `update` takes its loss from `predict`.
            return super().predict(x)  # type: ignore[misc]
        self._refit_if_stale()
        rows = x if self._given_features else self.featurizer(x)
        if self._own:
            features = rows.detach().float().cpu().numpy()
            return torch.from_numpy(self._own.logits(features)).to(x.device)
        if not self.head_fitted:
            raise RuntimeError(f"{self.head_name} has no head yet: update it or load a checkpoint.")
        if normalizer := normalizer_in(self.head_normalizer):
            rows = normalizer(rows, torch)
        return nn.functional.linear(rows, self.head_weight, self.head_bias)

    @contextmanager
    def dare_scoring(self, loader: Any) -> Iterator[Any]:
        """Give the batches that DomainBed is to score in the place of `loader`'s."""
        every = training_script.variables().get("eval_loaders", [])
        if self._stale and every[:1] == [loader]:
            self._fit_while_scoring(every)
        self._given_features = id(loader) in self._scored
        try:
            yield self._scored.pop(id(loader), loader)
        finally:
            self._given_features = False

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._refit_if_stale()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._stale, self._own = False, None
        super()._load_from_state_dict(*args, **kwargs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.featurizer.modules()}
        self.featurizer.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _fit_while_scoring(self, every: Sequence[Any]) -> None:
        """Make the script's passes up to the last training domain's now, and keep their features.

        They go in the script's own order, since each draws from the random stream of training.
        """
        places = {id(getattr(one, "dare_rows", None)): at for at, one in enumerate(every)}
        needed = [places[id(rows)] for rows in self._domains if id(rows) in places]
        if len(needed) < max(len(self._domains), 1) or self._head_hparams.get(MOST_ROWS):
            return
        device = self.head_weight.device
        with self._evaluating():
            for loader in every[: max(needed) + 1]:
                batches = [(self.featurizer(x.to(device)).cpu(), y) for x, y in loader]
                self._scored[id(loader)] = batches
        of_domains = [self._scored[id(every[at])] for at in needed]
        sizes = [sum(len(y) for _, y in batches) for batches in of_domains]
        X, y = (torch.cat(parts) for parts in zip(*chain(*of_domains), strict=True))
        self._fit(Features(X.float().numpy(), y.numpy(), np.repeat(range(len(sizes)), sizes)))

    def _refit_if_stale(self) -> None:
        """Make a pass of our own, where the script's cannot serve."""
        if not self._stale:
            return
        if not self._domains:
            raise UserError(
                f"{self.head_name} cannot find its training rows, since its batches do not come "
                "from DomainBed's InfiniteDataLoader. Train ERM, and then use fit-heads."
            )
        most = self._head_hparams.get(MOST_ROWS)
        domains = dict(enumerate(_capped(self._domains, most) if most else self._domains))
        workers, device = self._head_hparams.get("loader_workers"), self.head_weight.device
        with self._evaluating(), random_state_kept():
            self._fit(extract(self.featurizer, domains, workers=workers, device=device))

    @torch.no_grad()
    def _fit(self, rows: Features) -> None:
        rows = replace(rows, class_names=list(map(str, range(len(self.head_bias)))))
        source = GivenFeatures(rows, seen_domains=range(len(self._domains)))
        source.hparams = self._head_hparams
        # These are the training domains' in splits alone, so nothing is left to hold out.
        holdout = Holdout([Split(np.arange(len(rows.y)), np.arange(0))], test_envs=())
        draws = Draws(self.head_name, [self._head_hparams])
        with random_state_kept():
            [evaluation] = evaluate(source, holdout, [draws], self.head_weight.device)
            [predictor] = evaluation.predictors
        training_script.note_in_records(FIT, evaluation.fit(0))
        if layer := predictor.layer:
            self.head_weight.copy_(torch.from_numpy(layer.weight))
            self.head_bias.copy_(torch.from_numpy(layer.bias))
            if self.head_normalizer is not None:
                normalizer = layer.form.normalizer or Normalizer(False, 0.0)
                self.head_normalizer.copy_(torch.tensor([normalizer.rooted, normalizer.length]))
        self.head_fitted.fill_(layer is not None)
        self._stale, self._own = False, None if predictor is layer else predictor
