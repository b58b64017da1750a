"""The whole experiment on the rotated digits, with no DomainBed and no download."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

from dare_domainbed.allocation import usable_cpus
from dare_domainbed.data import digits
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Split, seed_hash, split_domains
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, HeldOutCase, run_arms
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads.layer import Layer
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.progress import progress_bar

N_TRIALS, N_HPARAMS = 3, 20
_STEPS = 200
_BATCH_SIZE = 32  # From each domain.
_LEARNING_RATE = 1e-3
_MOST_THREADS = 4  # A login node is shared.


class _Training:
    """One network's ERM. Only `__init__` draws from torch's stream, so any thread may `run` it."""

    def __init__(self, seen: Sequence[Split], seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self.random = np.random.RandomState(seed)
        self.pools = [split.in_rows for split in seen]
        self.featurizer = DigitsNetwork()
        self.head = nn.Linear(DigitsNetwork.n_outputs, digits.N_CLASSES)
        self.network = nn.Sequential(self.featurizer, self.head)
        self.network.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.network.parameters(), _LEARNING_RATE, fused=True)

    def run(self, images: Features) -> tuple[Features, Layer]:
        """Give every image's features, and the network's own head."""
        x = torch.from_numpy(images.X)
        y = torch.from_numpy(images.y)
        for _ in range(_STEPS):
            batch = np.concatenate([self.random.choice(pool, _BATCH_SIZE) for pool in self.pools])
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.network(x[batch]), y[batch]).backward()
            self.optimizer.step()
        self.network.eval().requires_grad_(False)
        rows = Features(self.featurizer(x).numpy(), images.y, images.domain)
        return rows, Layer(self.head.weight.numpy(), self.head.bias.numpy())


def _digit_images() -> Features:
    domains = []
    for env, (x, y) in enumerate(digits.rotated_digits()):
        domains.append(Features(x, y, np.full(len(y), env)))
    return Features.joined(domains)


def _trainings(splits_by_trial: Sequence[Sequence[Split]]) -> list[_Training]:
    """Give each trial's network on every domain, and then one with each domain held out."""
    trainings = []
    for trial, splits in enumerate(splits_by_trial):
        trainings.append(_Training(splits, seed_hash(trial)))
        for env in range(len(splits)):
            others = [*splits[:env], *splits[env + 1 :]]
            trainings.append(_Training(others, seed_hash(trial, env)))
    return trainings


def _add_trial(
    study: Study, trial: int, splits: Sequence[Split], trained: Iterator[tuple[Features, Layer]]
) -> None:
    """Run the arms on one trial's networks, which are the next in `trained`."""
    cheating_features, cheating_head = next(trained)
    envs = range(len(splits))
    for env in envs:
        features, own_head = next(trained)
        case = HeldOutCase(GivenFeatures(features, set(envs) - {env}), splits, env, trial)
        scores = run_arms(case, N_HPARAMS, curve=False)
        scores.arms[ERM] = case.score(own_head)
        scores.arms[CHEATING_FULL] = case.score(cheating_head, cheating_features)
        study.scores[env, trial] = scores


def run_demo() -> Study:
    """Train small networks on the digits, and diagnose them."""
    images = _digit_images()
    study = Study("Rotated digits", [f"{angle} deg" for angle in digits.ANGLES])
    splits_by_trial = [split_domains(images.domain, trial) for trial in range(N_TRIALS)]
    trainings = _trainings(splits_by_trial)

    # One network is too small to share among threads, so each thread trains its own.
    torch.set_num_threads(1)
    threads = min(usable_cpus(), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        results = pool.map(lambda training: training.run(images), trainings)
        with progress_bar(total=len(trainings), desc="Training", unit="network") as progress:

            def counted() -> Iterator[tuple[Features, Layer]]:
                for result in results:
                    progress.update()
                    yield result

            trained = counted()
            for trial, splits in enumerate(splits_by_trial):
                _add_trial(study, trial, splits, trained)
    finally:
        pool.shutdown(cancel_futures=True)
    return study
