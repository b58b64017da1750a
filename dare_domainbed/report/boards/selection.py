"""Filling cells: which record each rule selects in each trial, and what it scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dare_domainbed.evaluation.metrics import ACCURACY, Metric, MetricValue
from dare_domainbed.garbage import uncollected
from dare_domainbed.notices import warn
from dare_domainbed.parallel import forked_map
from dare_domainbed.report.boards.board import (
    USES_TEST_INPUTS,
    Board,
    Cell,
    Predict,
    Row,
    Rule,
    Scored,
    SplitKey,
    StockRecord,
    apart_from_the_average,
)
from dare_domainbed.report.boards.rows import Entry, Slot
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.records import accuracy_key
from dare_domainbed.store.results import JobResult

NOT_HELD_OUT = "no run has that domain as its only test env"
SplitValues = Mapping[SplitKey, MetricValue]
_RECORDS_TO_FORK = 30_000  # The rules take half a second for so many.


class _Choice(NamedTuple):
    """Which job and step a rule selects in one trial, and among how many draws."""

    slot: Slot
    step: int
    n_draws: int


Choices = dict[int, _Choice] | str  # By trial, or else why there are none.


def is_set_up_for(rule: Rule, entries: Sequence[Entry]) -> bool:
    """Say whether any job has recorded what the rule validates on."""
    for entry in entries:
        for result in entry.all_results():
            parts = rule.validates_on(result.last, True)
            if parts and all(accuracy_key(*part) in result.last.accuracies for part in parts):
                return True
    return False


def _as_validation_accuracy(value: float, metric: Metric) -> float:
    """Turn a metric's value into a number of which the largest is the best."""
    if math.isnan(value):
        return -math.inf
    if metric.lower_is_better:
        return -2 - value  # Never -1, which one of the rules takes for a run that is absent.
    return value


def _stock_records(entry: Entry, result: JobResult) -> list[StockRecord]:
    """Give a job's candidates as DomainBed's rules read them. Each has ours under `record`."""
    job = result.job
    # The rules count domains by their out splits, which a fork may skip for a test env.
    shared: StockRecord = {accuracy_key(env, "out"): math.nan for env in range(result.last.n_envs)}
    shared["args"] = {"test_envs": job.test_envs, "hparams_seed": job.hparams_seed}
    records = []
    for record in entry.candidates(result):
        # Leave-one-out pairs jobs by step. So a job's one candidate stands at its last step, as
        # a head's record does.
        step = result.last.step if entry.step else record.step
        records.append({**shared, **record.accuracies, "step": step, "record": record})
    return records


def _with_other_metric(
    records: list[StockRecord], rule: Rule, values: SplitValues
) -> list[StockRecord] | str:
    """Put another metric in the place of each accuracy that the rule compares, or say why not."""
    kept = []
    reasons: list[str] = []
    any_compared = False
    for stock_record in records:
        record = stock_record["record"]
        replacements = {}
        for part in rule.validates_on(record, stock_record is records[-1]):
            replacements[accuracy_key(*part)] = values[id(record), part]
        lacking = [value for value in replacements.values() if isinstance(value, str)]
        if lacking:
            reasons += lacking
        else:
            kept.append({**stock_record, **replacements})
            any_compared = any_compared or bool(replacements)
    if reasons and not any_compared:
        return reasons[-1]
    if reasons:
        warn(
            f"--select_by compares only those steps of {record.job.algorithm} whose features are "
            "stored, and not every step as selection by accuracy does."
        )
    return kept


def _why_empty(entry: Entry, env: int, rule: Rule) -> str:
    """Say why a rule selects nothing for one held-out domain, as the end of a sentence."""
    held_out = [list(result.job.test_envs) for result in entry.all_results()]
    held_out += [failure.test_envs for failure in entry.failed]
    if [env] not in held_out:
        return NOT_HELD_OUT
    for failure in entry.failed:
        if env in failure.test_envs:
            return f"its head could not be fitted ({failure.reason})"
    if any(env in result.job.test_envs for result in entry.unfinished):
        return "runs are unfinished; finish them, or pass --include_unfinished"
    if rule.key == "oracle":
        return "the records lack the accuracy on that domain's out split, which the oracle needs"
    return (
        "leave-one-out needs the two-env runs of the same draw and step; sweep without "
        "--single_test_envs, or list leave_one_out in the spec"
    )


def _choose(
    entry: Entry,
    records_by_slot: Mapping[Slot, list[StockRecord]],
    env: int,
    rule: Rule,
    validation: SplitValues,
) -> Choices:
    """Apply a rule to each trial of one cell. Any `validation` takes the accuracies' place."""
    by_trial: dict[int, list[StockRecord]] = defaultdict(list)
    for (trial, _, test_envs), records in records_by_slot.items():
        if env not in test_envs or (len(test_envs) > 1 and not rule.uses_pairs):
            continue
        compared = _with_other_metric(records, rule, validation) if validation else records
        if isinstance(compared, str):  # The best of the other draws would pass for the best.
            return compared
        by_trial[trial] += compared

    choices = {}
    for trial in sorted(by_trial):
        found = rule.select(by_trial[trial], env)
        if found:
            chosen, n_draws = found
            choices[trial] = _Choice(chosen["record"].job.slot, chosen["record"].step, n_draws)
    return choices or _why_empty(entry, env, rule)


def _cell(entry: Entry, env: int, choices: Choices) -> Cell:
    """Give the cell of the chosen records' accuracies on the held-out domain."""
    if isinstance(choices, str):
        return Cell(why_empty=choices)
    selected = {}
    for trial, choice in choices.items():
        result = entry.results[choice.slot]
        record = next(record for record in result.records if record.step == choice.step)
        selected[trial] = Scored(result, record, (env, "in"))
    estimate = Estimate.of({trial: split.percent_correct for trial, split in selected.items()})
    return Cell(estimate, [choice.n_draws for choice in choices.values()], selected)


@dataclass(frozen=True)
class Selector:
    """Applies some rules to rows."""

    rules: Sequence[Rule]
    columns: Mapping[str, list[str]]
    """Each table's domains."""
    select_by: Metric
    predict: Predict

    def _validation(self, entries: Sequence[Entry]) -> SplitValues:
        """Give `select_by` of each split that the rules compare. Accuracies are on record."""
        if self.select_by is ACCURACY:
            return {}
        wanted = []
        for entry in entries:
            for result in entry.results.values():
                wanted += self._compared_splits(entry, result)
        values = self.select_by.of_each(self.predict(wanted))
        for key, value in values.items():
            if not isinstance(value, str):
                values[key] = _as_validation_accuracy(value, self.select_by)
        return values

    def _compared_splits(self, entry: Entry, result: JobResult) -> list[Scored]:
        splits = []
        candidates = entry.candidates(result)
        for record in candidates:
            for rule in self.rules:
                for part in rule.validates_on(record, record is candidates[-1]):
                    splits.append(Scored(result, record, part))
        return splits

    def _choices(self, entry: Entry, validation: SplitValues) -> list[list[Choices]]:
        """Give one row's choices, by rule and then by held-out domain."""
        records = {slot: _stock_records(entry, result) for slot, result in entry.results.items()}
        envs = range(len(self.columns[entry.table]))
        by_rule = []
        for rule in self.rules:
            by_rule.append([_choose(entry, records, env, rule, validation) for env in envs])
        return by_rule

    @uncollected()
    def rows(self, entries: Sequence[Entry]) -> list[dict[str, Row]]:
        """Give each entry's row of accuracies under each rule, by the rule's key."""
        validation = self._validation(entries)
        n_records = 0
        for entry in entries:
            for result in entry.results.values():
                n_records += 1 if entry.step else len(result.records)
        if n_records >= _RECORDS_TO_FORK and not validation:  # A worker's warnings would be lost.
            chosen = forked_map(lambda entry: self._choices(entry, validation), entries)
        else:
            chosen = [self._choices(entry, validation) for entry in entries]

        all_rows = []
        for entry, by_rule in zip(entries, chosen, strict=True):
            unranked = USES_TEST_INPUTS if entry.uses_test_inputs else ""
            rows = {}
            for rule, by_env in zip(self.rules, by_rule, strict=True):
                cells = [_cell(entry, env, choices) for env, choices in enumerate(by_env)]
                rows[rule.key] = Row(entry.label, cells, unranked, [entry])
            all_rows.append(rows)
        return all_rows

    def boards(self, entries: Sequence[Entry]) -> list[Board]:
        """Give a board of accuracies for each rule and table."""
        boards = {}
        for rule in self.rules:
            for table, domains in self.columns.items():
                title = apart_from_the_average(table, "dataset")
                boards[rule.key, table] = Board(rule, title, domains, [])
        for entry, rows in zip(entries, self.rows(entries), strict=True):
            for rule_key, row in rows.items():
                boards[rule_key, entry.table].rows.append(row)
        return list(boards.values())


def scores_of(splits: Iterable[Scored], metric: Metric, predict: Predict) -> SplitValues:
    """Give a metric of each split, or why it cannot be had."""
    if metric is ACCURACY:
        return {split.key: split.percent_correct for split in splits}
    return metric.of_each(predict(splits))


def _rescored(cell: Cell, values: SplitValues) -> Cell:
    """Give a cell with other values. It is empty if a trial lacks one.

    A mean over the other trials would pass for the cell's.
    """
    by_trial = {}
    for trial, split in cell.selected.items():
        value = values[split.key]
        if isinstance(value, str):
            return Cell(why_empty=value)
        if math.isnan(value):
            return Cell(why_empty="the selected model gives NaN")
        by_trial[trial] = value
    return replace(cell, estimate=Estimate.of(by_trial))


def rescore(boards: Sequence[Board], metric: Metric, predict: Predict) -> None:
    """Give each cell another metric of the same selected runs."""
    splits: list[Scored] = []
    for board in boards:
        for cell in board.cells():
            splits += cell.selected.values()
    values = scores_of(splits, metric, predict)
    for board in boards:
        for index, row in enumerate(board.rows):
            board.rows[index] = replace(row, cells=[_rescored(cell, values) for cell in row.cells])
