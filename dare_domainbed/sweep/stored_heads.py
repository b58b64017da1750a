"""The heads that a spec asks for, and which of the stored ones a launch must fit again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dare_domainbed.cluster.ledger import Ledger, Stage
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.probing.legacy import lacks_its_prior
from dare_domainbed.probing.refitting import RecipeCheck
from dare_domainbed.probing.request import Request
from dare_domainbed.probing.search import HeadRow
from dare_domainbed.store import head_folders
from dare_domainbed.store.job import Job


@dataclass(frozen=True)
class RowOnJob:
    """The folders of one row's draws, for one trial and held-out set."""

    row: HeadRow
    job: Job
    folders: list[str]


@dataclass(frozen=True)
class PlannedHeads:
    """The heads of one request."""

    request: Request
    rows: list[RowOnJob]
    training: Stage | None
    """The stage that trains their backbone, if one does."""

    @classmethod
    def named(
        cls,
        request: Request,
        jobs: Sequence[Job],
        fine_tuned: bool,
        folder_keys: Sequence[str],
        training: Stage | None = None,
    ) -> "PlannedHeads":
        """Name the heads' folders as the worker will. Their backbone need not exist yet."""
        search = request.search
        rows = []
        for job in jobs:
            names = search.folders(Path(request.sweep), job, fine_tuned, *folder_keys)
            for row, by_draw in zip(search.rows, names, strict=True):
                rows.append(RowOnJob(row, job, list(by_draw.values())))
        return cls(request, rows, training)

    def folders(self) -> list[str]:
        """Give the name of each head's folder."""
        names = []
        for row in self.rows:
            names += row.folders
        return names


def _lacking_a_prior(heads: PlannedHeads) -> list[Path]:
    """Give those of the heads that were stored before DARE had a prior, and need one."""

    @cache
    def source() -> FeatureSource:
        return heads.request.open()[0]

    folders = [Path(heads.request.sweep, name) for name in heads.folders()]
    try:
        return [folder for folder in folders if lacks_its_prior(folder, source)]
    except UserError:  # The backbone or the data is missing, which the launch deals with.
        return []


def retire_those_lacking_a_prior(planned: Sequence[PlannedHeads]) -> None:
    """Set such heads aside, so that they count as missing."""
    folders = []
    for heads in planned:
        folders += _lacking_a_prior(heads)
    head_folders.retire(folders)


def heads_to_refit(planned: Sequence[PlannedHeads], ledger: Ledger) -> list[Path]:
    """Give the stored heads that would share a row with heads of a newer recipe."""
    check = RecipeCheck()
    for heads in planned:
        # Heads on a backbone that is trained again are fitted again with it.
        stands = heads.training is None or ledger.is_finished(heads.training)
        for on_job in heads.rows:
            for name in on_job.folders:
                check.add(heads.request, on_job.job, on_job.row, ledger.sweep / name, stands=stands)
    return check.heads_to_refit()
