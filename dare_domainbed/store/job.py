"""What DomainBed calls one run. This is the only definition of when two are the same."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from dare_domainbed.data.splits import DEFAULT_HOLDOUT, Holdout, seed_hash, split_domains
from dare_domainbed.errors import unknown_name
from dare_domainbed.files import json_digest
from dare_domainbed.store.inputs import FIT, INPUTS

# DomainBed's hparams are an open set, with values of any type that JSON has.
Hparams = Mapping[str, Any]
SETTINGS = ("steps", "checkpoint_freq", "holdout_fraction", "uda_holdout_fraction", "task")
VARIANT_OF = "variant_of"  # The hparam by which a variant names the algorithm that trains it.
PLACES = ("data_dir", "output_dir")
_REQUIRED_ARGS: dict[str, type | tuple[type, ...]] = {
    "dataset": str,
    "algorithm": str,
    "trial_seed": int,
    "hparams_seed": int,
    "test_envs": (list, tuple),
}


def plain(value: Any) -> Any:
    """Make 2.0 and 2 the same value, also in JSON."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_overrides(text: Any) -> Hparams:
    """Give the value of `--hparams` as a mapping. One that is no JSON object is kept whole."""
    overrides = text or {}
    if text and isinstance(text, str):
        try:
            overrides = json.loads(text)
        except ValueError:
            overrides = None
    if isinstance(overrides, dict):
        return overrides
    return {"hparams": text}


def _describes_a_job(args: Any) -> bool:
    """Say whether `args` has what every job has, with the right types."""
    if not isinstance(args, Mapping):
        return False
    for key, kind in _REQUIRED_ARGS.items():
        if not isinstance(args.get(key), kind):
            return False
    envs = args["test_envs"]
    return all(isinstance(env, int) for env in envs) and len(set(envs)) == len(envs)


@dataclass(frozen=True)
class Job:
    """The arguments of DomainBed's training script, less the places that it reads and writes."""

    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    trial_seed: int = 0
    hparams_seed: int = 0
    seed: int | None = None
    steps: int | None = None
    checkpoint_freq: int | None = None
    holdout_fraction: float = DEFAULT_HOLDOUT
    uda_holdout_fraction: float = 0.0
    task: str = "domain_generalization"
    overrides: Hparams = field(default_factory=dict)
    """The value of `--hparams`."""
    flags: Hparams = field(default_factory=dict)
    """Any further arguments, such as a fork's own."""

    @classmethod
    def swept(
        cls, dataset: str, algorithm: str, envs: Sequence[int], trial: int, draw: int, **rest: Any
    ) -> "Job":
        """Give the job, and so the seed, that the stock sweep would make."""
        seed = seed_hash(dataset, algorithm, list(envs), draw, trial)
        return cls(dataset, algorithm, tuple(envs), trial, draw, seed, **rest)

    @classmethod
    def of_args(cls, args: Any) -> "Job | None":
        """Read the `args` of a record or a checkpoint, if they are a job's."""
        if not _describes_a_job(args):
            return None
        known = {key: args[key] for key in _ARGS if key in args}
        known["test_envs"] = tuple(args["test_envs"])
        flags = {key: value for key, value in args.items() if key not in _NO_FLAGS}
        return cls(**known, overrides=_parse_overrides(args.get("hparams")), flags=flags)

    def as_args(self) -> Hparams:
        """Give the job as the `args` of a record."""
        args = dict(self.flags)
        for key in _ARGS:
            args[key] = getattr(self, key)
        args["test_envs"] = list(self.test_envs)
        args["hparams"] = json.dumps(self.overrides, sort_keys=True) if self.overrides else None
        return args

    @cached_property
    def name(self) -> str:
        """The job's folder: a hash of what decides its result. Stored sweeps rely on it."""
        args = {key: plain(getattr(self, key)) for key in _ARGS}
        hparams = {key: plain(value) for key, value in self.overrides.items()}
        hparams.pop("loader_workers", None)
        return json_digest({**args, "hparams": hparams})

    @property
    def parent(self) -> str:
        """The algorithm that trains it: a variant's parent, or else its own."""
        return str(self.overrides.get(VARIANT_OF) or self.algorithm)

    @property
    def slot(self) -> tuple[int, int, frozenset[int]]:
        """Its place in a row of the leaderboard: the trial, the draw and the test envs."""
        return self.trial_seed, self.hparams_seed, frozenset(self.test_envs)

    def holdout(self, domain: np.ndarray) -> Holdout:
        """Split rows as this job did, given each one's domain."""
        splits = split_domains(
            domain,
            self.trial_seed,
            self.holdout_fraction,
            self.test_envs,
            self.uda_holdout_fraction,
        )
        return Holdout(splits, self.test_envs)

    def n_test_rows(self, size: int) -> int:
        """Count the in split of a held-out domain of this size."""
        rest = size - int(size * self.holdout_fraction)
        return rest - int(rest * self.uda_holdout_fraction)

    def difference_from(self, other: "Job") -> str | None:
        """Name an argument that makes `other` another job."""
        if self.name == other.name:
            return None
        for key in _ARGS:
            if getattr(self, key) != getattr(other, key):
                return key
        return "hparams"

    def last_step(self, default_steps: int | None) -> int | None:
        """Give the last step, by the job's `steps` or else its dataset's, if either is known."""
        if self.steps and isinstance(self.steps, int):
            return self.steps - 1
        return default_steps - 1 if default_steps else None


_ARGS = tuple(entry.name for entry in fields(Job) if entry.name not in ("overrides", "flags"))
_NO_FLAGS = {*_ARGS, *PLACES, "hparams", INPUTS, FIT}


def held_out_sets(
    n_envs: int, pairs: bool, only: Collection[int] = ()
) -> Iterator[tuple[int, ...]]:
    """Give each env, and then each pair. With `only`, give those that these envs' cells need."""
    sizes = (1, 2) if pairs and n_envs > 2 else (1,)
    for size in sizes:
        for envs in combinations(range(n_envs), size):
            if not only or not set(envs).isdisjoint(only):
                yield envs


def env_numbers(wanted: Iterable[int | str], names: Sequence[str], dataset: str) -> list[int]:
    """Give the numbers of the `wanted` test envs. A string is a name, or else a number."""
    by_number = {str(number): number for number in range(len(names))}
    by_name = {name: number for number, name in enumerate(names)}
    numbers = set()
    for env in wanted:
        known = by_number if isinstance(env, int) else by_number | by_name
        if str(env) not in known:
            raise unknown_name(f"test env of {dataset}:", str(env), known)
        numbers.add(known[str(env)])
    return sorted(numbers)
