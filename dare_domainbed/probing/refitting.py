"""Keeping each row to one recipe.

A row whose heads are all there stays as it is, whichever recipe fitted it. If it needs further
heads, those of an earlier recipe are set aside, and the row is fitted whole. Only if a
backbone is gone do they stay, and the leaderboard then shows a row for each recipe.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.errors import UserError
from dare_domainbed.heads.recipes import FIRST_RECIPE, recipe_of
from dare_domainbed.notices import warn
from dare_domainbed.probing.legacy import was_fitted_unscaled
from dare_domainbed.probing.request import OnJob, Request
from dare_domainbed.probing.search import HeadRow
from dare_domainbed.store.checkpoint_files import files_of
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import JobResult, read_finished


class _RowKey(NamedTuple):
    """What tells one row from another, over all datasets."""

    label: str
    algorithm: str
    network: str
    weights: str


def is_of_an_earlier_recipe(head: JobResult) -> bool:
    """Say whether a stored head would be fitted in another way today."""
    source = head.last.source
    if source is None or source.head is None:
        return False
    today = recipe_of(source.head, head.job.overrides)
    return head.last.fit.recipe != today or was_fitted_unscaled(head.last)


def _has_its_backbone(request: Request) -> bool:
    """Say whether the request's weights are still there. People delete them to save room."""
    if not isinstance(request.source, OnJob):
        return True
    job = read_finished(Path(request.source.folder))
    if job is None or not (job.folder / CHECKPOINT).is_file():
        return False
    try:
        files_of(job, request.source.weights)
    except UserError:
        return False
    return True


class RecipeCheck:
    """Gathers the heads that a command asks for, and finds those that it must fit again."""

    def __init__(self) -> None:
        self._earlier: dict[_RowKey, dict[Path, Request]] = defaultdict(dict)
        self._with_newer_heads: set[_RowKey] = set()

    def add(self, request: Request, job: Job, row: HeadRow, folder: Path, *, stands: bool) -> None:
        """Add one head. If it is missing, or no longer `stands`, it is fitted in any case."""
        weights = request.source.weights if isinstance(request.source, OnJob) else ""
        network = str(job.overrides.get("timm_backbone", ""))
        key = _RowKey(row.label, job.algorithm, network, weights)
        head = read_finished(folder) if stands else None
        if head and is_of_an_earlier_recipe(head):
            self._earlier[key][folder] = request
        elif head is None or head.last.fit.recipe != FIRST_RECIPE:
            self._with_newer_heads.add(key)

    def heads_to_refit(self) -> list[Path]:
        """Give the heads of an earlier recipe in the rows that have, or will have, newer ones."""
        to_refit: list[Path] = []
        for row, requests in self._earlier.items():
            if row not in self._with_newer_heads:
                continue
            if all(_has_its_backbone(request) for request in requests.values()):
                to_refit += requests.keys()
            else:
                warn(
                    f"{row.label} has {len(requests):,} head(s) of an earlier recipe, which stay, "
                    "since some of their checkpoints are gone. Newer heads get a row of their own. "
                    "For one row, restore the checkpoints and run this command again."
                )
        return to_refit
