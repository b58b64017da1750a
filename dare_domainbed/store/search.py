"""Which heads a sweep has, and the folder of each.

Queued tasks hold these structs as JSON, so fields may be added but never changed.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.files import json_digest
from dare_domainbed.store.job import Hparams, Job, held_out_sets, plain
from dare_domainbed.store.results import JobResult

MAX_DRAWS = 10_000
MAX_AUGMENTED_PASSES = 100


class HeadRow(msgspec.Struct):
    """One row of the leaderboard: a head, with the hparams that are not left to the draws."""

    label: str
    head: str
    fixed: Hparams = {}
    revision: str = ""
    n_hparams: int = MAX_DRAWS
    """Its own limit on the draws."""


class Search(msgspec.Struct):
    """The heads to fit on every backbone of a sweep."""

    rows: list[HeadRow]
    n_hparams: int = 20
    backbone_seeds: list[int] | int = 1
    """The draws of the backbones. A count stands for those from 0, and keeps a task short."""
    augmented_passes: int = 0
    keep_features: bool = True
    earlier_counts: list[int] = []
    """Other numbers of backbones that this sweep has had, also with one draw for each."""

    @property
    def seeds(self) -> Sequence[int]:
        given = self.backbone_seeds
        return range(given) if isinstance(given, int) else given

    def draws_on(self, backbone_seed: int) -> list[int]:
        """Deal the draws out over the backbones, alike for every trial and held-out set."""
        seeds = self.seeds
        if backbone_seed not in seeds:
            return []
        dealt = range(seeds.index(backbone_seed), self.n_hparams, len(seeds))
        own = [backbone_seed] if backbone_seed < self.n_hparams else []
        return sorted([*own, *(draw for draw in dealt if draw not in seeds)])

    def folders(
        self, sweep: Path, job: Job, fine_tuned: bool, *variant: str
    ) -> list[dict[int, str]]:
        """Give each row's folders by draw, for the heads that `job` gives a backbone and splits."""
        count, draws = len(self.seeds), self.draws_on(job.hparams_seed)
        # A name hashes the number of backbones, but a head on its own draw's does not depend on it.
        earlier = self.earlier_counts if self.n_hparams <= count else []

        def folder(row: HeadRow, draw: int) -> str:
            fixed = {key: plain(value) for key, value in row.fixed.items()}
            rest = self.augmented_passes, *variant, row.label, row.head + row.revision, fixed, draw
            *old, new = (json_digest([job.name, fine_tuned, n, *rest]) for n in (*earlier, count))
            return next((name for name in old if (sweep / name).exists()), new)

        return [
            {draw: folder(row, draw) for draw in draws if draw < row.n_hparams} for row in self.rows
        ]


def one_draw_each(results: Iterable[JobResult]) -> set[int]:
    """Give the numbers of backbones under which each of these heads had one to itself."""
    counts = {
        (one.last.source.backbone_draws, one.job.hparams_seed) for one in results if one.last.source
    }
    shared = {count for count, draw in counts if draw >= (count or 0)}
    return {count for count, _ in counts if count and count not in shared}


class Grid(msgspec.Struct):
    """The trials and held-out sets that one source serves, since it has seen no domain."""

    dataset: str
    n_envs: int
    overrides: Hparams
    n_trials: int
    pairs: bool
    holdout_fraction: float = DEFAULT_HOLDOUT
    test_envs: list[int] = []
    """By default, all."""
    file: str = ""
    """The features, if they come from no network."""
    columns: Columns = Columns()
    network: str = ""
    """The backbone with an absolute path. Stored heads may be named after a relative one."""

    def jobs(self) -> list[Job]:
        # Nothing trains these. The names of stored heads hash them as ERM's.
        settings = {"overrides": self.overrides, "holdout_fraction": self.holdout_fraction}
        return [
            Job.swept(self.dataset, "ERM", envs, trial, 0, **settings)
            for trial in range(self.n_trials)
            for envs in held_out_sets(self.n_envs, self.pairs, self.test_envs)
        ]


class HeadsStage(msgspec.Struct):
    """What a worker is told, once a backbone is ready for its heads."""

    sweep: str
    data_dir: str | None
    source: str | Grid
    """A finished job's folder in the sweep, or the grid of a pretrained network or a file."""
    search: Search
    weights: list[str] = msgspec.field(default_factory=lambda: ["last"])
    """Which of the job's weights get heads."""
