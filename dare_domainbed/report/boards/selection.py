"""Filling cells: which record each rule selects in each trial, and what it scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from dare_domainbed.experiments.settings import fixed_for
from dare_domainbed.notices import warn
from dare_domainbed.report.boards.board import (
    Board,
    Cell,
    Choice,
    Line,
    Measure,
    Row,
    Rule,
    Scored,
    apart_from_the_average,
)
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.records import Part, accuracy_key
from dare_domainbed.store.results import JobResult

# What a split validates at, or why it has no value: by the `id` of its record, and its part.
Validation = Mapping[tuple[int, Part], float | str]


class _Empty(Exception):
    """A cell can have no number. The message says why."""


def is_set_up_for(rule: Rule, results: Iterable[JobResult]) -> bool:
    """Say whether any job has recorded what the rule validates on."""
    for result in results:
        parts = rule.validates_on(result, result.last)
        if parts and all(accuracy_key(*part) in result.last.accuracies for part in parts):
            return True
    return False


def validate(entries: Iterable[Entry], rules: Sequence[Rule], by: Measure) -> Validation | None:
    if not by.compute:
        return None
    wanted = [
        Scored(result, record, part)
        for entry in entries
        for result in entry.results.values()
        for record, rule in product(result.records, rules)
        for part in rule.validates_on(result, record)
    ]

    def ascending(value: float) -> float:
        # The rules take the largest, and one of them takes -1 for a run that is missing.
        return -math.inf if math.isnan(value) else -2 - value if by.lower_is_better else value

    return {
        (id(one.record), one.part): value if isinstance(value, str) else ascending(value)
        for one, value in zip(wanted, by.compute(wanted), strict=True)
    }


def _lines(result: JobResult) -> list[Line]:
    job = result.job
    # The rules count domains by their out splits, which a fork may skip for a test env.
    shared: Line = {accuracy_key(env, "out"): math.nan for env in range(result.last.n_envs)}
    shared["args"] = {"test_envs": job.test_envs, "hparams_seed": job.hparams_seed}
    return [{**shared, **one.accuracies, "step": one.step, "record": one} for one in result.records]


def _revalued(result: JobResult, lines: list[Line], rule: Rule, by: Validation) -> list[Line]:
    """Put another metric in the place of each accuracy that the rule validates on."""
    kept, reasons, compared = [], [], False
    for line in lines:
        parts = rule.validates_on(result, line["record"])
        values = {accuracy_key(*part): by[id(line["record"]), part] for part in parts}
        if lacks := [value for value in values.values() if isinstance(value, str)]:
            reasons += lacks
        else:
            kept.append({**line, **values})
            compared = compared or bool(parts)
    if reasons and not compared:
        raise _Empty(reasons[-1])
    if reasons:
        warn(
            f"--select_by compares only those steps of {result.job.algorithm} whose features are "
            "stored, and not every step as selection by accuracy does."
        )
    return kept


def _why_empty(entry: Entry, env: int, rule: Rule) -> str:
    if failure := next((one for one in entry.failed if env in one.test_envs), None):
        return f"its head could not be fitted ({failure.reason})"
    if any(env in result.job.test_envs for result in entry.unfinished):
        return "runs are unfinished; finish them, or pass --include_unfinished"
    if not any(test_envs == {env} for _, _, test_envs in entry.results):
        return "no run holds out that domain alone; launch one with it as the only test env"
    if rule.key == "oracle":
        return "the records lack the accuracy on that domain's out split, which the oracle needs"
    return (
        "leave-one-out needs the two-env runs of the same draw and step; sweep without "
        "--single_test_envs, or list leave_one_out in the spec"
    )


def _cell(
    entry: Entry,
    jobs: Sequence[tuple[JobResult, list[Line]]],
    env: int,
    rule: Rule,
    validation: Validation | None,
) -> Cell:
    by_trial: dict[int, list[Line]] = defaultdict(list)
    for result, lines in jobs:
        envs = result.job.test_envs
        if env in envs and (rule.uses_pairs or len(envs) == 1):
            try:
                revalued = _revalued(result, lines, rule, validation) if validation else lines
            except _Empty as reason:  # The best of the other draws would pass for the best of all.
                return Cell(Estimate(), why_empty=str(reason))
            by_trial[result.job.trial_seed] += revalued
    choices = {}
    for trial, lines in sorted(by_trial.items()):
        if selected := rule.select(lines, env):
            record, n_draws = selected[0]["record"], selected[1]
            choices[trial] = Choice(entry.results[record.job.slot], record, n_draws)
    accuracies = {trial: 100 * one.record.accuracy(env, "in") for trial, one in choices.items()}
    return Cell(Estimate.of(accuracies), choices, "" if choices else _why_empty(entry, env, rule))


def _row(entry: Entry, cells: list[Cell]) -> Row:
    average = Estimate.average([cell.estimate for cell in cells])
    unranked = "uses test inputs" if entry.uses_test_inputs else ""
    draws = [choice.n_draws for cell in cells for choice in cell.choices.values()]
    fixed = fixed_for(entry.settings, entry.shown)
    return Row(entry.label, entry.algorithm, cells, average, unranked, draws, fixed, [entry])


def dataset_boards(
    rules: Sequence[Rule],
    dataset: str,
    envs: Sequence[str],
    entries: Sequence[Entry],
    validation: Validation | None,
) -> list[Board]:
    """Give a board of accuracies for each rule."""
    boards = [Board(rule, apart_from_the_average(dataset, "dataset"), envs, []) for rule in rules]
    for entry in entries:
        jobs = [(result, _lines(result)) for result in entry.results.values()]
        for board in boards:
            cells = [_cell(entry, jobs, env, board.rule, validation) for env in range(len(envs))]
            board.rows.append(_row(entry, cells))
    return boards


def _measured(cell: Cell, values: Mapping[int, float | str]) -> Cell:
    numbers = {}
    for trial, value in values.items():
        if isinstance(value, str) or math.isnan(value):
            # A mean over the other trials would pass for the cell's.
            reason = value if isinstance(value, str) else "the selected model gives NaN"
            return Cell(Estimate(), why_empty=reason)
        numbers[trial] = value
    return replace(cell, estimate=Estimate.of(numbers))


def remeasure(boards: Sequence[Board], measure: Measure) -> None:
    """Give each cell another metric of the same selected runs."""
    if not measure.compute:
        return
    cells = [place for board in boards for row in board.rows for place in enumerate(row.cells)]
    wanted = [choice.tested_on(env) for env, cell in cells for choice in cell.choices.values()]
    values = iter(measure.compute(wanted))
    for board in boards:
        for at, row in enumerate(board.rows):
            again = [_measured(one, {t: next(values) for t in one.choices}) for one in row.cells]
            board.rows[at] = _row(row.entries[0], again)
