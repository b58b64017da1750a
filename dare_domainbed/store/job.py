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
PLACES = ("data_dir", "output_dir")


def plain(value: Any) -> Any:
    """Make 2.0 and 2 the same value, also in JSON."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_overrides(text: Any) -> Hparams:
    try:
        overrides = json.loads(text) if isinstance(text, str) and text else text or {}
    except ValueError:
        overrides = None
    return overrides if isinstance(overrides, dict) else {"hparams": text}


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
        match args:
            case {
                "dataset": str(),
                "algorithm": str(),
                "trial_seed": int(),
                "hparams_seed": int(),
                "test_envs": [*envs],
            } if all(isinstance(env, int) for env in envs) and len(set(envs)) == len(envs):
                known: Any = {key: args[key] for key in _ARGS if key in args}
                known["test_envs"] = tuple(envs)
                flags = {k: v for k, v in args.items() if k not in _NO_FLAGS}
                return cls(**known, overrides=_parse_overrides(args.get("hparams")), flags=flags)
        return None

    def as_args(self) -> Hparams:
        args = {**self.flags, **{key: getattr(self, key) for key in _ARGS}}
        text = json.dumps(self.overrides, sort_keys=True) if self.overrides else None
        return {**args, "test_envs": list(self.test_envs), "hparams": text}

    @cached_property
    def name(self) -> str:
        """The job's folder: a hash of what decides its result. Stored sweeps rely on it."""
        deciding = {k: plain(v) for k, v in self.overrides.items() if k != "loader_workers"}
        return json_digest({**{k: plain(getattr(self, k)) for k in _ARGS}, "hparams": deciding})

    @property
    def slot(self) -> tuple[int, int, frozenset[int]]:
        """Its place in a row of the leaderboard: the trial, the draw and the test envs."""
        return self.trial_seed, self.hparams_seed, frozenset(self.test_envs)

    def holdout(self, domain: np.ndarray) -> Holdout:
        """Split rows as this job did, given each one's domain."""
        envs, uda = self.test_envs, self.uda_holdout_fraction
        return Holdout(
            split_domains(domain, self.trial_seed, self.holdout_fraction, envs, uda), envs
        )

    def n_test_rows(self, size: int) -> int:
        """Count the in split of a held-out domain of this size."""
        rest = size - int(size * self.holdout_fraction)
        return rest - int(rest * self.uda_holdout_fraction)

    def difference_from(self, other: "Job") -> str | None:
        """Name an argument that makes `other` another job."""
        if self.name == other.name:
            return None
        return next((key for key in _ARGS if getattr(self, key) != getattr(other, key)), "hparams")

    def last_step(self, default_steps: int | None) -> int | None:
        steps = self.steps if isinstance(self.steps, int) and self.steps else default_steps
        return steps - 1 if steps else None


_ARGS = tuple(one.name for one in fields(Job) if one.name not in ("overrides", "flags"))
_NO_FLAGS = {*_ARGS, *PLACES, "hparams", INPUTS, FIT}


def held_out_sets(
    n_envs: int, pairs: bool, only: Collection[int] = ()
) -> Iterator[tuple[int, ...]]:
    """With `only`, give those that the cells of these envs need."""
    for size in (1, 2) if pairs and n_envs > 2 else (1,):
        yield from (
            envs for envs in combinations(range(n_envs), size) if not only or {*envs} & {*only}
        )


def env_numbers(wanted: Iterable[int | str], names: Sequence[str], dataset: str) -> list[int]:
    """Take test envs by name, or else by number."""
    numbers = set()
    for env in wanted:
        known = {
            **{str(n): n for n in range(len(names))},
            **({} if isinstance(env, int) else {name: n for n, name in enumerate(names)}),
        }
        if str(env) not in known:
            raise unknown_name(f"test env of {dataset}:", str(env), known)
        numbers.add(known[str(env)])
    return sorted(numbers)
