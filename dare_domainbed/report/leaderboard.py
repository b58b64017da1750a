"""From sweeps' folders to a leaderboard: for `collect`, and for Python."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.metrics import ACCURACY, METRICS
from dare_domainbed.experiments.settings import grouped
from dare_domainbed.host import declarations
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.report import rules as stock_rules
from dare_domainbed.report.boards import warnings
from dare_domainbed.report.boards.board import RULES, Board, Predict, ranked_with_averages
from dare_domainbed.report.boards.domains import DomainNames
from dare_domainbed.report.boards.published import add_published_rows, published_algorithms
from dare_domainbed.report.boards.rows import Entry, entries_of, only, only_algorithms
from dare_domainbed.report.boards.selection import is_set_up_for, rescore, select, validate
from dare_domainbed.report.predictions.stored import PredictionReader
from dare_domainbed.report.render.document import Document, LongRow
from dare_domainbed.report.render.formats import html_table
from dare_domainbed.report.views.classes import class_details
from dare_domainbed.report.views.layout import Layout, read_layout
from dare_domainbed.report.views.presentation import leaderboard_document
from dare_domainbed.report.views.view import View
from dare_domainbed.sources.data_folders import data_folders
from dare_domainbed.store import launches
from dare_domainbed.store.sweeps import read_sweeps

Place = str | os.PathLike
_NOT_SET_UP = {
    "train_domain": "no job holds out one domain alone",
    "leave_one_out": "no job holds out two domains",
    "oracle": "no job is scored on the out split of its one test env",
}


class Leaderboard(list[LongRow]):
    """The rows of `collect`'s CSV, as dicts. A notebook shows it as the tables."""

    def __init__(self, document: Document) -> None:
        super().__init__(document.rows)
        self.document = document

    def _repr_html_(self) -> str:
        # These classes keep a notebook from typesetting what stands between dollar signs.
        tables = "\n".join(map(html_table, self.document.tables))
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike) else list(value)


def _read(roots: list[Path], include_unfinished: bool) -> tuple[list[Entry], DomainNames]:
    if not roots:
        raise UserError("input_dir names no folder.")
    sweeps = read_sweeps(roots, declarations.default_steps, include_unfinished)
    every = [*sweeps.results, *sweeps.unfinished]
    names = DomainNames(declarations.environments, launches.of_results(every))
    entries = entries_of(sweeps, data_folders(every), names.tables(every))
    advice = " (--include_unfinished takes them in)"
    sweeps.require(sweeps.results, "There is no finished run to report.", advice)
    return entries, names


def _boards(
    entries: list[Entry], names: DomainNames, keys: list[str], view: View, predict: Predict
) -> list[Board]:
    """With no `keys`, use each rule that there are jobs for."""
    warnings.of_launches([one for e in entries for one in e.results.values()], names.launches)
    warnings.of_rows(entries)
    by_table = grouped((entry.table, one) for entry in entries for one in entry.all_results())
    columns = {table: names.columns(results) for table, results in by_table.items()}
    rules = stock_rules.rules(keys or RULES)
    if not keys:
        rules = [rule for rule in rules if is_set_up_for(rule, entries)] or rules
    by = {} if view.select_by is ACCURACY else validate(entries, rules, view.select_by, predict)
    boards = select(entries, rules, columns, by)
    if view.metric is not ACCURACY:
        rescore(boards, view.metric, predict)
    warnings.of_selected_runs(boards)
    return boards


def leaderboard(
    input_dir: Place | Iterable[Place],
    *,
    selection: str | Iterable[str] | None = None,
    metric: str = "accuracy",
    select_by: str = "accuracy",
    datasets: str | Iterable[str] | None = None,
    algorithms: str | Iterable[str] | None = None,
    baseline: str | None = None,
    layout: Place | None = None,
    published: bool = False,
    show_hparams: bool = False,
    include_unfinished: bool = False,
    _by_class: bool = False,  # For the HTML report, which has each class's results too.
) -> Leaderboard:
    """Give what `dare-domainbed collect --format csv` prints. The arguments are its flags."""
    roots = [Path(folder).expanduser() for folder in _listed(input_dir)]
    keys, datasets, algorithms = _listed(selection), _listed(datasets), _listed(algorithms)
    if unknown := {metric, select_by} - METRICS.keys():
        raise unknown_name("metric", min(unknown), METRICS)
    if unknown := set(keys) - set(RULES):
        raise unknown_name("selection rule", min(unknown), RULES)
    if published and {metric, select_by} != {ACCURACY.name}:
        raise UserError(
            "The published rows are accuracies, selected by accuracy. Leave out --published, "
            "or else --metric and --select_by."
        )
    arranged = read_layout(Path(layout).expanduser()) if layout else Layout()
    view = View(baseline, show_hparams, arranged, METRICS[metric], METRICS[select_by])
    latex = stock_rules.published_latex() if published else ""
    predict = PredictionReader(roots).predict

    with warnings_kept() as warned:
        entries, names = _read(roots, include_unfinished)
        if datasets:
            entries = only(entries, "dataset", datasets)
        if algorithms:
            entries = only_algorithms(entries, algorithms, baseline, published_algorithms(latex))
        boards = _boards(entries, names, keys, view, predict)
        if published:
            add_published_rows(latex, boards, algorithms)
        boards = ranked_with_averages(boards, view.metric.lower_is_better)
        view = view.on(boards)
    left_out = (key for key in keys or RULES if all(board.rule.key != key for board in boards))
    notes = [f"The selection rule {key} is left out, since {_NOT_SET_UP[key]}." for key in left_out]
    document = leaderboard_document(boards, list(dict.fromkeys(warned)), view, notes)
    if _by_class:
        of_first_rule = [board for board in boards if board.rule is boards[0].rule]
        document = replace(document, details=class_details(of_first_rule, view, predict))
    for warning in document.warnings:
        warn(warning)
    return Leaderboard(document)
