"""Keeping heads that an earlier release fitted by other rules apart from today's."""

from collections.abc import Sequence

from dare_domainbed.experiments.settings import Settings
from dare_domainbed.store.legacy import may_lack_its_prior
from dare_domainbed.store.results import JobResult


def fitted_without_a_prior(row: Sequence[JobResult]) -> list[JobResult]:
    """Give those of a row's heads that knew no prior, if others of that row took one."""
    if not any("prior" in result.last.fit.choice for result in row):
        return []
    return [result for result in row if may_lack_its_prior(result.last, result.folder)]


def is_superseded(result: JobResult, settings: Settings) -> bool:
    """Say whether a head was fitted by rules that have since been corrected for its kind."""
    if not result.last.legacy.fitted_by_old_rules:
        return False
    return "revision" in settings or "dare_prior" in settings
