"""Which heads a sweep has, and the folder of each.

Queued tasks hold these structs as JSON, so fields may be added but never changed.
"""

import msgspec

from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.files import json_digest
from dare_domainbed.store.job import Hparams, Job, held_out_sets, plain

MAX_DRAWS = 10_000
MAX_AUGMENTED_PASSES = 100


class HeadRow(msgspec.Struct):
    """One row of the leaderboard: a head, with the hparams that are not left to the draws."""

    label: str
    head: str
    fixed: Hparams = {}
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

    def folders(self, job: Job, fine_tuned: bool, *variant: str) -> list[dict[int, str]]:
        """Give each row's folders by draw, for the heads that `job` gives a backbone and splits."""
        draws = self.draws_on(job.hparams_seed)
        backbone = [job.name, fine_tuned, len(self.backbone_seeds), self.augmented_passes, *variant]
        named = []
        for row in self.rows:
            fixed = {key: plain(value) for key, value in row.fixed.items()}
            head = [row.label, row.head + row.revision, fixed]
            named.append({draw: json_digest([*backbone, *head, draw]) for draw in draws})
        return named


class Grid(msgspec.Struct):
    """The trials and held-out sets that one source serves, since it has seen no domain."""

    dataset: str
    n_envs: int
    overrides: Hparams
    n_trials: int
    pairs: bool
    holdout_fraction: float = DEFAULT_HOLDOUT

    def jobs(self) -> list[Job]:
        # Nothing trains these. The names of stored heads hash them as ERM's.
        settings = {"overrides": self.overrides, "holdout_fraction": self.holdout_fraction}
        return [
            Job.swept(self.dataset, "ERM", envs, trial, 0, **settings)
            for trial in range(self.n_trials)
            for envs in held_out_sets(self.n_envs, self.pairs)
        ]


class HeadsStage(msgspec.Struct):
    """What a worker is told, once a backbone is ready for its heads."""

    sweep: str
    data_dir: str | None
    source: str | Grid
    """A finished job's folder in the sweep, or the grid of a pretrained network."""
    search: Search
