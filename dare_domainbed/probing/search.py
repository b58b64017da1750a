"""Which heads a sweep has, and the folder of each."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import json_digest
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations
from dare_domainbed.store.job import Hparams, Job, plain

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


def _is_domainbeds_algorithm(name: str) -> bool:
    try:
        return name in declarations.builtin_algorithms()
    except UserError:  # Heads on a features file need no DomainBed.
        return False


def head_row(label: str, head: str, hparams: Hparams) -> HeadRow:
    """Make a row that fixes those of `hparams` which its head has."""
    registry.check_row_name(label)
    spec = registry.head_spec(head)
    own_hparams = spec.own(hparams)
    spec.build(own_hparams)  # It refuses values that no fit could take.
    if spec.revision and _is_domainbeds_algorithm(label):
        raise UserError(f"Your head {label} would pass for DomainBed's own {label}. Rename it.")
    fixed = {}
    for key, value in own_hparams.items():
        fixed[key] = "inf" if value == math.inf else value  # JSON has no infinity.
    return HeadRow(
        label=registry.ALIASES.get(label, label),
        head=registry.ALIASES.get(head, head),
        fixed=fixed,
        revision=spec.revision,
    )


def hparams_of(rows: Iterable[HeadRow]) -> set[str]:
    """Give the names of the hparams that any of these rows' heads has."""
    names: set[str] = set()
    for row in rows:
        names.update(registry.head_spec(row.head).space)
    return names


def head_rows(algorithms: Iterable[str], hparams: Hparams) -> list[HeadRow]:
    """Make a row for each of these heads, and refuse an hparam that none of them has."""
    rows = {}
    for name in algorithms:
        row = head_row(name, name, hparams)
        rows[row.label] = row
    valid = hparams_of(rows.values())
    unknown = hparams.keys() - valid
    if unknown:
        raise unknown_name(f"hparam of {', '.join(rows)}:", min(unknown), valid)
    return list(rows.values())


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
        """The `hparams_seed` of each backbone."""
        if isinstance(self.backbone_seeds, int):
            return range(self.backbone_seeds)
        return self.backbone_seeds

    def draws_on(self, backbone_seed: int) -> list[int]:
        """Give the draws of heads that one backbone gets, alike for every trial and held-out set.

        A backbone gets the draw of its own number. The other draws are dealt out in turn.
        """
        seeds = self.seeds
        if backbone_seed not in seeds:
            return []
        dealt = range(seeds.index(backbone_seed), self.n_hparams, len(seeds))
        draws = [draw for draw in dealt if draw not in seeds]
        if backbone_seed < self.n_hparams:
            draws.append(backbone_seed)
        return sorted(draws)

    def folders(
        self, sweep: Path, job: Job, fine_tuned: bool, *folder_keys: str
    ) -> list[dict[int, str]]:
        """Give each row's folders by draw, for the heads that `job` gives a backbone and splits."""
        draws = self.draws_on(job.hparams_seed)
        of_rows = []
        for row in self.rows:
            by_draw = {}
            for draw in draws:
                if draw < row.n_hparams:
                    by_draw[draw] = self._folder(sweep, job, fine_tuned, folder_keys, row, draw)
            of_rows.append(by_draw)
        return of_rows

    def _folder(
        self,
        sweep: Path,
        job: Job,
        fine_tuned: bool,
        folder_keys: Sequence[str],
        row: HeadRow,
        draw: int,
    ) -> str:
        """Name one head's folder. Stored sweeps rely on this hash."""
        fixed = {key: plain(value) for key, value in row.fixed.items()}

        def name_with(n_backbones: int) -> str:
            backbone = [job.name, fine_tuned, n_backbones, self.augmented_passes, *folder_keys]
            head = [row.label, row.head + row.revision, fixed, draw]
            return json_digest(backbone + head)

        # A name hashes the number of backbones, but a head on its own draw's does not depend on it.
        if self.n_hparams <= len(self.seeds):
            for count in self.earlier_counts:
                name = name_with(count)
                if (sweep / name).exists():
                    return name
        return name_with(len(self.seeds))
