"""Learning curves: each row's accuracies and loss at each step, for the draws that it selects."""

from collections.abc import Sequence

import numpy as np

from dare_domainbed.experiments.settings import grouped
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.evidence.logged import logged_by
from dare_domainbed.report.evidence.shown_rows import ShownTable, holding_out
from dare_domainbed.report.render.charts import Chart, ChartGroup, Series
from dare_domainbed.report.render.plot import styles
from dare_domainbed.store.checkpoint_files import validation_accuracy
from dare_domainbed.store.results import JobResult

VALIDATION = "Validation accuracy (%)"
_TEST = "Test accuracy (%)"
_LOSS = "Training loss"
_MOST_ROWS_IN_A_CHART = 6  # More lines than this cannot be told apart.
NOTE = (
    "In each trial, a curve follows the draw with the best validation accuracy on the training "
    "domains. It is the mean over the trials. A head that is fitted once has no curve."
)

Curve = dict[int, float]  # By step.


def best_validation(result: JobResult) -> float:
    """Give a job's validation accuracy at its best step, in percent."""
    return 100 * max(map(validation_accuracy, result.records))


def _selected_draws(entry: Entry, env: int) -> list[JobResult]:
    """Give each trial's best job. Unfinished jobs serve only where none has finished."""
    results = holding_out(list(entry.results.values()), env) or holding_out(entry.unfinished, env)

    def rank(result: JobResult) -> tuple[float, str]:
        # Of equals, DomainBed takes the draw whose number comes last as text.
        return max(map(validation_accuracy, result.records)), str(result.job.hparams_seed)

    by_trial = grouped((result.job.trial_seed, result) for result in results)
    return [max(draws, key=rank) for draws in by_trial.values()]


def _curves_of_job(result: JobResult, env: int) -> dict[str, Curve]:
    curves: dict[str, Curve] = {VALIDATION: {}, _TEST: {}, _LOSS: {}}
    for record, logged in zip(result.records, logged_by(result), strict=True):
        step = result.backbone_step(record.step)
        curves[VALIDATION][step] = 100 * validation_accuracy(record)
        curves[_TEST][step] = 100 * record.accuracy(env, "in")
        if "loss" in logged:
            curves[_LOSS][step] = logged["loss"]
    return curves


def _mean(curves: Sequence[Curve]) -> list[tuple[float, float]]:
    """Give the mean at each step that all the curves have."""
    if not curves:
        return []
    points = []
    for step in sorted(set.intersection(*map(set, curves))):
        points.append((float(step), float(np.mean([curve[step] for curve in curves]))))
    return points


def _group(table: ShownTable, names: Sequence[str], envs: Sequence[int]) -> ChartGroup:
    """Give some rows' charts: a line of them for each measure, with one for each domain."""
    curves = {}
    for name in names:
        for env in envs:
            results = _selected_draws(table.rows[name], env)
            curves[name, env] = [_curves_of_job(result, env) for result in results]

    style_of = styles(entry.label for entry in table.rows.values())
    lines = []
    for measure in (VALIDATION, _TEST, _LOSS):
        charts = []
        has_points = False
        for env in envs:
            series = []
            for name in names:
                points = _mean([of_trial[measure] for of_trial in curves[name, env]])
                series.append(Series(name, points, style_of[table.rows[name].label]))
                has_points = has_points or bool(points)
            title = f"Held out: {table.domains[env]}"
            charts.append(Chart(title, "Step", measure, series, is_curve=True))
        if has_points:
            lines.append(charts)
    return ChartGroup(table.dataset, lines)


def has_curve(entry: Entry) -> bool:
    return any(len(result.records) > 1 for result in entry.all_results())


def learning_curves(table: ShownTable) -> list[ChartGroup]:
    """Give the charts of a table's rows that have curves, a few rows at a time."""
    names = [name for name, entry in table.rows.items() if has_curve(entry)]
    envs = []
    for env in table.domains:
        if any(holding_out(table.rows[name].all_results(), env) for name in names):
            envs.append(env)
    if not envs:
        return []
    groups = []
    for start in range(0, len(names), _MOST_ROWS_IN_A_CHART):
        groups.append(_group(table, names[start : start + _MOST_ROWS_IN_A_CHART], envs))
    return groups
