"""The rows that an algorithm trains on, of which DomainBed tells it nothing, and heads on them."""

import copy
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, Split
from dare_domainbed.devices import random_state_kept
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, Evaluation, evaluate
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.host.training import fast_job, train_script
from dare_domainbed.networks.extraction import batch_size, extract
from dare_domainbed.store.job import Hparams

_MOST_LOADERS = 1_000
# The training loaders' latest batches, as each one's loader and labels.
_given: deque[tuple[weakref.ref, torch.Tensor]] = deque(maxlen=_MOST_LOADERS)


def note_labels(loader: Any, labels: torch.Tensor) -> None:
    """Note that a loader has given a batch with these labels."""
    # A tensor from a loader's worker holds a file open while it lives, so keep a copy.
    _given.append((weakref.ref(loader), copy.deepcopy(labels)))


def training_rows(name: str, minibatches: Sequence[Any], unlabelled: Any) -> list[Any]:
    """Give the datasets that one step's labelled batches came from.

    These are the very rows that the backbone trains on, so no held-out one can be among them.
    """
    n_batches = len(minibatches) + len(unlabelled or ())
    latest = list(_given)[-n_batches:]
    rows = []
    for (loader, its_labels), (_, labels) in zip(latest, minibatches, strict=False):
        if torch.equal(its_labels, labels.cpu()):
            rows.append(getattr(loader(), "dare_rows", None))
    if len(rows) < len(minibatches) or None in rows:
        raise UserError(
            f"{name} cannot find its training rows, since its batches do not come from "
            "DomainBed's InfiniteDataLoader. Train ERM, and then use fit-heads. If these are "
            "DomainBed's own tests, which give plain batches to every algorithm, run them with "
            "the plugin off: set DARE_DOMAINBED_AUTOLOAD=0."
        )
    return rows


@contextmanager
def evaluating(network: torch.nn.Module) -> Iterator[None]:
    """Put a network in eval mode with no gradients, and afterwards each module back in its mode."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def features_of(network: torch.nn.Module, domains: Sequence[Any], hparams: Hparams) -> Features:
    """Give the features of these domains' rows, from a pass that leaves no mark on the training."""
    workers = hparams.get("loader_workers")
    device = next(network.parameters()).device
    job = fast_job.current()
    batches = job.one_pass(domains, batch_size(device), device) if job else None
    with evaluating(network), random_state_kept():
        return extract(network, dict(enumerate(domains)), 0, workers, device, batches)


def fit_head(
    head: str, rows: Features, n_classes: int, hparams: Hparams, device: Any
) -> Evaluation:
    """Fit a head on all of `rows`. They are training rows alone, so none is held out."""
    source = GivenFeatures(replace(rows, class_names=list(map(str, range(n_classes)))), ())
    source.hparams = hparams
    holdout = Holdout([Split(np.arange(len(rows.y)), np.arange(0))], test_envs=())
    trial = getattr(train_script.variables().get("args"), "trial_seed", 0)
    return evaluate(source, holdout, [Draws(head, [hparams], trial)], device)[0]
