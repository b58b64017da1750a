"""Which heads a sweep has, and the folder of each."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import json_digest
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations
from dare_domainbed.store import launches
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


def head_row(label: str, head: str, hparams: Hparams) -> HeadRow:
    """Make a row that fixes those of `hparams` which its head has."""
    registry.check_row_name(label)
    spec = registry.head_spec(head)
    spec.build(fixed := spec.own(hparams))
    fixed = {key: "inf" if value == float("inf") else value for key, value in fixed.items()}
    builtin = []
    with suppress(UserError):  # A features file needs no DomainBed.
        builtin = declarations.builtin_algorithms() if spec.revision else []
    if label in builtin:
        raise UserError(f"Your head {label} would pass for DomainBed's own {label}. Rename it.")
    label, head = (registry.ALIASES.get(name, name) for name in (label, head))
    return HeadRow(label, head, fixed, spec.revision)


def head_rows(algorithms: Iterable[str], hparams: Hparams) -> list[HeadRow]:
    rows = {row.label: row for row in (head_row(name, name, hparams) for name in algorithms)}
    valid = {key for row in rows.values() for key in registry.head_spec(row.head).space}
    for key in sorted(hparams.keys() - valid):
        raise unknown_name(f"hparam of {', '.join(rows)}:", key, valid)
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
        given = self.backbone_seeds
        return range(given) if isinstance(given, int) else given

    def record_revisions(self, sweep: Path) -> None:
        """Refuse if a head's code is no longer that which its row was named for."""
        for row in self.rows:
            if row.revision != registry.head_spec(row.head).revision:
                raise UserError(
                    f"The head {row.head} has changed since the launch. Launch again. If it reads "
                    "a constant that differs between machines, register it with a version."
                )
            launches.record_revision(sweep, row.head, row.revision)

    def draws_on(self, backbone_seed: int) -> list[int]:
        """Deal the draws out over the backbones, alike for every trial and held-out set."""
        seeds = self.seeds
        if backbone_seed not in seeds:
            return []
        dealt = range(seeds.index(backbone_seed), self.n_hparams, len(seeds))
        own = [backbone_seed] if backbone_seed < self.n_hparams else []
        return sorted([*own, *(draw for draw in dealt if draw not in seeds)])

    def folders(
        self, sweep: Path, job: Job, fine_tuned: bool, *folder_keys: str
    ) -> list[dict[int, str]]:
        """Give each row's folders by draw, for the heads that `job` gives a backbone and splits."""
        count, draws = len(self.seeds), self.draws_on(job.hparams_seed)
        # A name hashes the number of backbones, but a head on its own draw's does not depend on it.
        earlier = self.earlier_counts if self.n_hparams <= count else []

        def folder(row: HeadRow, draw: int) -> str:
            fixed = {key: plain(value) for key, value in row.fixed.items()}
            rest = (
                self.augmented_passes,
                *folder_keys,
                row.label,
                row.head + row.revision,
                fixed,
                draw,
            )
            *old, new = (json_digest([job.name, fine_tuned, n, *rest]) for n in (*earlier, count))
            return next((name for name in old if (sweep / name).exists()), new)

        return [
            {draw: folder(row, draw) for draw in draws if draw < row.n_hparams} for row in self.rows
        ]
