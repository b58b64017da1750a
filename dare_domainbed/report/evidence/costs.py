"""What each row cost, going by the time that its jobs recorded for their steps."""

from collections.abc import Collection, Sequence

from dare_domainbed.experiments.backbones import Backbones
from dare_domainbed.report.evidence.logged import logged_by, training_seconds
from dare_domainbed.report.evidence.shown_rows import ShownTable
from dare_domainbed.report.render.document import ReportTable
from dare_domainbed.store.results import JobResult

_SECONDS_IN_AN_HOUR = 3600
_WHAT_COUNTS = (
    "The hours are those of the training steps of all of a row's jobs, with their waits for data, "
    "added up as if the jobs ran one after another. They leave out evaluation, start-up, the "
    "queue, and work that was lost to a restart or set aside."
)
_OF_HEADS = (
    "A head on stored features records no time. Its last column has the hours of the networks that "
    "it was fitted on, which are among those of their own row."
)


class _JobHours:
    """Gives jobs' hours, and reads each job once."""

    def __init__(self) -> None:
        self._seconds: dict[int, float | None] = {}

    def _seconds_of(self, result: JobResult) -> float | None:
        if id(result) not in self._seconds:
            self._seconds[id(result)] = training_seconds(result.records, logged_by(result))
        return self._seconds[id(result)]

    def hours(self, results: Collection[JobResult]) -> str:
        """Give the jobs' hours as text, and say so if some recorded none."""
        known = [seconds for seconds in map(self._seconds_of, results) if seconds is not None]
        if not known:
            return "not recorded"
        hours = sum(known) / _SECONDS_IN_AN_HOUR
        text = f"{hours:,.1f}" if hours >= 1 else f"{hours:.2g}"
        if len(known) < len(results):
            return f"{text} ({len(known):,} of the jobs)"
        return text


def _hours_of_backbones(
    heads: Collection[JobResult], backbones: Backbones, clock: _JobHours
) -> str:
    """Give the hours of the jobs under these heads, or nothing unless each head's is known."""
    under = {}
    for head in heads:
        backbone = backbones.of(head)
        if not backbone:
            return ""
        under[id(backbone)] = backbone
    return clock.hours(under.values())


def cost_table(tables: Sequence[ShownTable], backbones: Backbones) -> ReportTable:
    """Give the jobs and hours of each row on each dataset."""
    clock = _JobHours()
    rows: list[list[str]] = []
    breaks = []
    for table in tables:
        breaks.append(len(rows))
        for name, entry in table.rows.items():
            results = entry.results.values()
            own = clock.hours(results)
            under = _hours_of_backbones(results, backbones, clock)
            rows.append([table.dataset, name, f"{len(results):,}", own, under])
    headers = ["Dataset", "Algorithm", "Jobs", "Hours", "Hours of its backbones"]
    if any(row[-1] for row in rows):
        return ReportTable("Cost", headers, rows, [_WHAT_COUNTS, _OF_HEADS], breaks[1:])
    return ReportTable("Cost", headers[:-1], [row[:-1] for row in rows], [_WHAT_COUNTS], breaks[1:])
