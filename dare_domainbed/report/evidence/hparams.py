"""The hparams that a row drew, and its validation accuracy against each."""

import math
from collections.abc import Sequence
from typing import Any

from dare_domainbed.experiments.differences import keys_that_matter
from dare_domainbed.experiments.settings import as_text, grouped
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.evidence.curves import VALIDATION, best_validation
from dare_domainbed.report.evidence.shown_rows import ShownTable, holding_out
from dare_domainbed.report.render.charts import Chart, ChartGroup, Series
from dare_domainbed.store.results import JobResult

_RATIO_FOR_A_LOG_SCALE = 10
NOTE = (
    "Each point is one job at its best step, coloured by the domain that it holds out. The other "
    "hparams differ between the points too. No test accuracy is shown here."
)


def drawn_keys(entry: Entry) -> list[str]:
    """Give the hparams that differ between a row's jobs with the same held-out domains."""
    keys = set()
    results = entry.results.values()
    for alike in grouped((result.job.test_envs, result) for result in results).values():
        keys.update(keys_that_matter([result.last.hparams for result in alike]))
    return sorted(keys)


def value_in(result: JobResult, key: str) -> Any:
    return (result.last.hparams or {}).get(key)


def are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _chart(key: str, jobs_by_domain: dict[str, list[JobResult]], best: dict[int, float]) -> Chart:
    """Give one hparam's chart. `best` has each job's validation accuracy, by the job's `id`."""
    values = []
    for results in jobs_by_domain.values():
        values += [value_in(result, key) for result in results]
    categories = []
    is_logarithmic = False
    if are_numbers(values):
        is_logarithmic = min(values) > 0 and max(values) >= _RATIO_FOR_A_LOG_SCALE * min(values)
    else:
        categories = sorted(set(map(as_text, values)))

    series: list[Series] = []
    for domain, results in jobs_by_domain.items():
        points = []
        for result in results:
            value = value_in(result, key)
            position = categories.index(as_text(value)) if categories else value
            points.append((position, best[id(result)]))
        series.append(Series(f"Held out: {domain}", points, style=len(series)))
    return Chart("", key, VALIDATION, series, categories=categories, is_logarithmic=is_logarithmic)


def hparam_charts(table: ShownTable) -> list[ChartGroup]:
    """Give a group for each row that drew any hparam, with a chart for each of those."""
    groups = []
    for name, entry in table.rows.items():
        results = list(entry.results.values())
        jobs_by_domain = {}
        for env, domain in table.domains.items():
            if holding_out(results, env):
                jobs_by_domain[domain] = holding_out(results, env)
        keys = drawn_keys(entry)
        if keys and jobs_by_domain:
            best = {id(result): best_validation(result) for result in results}
            groups.append(ChartGroup(name, [[_chart(key, jobs_by_domain, best) for key in keys]]))
    return groups
