"""What the networks under the heads score by themselves, at the step that the heads stand on.

A backbone's row reports the step that the rule selects. Where its heads were fitted on another, the
gap between the two rows would mix what a head gains with what that step loses.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from dare_domainbed.evaluation.metrics import Metric
from dare_domainbed.experiments.backbones import Backbones, record_at, step_under
from dare_domainbed.report.boards.board import Board, Predict, Row, Scored
from dare_domainbed.report.boards.rows import Entry, split_step
from dare_domainbed.report.boards.selection import Selector, scores_of
from dare_domainbed.store.results import JobResult, read_folder

CellTrial = tuple[int, int]  # A held-out domain, and a trial.


class _StepRow(NamedTuple):
    """Names a backbone's row at one step."""

    table: str
    label: str
    """That of the backbone's usual row."""
    step: str


def _selected_runs(row: Row) -> Iterator[tuple[CellTrial, Scored]]:
    for env, cell in enumerate(row.cells):
        for trial, split in cell.selected.items():
            yield (env, trial), split


def _steps_under_heads(board: Board) -> dict[_StepRow, set[CellTrial]]:
    """Find the backbones' rows and steps that the selected heads stand on, and in which cells."""
    entry_of = {}
    results: list[JobResult] = []
    for row in board.rows:
        [entry] = row.entries
        if entry.settings["route"] == "stock":
            for result in entry.results.values():
                entry_of[id(result)] = entry
                results.append(result)
    backbones = Backbones(results)

    found = defaultdict(set)
    for row in board.rows:
        for place, split in _selected_runs(row):
            step = step_under(split.result)
            backbone = backbones.of(split.result)
            if step and backbone:
                entry = entry_of[id(backbone)]
                found[_StepRow(entry.table, entry.label, step)].add(place)
    return found


def _steps_named_by(baseline: str, board: Board) -> dict[_StepRow, set[CellTrial]]:
    """Find the row that a baseline such as `ERM (last step)` asks for, with heads or without."""
    label, step = split_step(baseline)
    for row in board.rows:
        [entry] = row.entries
        if step and entry.is_called(label) and entry.settings["route"] == "stock":
            return {_StepRow(entry.table, entry.label, step): set(dict(_selected_runs(row)))}
    return {}


def _same_networks(row: Row, other: Row, places: set[CellTrial]) -> bool:
    """Say whether two rows select the same step of the same job in each of these places."""
    ours = {place: split.key for place, split in _selected_runs(row)}
    theirs = {place: split.key for place, split in _selected_runs(other)}
    return all(ours.get(place) == theirs.get(place) for place in places)


def add_step_rows(boards: Sequence[Board], selector: Selector, baseline: str | None) -> None:
    """Add a row such as `ERM (last step)` for each step of a backbone that heads stand on.

    The board's rule selects among the same jobs as in the backbone's row, but sees only that step.
    A row that would repeat the backbone's is marked as redundant.
    """
    wanted_by_board = []
    entries: dict[_StepRow, Entry] = {}
    for board in boards:
        wanted = {}
        if any(row.entries[0].settings["route"] == "shared" for row in board.rows):
            wanted = _steps_under_heads(board)
        if baseline:
            wanted = _steps_named_by(baseline, board) | wanted
        wanted_by_board.append(wanted)
        for name in wanted:
            entries[name] = _row_labelled(name.label, board).entries[0].at_step(name.step)

    step_rows = dict(zip(entries, selector.rows(list(entries.values())), strict=True))
    for board, wanted in zip(boards, wanted_by_board, strict=True):
        for name in sorted(wanted):
            row = step_rows[name][board.rule.key]
            row.is_redundant = _same_networks(row, _row_labelled(name.label, board), wanted[name])
            board.rows.append(row)


def _row_labelled(label: str, board: Board) -> Row:
    return next(row for row in board.rows if row.label == label)


def _backbone_elsewhere(head: JobResult) -> JobResult | None:
    """Read a head's backbone from where its checkpoint lies, outside the sweeps that were given."""
    assert head.last.source
    checkpoint = head.last.source.find_checkpoint(head.folder)
    if checkpoint:
        with suppress(OSError):
            return Backbones(read_folder(checkpoint.parent).jobs).of(head)
    return None


def add_backbone_scores(
    boards: Sequence[Board],
    backbones: Backbones,
    metric: Metric,
    predict: Predict,
    is_outdated: Callable[[JobResult], bool],
) -> None:
    """Give each selected head the score of its own network's last layer, on the same split."""
    found = []
    for board in boards:
        for cell in board.cells():
            for trial, (head, _, part) in cell.selected.items():
                step = step_under(head)
                if not step or is_outdated(head):
                    continue
                backbone = backbones.of(head) or _backbone_elsewhere(head)
                if backbone:
                    found.append((cell, trial, Scored(backbone, record_at(backbone, step), part)))

    values = scores_of([split for _, _, split in found], metric, predict)
    for cell, trial, split in found:
        value = values[split.key]
        if not isinstance(value, str) and not math.isnan(value):
            cell.backbone_scores[trial] = value
