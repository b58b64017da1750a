"""The whole experiment on the rotated digits, with no DomainBed and no download."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import nn

from dare_domainbed import digits
from dare_domainbed.backbone.small import DigitsNetwork
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, Case, run_arms
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.features import Features
from dare_domainbed.heads.layers import Layer
from dare_domainbed.progress import progress_bar
from dare_domainbed.splits import Split, seed_hash, split_domains

N_TRIALS, N_HPARAMS = 3, 20
_STEPS, _BATCH_SIZE, _LEARNING_RATE = 200, 32, 1e-3


def _train(
    images: Features, splits: Sequence[Split], test_envs: Collection[int], seed: int
) -> tuple[Features, Layer]:
    """Train by ERM, and give every image's features and the network's own head."""
    torch.manual_seed(seed)
    random = np.random.RandomState(seed)
    featurizer, head = DigitsNetwork(), nn.Linear(DigitsNetwork.n_outputs, digits.N_CLASSES)
    network = nn.Sequential(featurizer, head)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE)
    x, y = torch.from_numpy(images.X), torch.from_numpy(images.y)
    pools = [split.in_rows for env, split in enumerate(splits) if env not in test_envs]
    for _ in range(_STEPS):
        batch = np.concatenate([random.choice(pool, _BATCH_SIZE) for pool in pools])
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[batch]), y[batch]).backward()
        optimizer.step()
    network.eval().requires_grad_(False)
    rows = Features(featurizer(x).numpy(), images.y, images.domain)
    return rows, Layer(head.weight.numpy(), head.bias.numpy())


def run_demo() -> Study:
    # The network is so small that further threads only wait for each other.
    torch.set_num_threads(1)
    domains = enumerate(digits.rotated_digits())
    images = Features.joined([Features(x, y, np.full(len(y), env)) for env, (x, y) in domains])
    study = Study("Rotated digits", [f"{angle} deg" for angle in digits.ANGLES])
    total = N_TRIALS * (len(study.envs) + 1)
    with progress_bar(total=total, desc="Training", unit="network") as progress:
        for trial in range(N_TRIALS):
            splits = split_domains(images.domain, trial)
            seen_all, its_head = _train(images, splits, [], seed_hash(trial))
            progress.update()
            for env in range(len(study.envs)):
                rows, head = _train(images, splits, [env], seed_hash(trial, env))
                case = Case(rows, splits, env, trial, digits.N_CLASSES)
                measures = study.measures[env, trial] = run_arms(case, N_HPARAMS, curve=False)
                measures.arms[ERM] = case.score(head)
                measures.arms[CHEATING_FULL] = case.score(its_head, seen_all)
                progress.update()
    return study
