"""The whole experiment on the rotated digits, with no DomainBed and no download."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from dare_domainbed.allocation import usable_cpus
from dare_domainbed.data import digits
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Split, seed_hash, split_domains
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, Case, run_arms
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads.layer import Layer
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.progress import progress_bar

N_TRIALS, N_HPARAMS = 3, 20
_STEPS, _BATCH_SIZE, _LEARNING_RATE = 200, 32, 1e-3
_MOST_THREADS = 4


class _Training:
    """One network's ERM. Only `__init__` draws from torch's stream, so any thread may `run` it."""

    def __init__(self, seen: Sequence[Split], seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        self.random, self.pools = np.random.RandomState(seed), [split.in_rows for split in seen]
        self.featurizer = DigitsNetwork()
        self.head = nn.Linear(DigitsNetwork.n_outputs, digits.N_CLASSES)
        self.network = nn.Sequential(self.featurizer, self.head)
        self.network.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.network.parameters(), _LEARNING_RATE, fused=True)

    def run(self, images: Features) -> tuple[Features, Layer]:
        """Give every image's features, and the network's own head."""
        x, y = torch.from_numpy(images.X), torch.from_numpy(images.y)
        for _ in range(_STEPS):
            batch = np.concatenate([self.random.choice(pool, _BATCH_SIZE) for pool in self.pools])
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.network(x[batch]), y[batch]).backward()
            self.optimizer.step()
        self.network.eval().requires_grad_(False)
        rows = Features(self.featurizer(x).numpy(), images.y, images.domain)
        return rows, Layer(self.head.weight.numpy(), self.head.bias.numpy())


def run_demo() -> Study:
    domains = enumerate(digits.rotated_digits())
    images = Features.joined([Features(x, y, np.full(len(y), env)) for env, (x, y) in domains])
    study = Study("Rotated digits", [f"{angle} deg" for angle in digits.ANGLES])
    envs = range(len(study.envs))
    splits = [split_domains(images.domain, trial) for trial in range(N_TRIALS)]
    trainings = []
    for trial, all_envs in enumerate(splits):
        trainings.append(_Training(all_envs, seed_hash(trial)))
        for env in envs:
            others = [*all_envs[:env], *all_envs[env + 1 :]]
            trainings.append(_Training(others, seed_hash(trial, env)))

    # One network is too small to share among threads, so each thread trains its own.
    torch.set_num_threads(1)
    threads = min(usable_cpus(), _MOST_THREADS)
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        progress = progress_bar(total=len(trainings), desc="Training", unit="network")
        stack.enter_context(progress)
        trained = pool.map(lambda training: training.run(images), trainings)
        for trial in range(N_TRIALS):
            seen_all, its_head = next(trained)
            progress.update()
            for env in envs:
                rows, head = next(trained)
                case = Case(GivenFeatures(rows, set(envs) - {env}), splits[trial], env, trial)
                scores = study.scores[env, trial] = run_arms(case, N_HPARAMS, curve=False)
                scores.arms[ERM] = case.score(head)
                scores.arms[CHEATING_FULL] = case.score(its_head, seen_all)
                progress.update()
    return study
