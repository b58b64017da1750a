"""DomainBed's seeds and splits, as row numbers.

Its training script cannot be called for them, and the diagnosis must run without DomainBed.
Tests hold both functions to the real ones.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

DEFAULT_HOLDOUT = 0.2


def seed_hash(*parts: object) -> int:
    """Hash the repr of `parts`, which must therefore be plain Python values."""
    digest = hashlib.md5(repr(parts).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest[-4:], "big") & 0x7FFFFFFF


@dataclass(frozen=True)
class Split:
    """One domain's rows: the in split is trained or tested on, and the out split validates."""

    in_rows: np.ndarray
    out_rows: np.ndarray


@dataclass(frozen=True)
class Holdout:
    """Each domain's split, and the domains that a head must not learn from."""

    splits: Sequence[Split]
    test_envs: Collection[int]
    revealed: Sequence[np.ndarray] = ()
    """Labelled rows of a held-out domain. Only the diagnosis's cheating probe is given any."""

    def scored(self) -> dict[tuple[int, str], np.ndarray]:
        """Give the rows of each (env, split) that some selection rule reads."""
        parts = {}
        for env, split in enumerate(self.splits):
            if env in self.test_envs:
                parts[env, "in"] = split.in_rows
            parts[env, "out"] = split.out_rows
        return parts

    def training_rows(self) -> np.ndarray:
        """Give the rows that a head learns from."""
        parts = []
        for env, split in enumerate(self.splits):
            if env not in self.test_envs:
                parts.append(split.in_rows)
        return np.concatenate([*parts, *self.revealed])


def split_domains(
    domain: np.ndarray,
    trial: int,
    holdout_fraction: float = DEFAULT_HOLDOUT,
    test_envs: Collection[int] = (),
    uda_holdout_fraction: float = 0.0,
) -> list[Split]:
    """Split the rows of each domain, given every row's domain number."""
    splits = []
    for env in range(int(domain.max()) + 1):
        seed = seed_hash(trial, env)
        out_rows, in_rows = _cut(np.flatnonzero(domain == env), holdout_fraction, seed)
        if env in test_envs:
            _, in_rows = _cut(in_rows, uda_holdout_fraction, seed)
        splits.append(Split(in_rows, out_rows))
    return splits


def _cut(rows: np.ndarray, fraction: float, seed: int) -> Sequence[np.ndarray]:
    """Shuffle rows, and give the first `fraction` of them and the rest."""
    return np.split(np.random.RandomState(seed).permutation(rows), [int(len(rows) * fraction)])
