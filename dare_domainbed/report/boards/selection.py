"""Filling cells: which record each rule selects in each trial, and what it scores."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from dare_domainbed.evaluation.metrics import Metric, Value
from dare_domainbed.garbage import uncollected
from dare_domainbed.notices import warn
from dare_domainbed.parallel import forked_map
from dare_domainbed.report.boards.board import (
    USES_TEST_INPUTS,
    Board,
    Cell,
    Line,
    Predict,
    Row,
    Rule,
    Scored,
    SplitKey,
    apart_from_the_average,
)
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.records import accuracy_key
from dare_domainbed.store.results import JobResult

NOT_HELD_OUT = "no run has that domain as its only test env"
Values = Mapping[SplitKey, Value]
_RECORDS_TO_FORK = 30_000  # The rules take half a second for so many.


def is_set_up_for(rule: Rule, entries: Sequence[Entry]) -> bool:
    """Say whether any job has recorded what the rule validates on."""
    for result in (result for entry in entries for result in entry.all_results()):
        parts = rule.validates_on(result, result.last)
        if parts and all(accuracy_key(*part) in result.last.accuracies for part in parts):
            return True
    return False


def validate(entries: list[Entry], rules: Sequence[Rule], by: Metric, predict: Predict) -> Values:
    """Give a metric of each split that the rules compare, such that the largest is the best."""
    wanted = [
        Scored(result, record, part)
        for entry in entries
        for result in entry.results.values()
        for record, rule in product(result.records, rules)
        for part in rule.validates_on(result, record)
    ]

    def ascending(value: float) -> float:
        # One of the rules takes -1 for a run that is absent.
        return -math.inf if math.isnan(value) else -2 - value if by.lower_is_better else value

    values = by.of_each(predict(wanted))
    return {key: one if isinstance(one, str) else ascending(one) for key, one in values.items()}


def _lines(result: JobResult) -> list[Line]:
    job = result.job
    # The rules count domains by their out splits, which a fork may skip for a test env.
    shared: Line = {accuracy_key(env, "out"): math.nan for env in range(result.last.n_envs)}
    shared["args"] = {"test_envs": job.test_envs, "hparams_seed": job.hparams_seed}
    return [{**shared, **one.accuracies, "step": one.step, "record": one} for one in result.records]


def _revalued(result: JobResult, lines: list[Line], rule: Rule, by: Values) -> list[Line] | str:
    """Put another metric in the place of each accuracy that the rule compares, or say why not."""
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
        return reasons[-1]
    if reasons:
        warn(
            f"--select_by compares only those steps of {result.job.algorithm} whose features are "
            "stored, and not every step as selection by accuracy does."
        )
    return kept


def _why_empty(entry: Entry, env: int, rule: Rule) -> str:
    held_out = [list(result.job.test_envs) for result in entry.all_results()]
    if [env] not in held_out + [failure.test_envs for failure in entry.failed]:
        return NOT_HELD_OUT
    if failure := next((one for one in entry.failed if env in one.test_envs), None):
        return f"its head could not be fitted ({failure.reason})"
    if any(env in result.job.test_envs for result in entry.unfinished):
        return "runs are unfinished; finish them, or pass --include_unfinished"
    if rule.key == "oracle":
        return "the records lack the accuracy on that domain's out split, which the oracle needs"
    return (
        "leave-one-out needs the two-env runs of the same draw and step; sweep without "
        "--single_test_envs, or list leave_one_out in the spec"
    )


class _Choice(NamedTuple):
    """Which job and step a rule selects in one trial, and among how many draws."""

    slot: tuple[int, int, frozenset[int]]
    step: int
    n_draws: int


Choices = dict[int, _Choice] | str  # By trial, or else why there are none.


def _choose(
    entry: Entry, lines_of: Mapping[int, list[Line]], env: int, rule: Rule, validation: Values
) -> Choices:
    by_trial: dict[int, list[Line]] = defaultdict(list)
    for result in entry.results.values():
        envs = result.job.test_envs
        if env in envs and (rule.uses_pairs or len(envs) == 1):
            lines = lines_of[id(result)]
            revalued = _revalued(result, lines, rule, validation) if validation else lines
            if isinstance(revalued, str):  # The best of the other draws would pass for the best.
                return revalued
            by_trial[result.job.trial_seed] += revalued
    choices = {}
    for trial, lines in sorted(by_trial.items()):
        if found := rule.select(lines, env):
            record = found[0]["record"]
            choices[trial] = _Choice(record.job.slot, record.step, found[1])
    return choices or _why_empty(entry, env, rule)


def _cell(entry: Entry, env: int, choices: Choices) -> Cell:
    if isinstance(choices, str):
        return Cell(why_empty=choices)
    selected = {}
    for trial, (slot, step, _) in choices.items():
        [record] = (one for one in entry.results[slot].records if one.step == step)
        selected[trial] = Scored(entry.results[slot], record, (env, "in"))
    accuracies = {trial: 100 * one.record.accuracy(*one.part) for trial, one in selected.items()}
    return Cell(Estimate.of(accuracies), [one.n_draws for one in choices.values()], selected)


@uncollected()
def select(
    entries: list[Entry], rules: list[Rule], columns: Mapping[str, list[str]], validation: Values
) -> list[Board]:
    """Give a board of accuracies for each rule and table. `columns` has each table's domains."""

    def by_rule_and_env(entry: Entry) -> list[list[Choices]]:
        lines_of = {id(result): _lines(result) for result in entry.results.values()}
        envs = range(len(columns[entry.table]))
        return [[_choose(entry, lines_of, env, rule, validation) for env in envs] for rule in rules]

    n_records = sum(len(one.records) for entry in entries for one in entry.results.values())
    forks = n_records >= _RECORDS_TO_FORK and not validation  # A worker's warnings would be lost.
    chosen = forked_map(by_rule_and_env, entries) if forks else map(by_rule_and_env, entries)
    boards = {
        (rule.key, table): Board(rule, apart_from_the_average(table, "dataset"), columns[table], [])
        for rule, table in product(rules, columns)
    }
    for entry, by_rule in zip(entries, chosen, strict=True):
        unranked = USES_TEST_INPUTS if entry.uses_test_inputs else ""
        for rule, by_env in zip(rules, by_rule, strict=True):
            cells = [_cell(entry, env, choices) for env, choices in enumerate(by_env)]
            boards[rule.key, entry.table].rows.append(Row(entry.label, cells, unranked, [entry]))
    return list(boards.values())


def _rescored(cell: Cell, values: Values) -> Cell:
    numbers = {}
    for trial, split in cell.selected.items():
        if isinstance(value := values[split.key], str) or math.isnan(value):
            # A mean over the other trials would pass for the cell's.
            reason = value if isinstance(value, str) else "the selected model gives NaN"
            return Cell(why_empty=reason)
        numbers[trial] = value
    return replace(cell, estimate=Estimate.of(numbers))


def rescore(boards: Sequence[Board], metric: Metric, predict: Predict) -> None:
    """Give each cell another metric of the same selected runs."""
    cells = (cell for board in boards for row in board.rows for cell in row.cells)
    values = metric.of_each(predict(one for cell in cells for one in cell.selected.values()))
    for board in boards:
        board.rows = [
            replace(row, cells=[_rescored(cell, values) for cell in row.cells])
            for row in board.rows
        ]
