"""Which DomainBed jobs a sweep has, and the folder of each. It depends on no path."""

import json
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import msgspec

from dare_domainbed.files import json_digest
from dare_domainbed.report.records import parse_overrides
from dare_domainbed.splits import seed_hash

Args = dict[str, Any]
_DEFAULTS = {
    "task": "domain_generalization",
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0.0,
    "steps": None,
    "checkpoint_freq": None,
}
_REQUIRED = ("dataset", "algorithm", "test_envs", "trial_seed", "hparams_seed", "seed")


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def job_name(args: Mapping[str, Any]) -> str:
    """Name a job by what decides its result. Stored sweeps rely on this staying as it is."""
    identity = {key: args.get(key) for key in _REQUIRED}
    identity.update({key: _plain(args.get(key, default)) for key, default in _DEFAULTS.items()})
    overrides = parse_overrides(args.get("hparams"))
    identity["hparams"] = {k: _plain(v) for k, v in overrides.items() if k != "loader_workers"}
    return json_digest(identity)


def held_out_sets(n_envs: int, pairs: bool) -> Iterator[list[int]]:
    for size in (1, 2) if pairs and n_envs > 2 else (1,):
        yield from map(list, combinations(range(n_envs), size))


def train_args(
    dataset: str,
    algorithm: str,
    test_envs: list[int],
    trial: int,
    draw: int,
    overrides: Mapping[str, Any],
    **settings: Any,
) -> Args:
    """Give the arguments, and so the seed, that the stock sweep gives this job."""
    return {
        **_DEFAULTS,
        **settings,
        "dataset": dataset,
        "algorithm": algorithm,
        "test_envs": test_envs,
        "trial_seed": trial,
        "hparams_seed": draw,
        "seed": seed_hash(dataset, algorithm, test_envs, draw, trial),
        "hparams": json.dumps(overrides, sort_keys=True) if overrides else None,
    }


class HeadRow(msgspec.Struct):
    """One row of the leaderboard: a head, with the hparams that are not left to the draws."""

    label: str
    head: str
    fixed: dict[str, Any] = {}
    revision: str = ""


class Search(msgspec.Struct):
    """The heads to fit on every backbone of a sweep."""

    rows: list[HeadRow]
    n_hparams: int = 20
    backbone_seeds: list[int] = msgspec.field(default_factory=lambda: [0])
    augmented_passes: int = 0
    keep_features: bool = True

    def draws_on(self, backbone_seed: int) -> list[int]:
        """Deal the draws out over the backbones, alike for every trial and held-out set."""
        seeds = self.backbone_seeds
        return [
            draw
            for draw in range(self.n_hparams)
            if (draw if draw in seeds else seeds[draw % len(seeds)]) == backbone_seed
        ]

    def folders(self, source: Args, fine_tuned: bool) -> list[dict[int, str]]:
        """Give each row's folders by draw, for the heads on the backbone that `source` made."""
        draws = self.draws_on(source["hparams_seed"])
        backbone = [job_name(source), fine_tuned, len(self.backbone_seeds), self.augmented_passes]
        named = []
        for row in self.rows:
            fixed = {key: _plain(value) for key, value in row.fixed.items()}
            head = [row.label, row.head + row.revision, fixed]
            named.append({draw: json_digest([*backbone, *head, draw]) for draw in draws})
        return named


class Pretrained(msgspec.Struct):
    """A network that is never fine-tuned, standing in for every ERM job on one dataset."""

    dataset: str
    n_envs: int
    overrides: dict[str, Any]
    n_trials: int
    pairs: bool
    holdout_fraction: float = 0.2

    def settings(self) -> list[Args]:
        fraction = self.holdout_fraction
        return [
            train_args(
                self.dataset, "ERM", envs, trial, 0, self.overrides, holdout_fraction=fraction
            )
            for trial in range(self.n_trials)
            for envs in held_out_sets(self.n_envs, self.pairs)
        ]


class Order(msgspec.Struct):
    """What a worker is told. Queued tasks hold it, so fields may be added but never changed."""

    sweep: str
    data_dir: str | None
    source: str | Pretrained
    """The ERM job's folder in the sweep, or the network that takes its place."""
    search: Search
