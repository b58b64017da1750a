"""From sweeps' folders to a leaderboard: for `collect`, and for Python."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.host import declarations
from dare_domainbed.host import selection as stock_rules
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.pipeline.data_folders import data_folders
from dare_domainbed.pipeline.scoring import MetricScoring
from dare_domainbed.pipeline.stored_predictions import PredictionReader, Unavailable
from dare_domainbed.report.classes import class_tables
from dare_domainbed.report.collect import collect
from dare_domainbed.report.document import Document, LongRow, Table
from dare_domainbed.report.formats import html_table
from dare_domainbed.report.layout import Layout, read_layout
from dare_domainbed.report.leaderboard import RULES, Board, Cell
from dare_domainbed.report.presentation import View, leaderboard_document
from dare_domainbed.store.sweeps import read_sweeps

Place = str | os.PathLike
_NO_PAIRS = "leave_one_out is left out, since no job holds out two domains."


@dataclass(frozen=True)
class Query:
    """The flags of `collect`."""

    input_dir: Sequence[Path]
    selection: Sequence[str] | None
    metric: str
    select_by: str
    datasets: Sequence[str] | None
    algorithms: Sequence[str] | None
    baseline: str | None
    layout: Path | None
    published: bool
    show_hparams: bool
    include_unfinished: bool

    def check(self) -> None:
        for name in {self.metric, self.select_by} - METRICS.keys():
            raise unknown_name("metric", name, METRICS)
        for name in set(self.selection or ()) - set(RULES):
            raise unknown_name("selection rule", name, RULES)
        if self.published and (self.metric, self.select_by) != ("accuracy", "accuracy"):
            raise UserError(
                "The published rows are accuracies, selected by accuracy. Leave them out."
            )


def _confusion(cell: Cell, env: int, reader: PredictionReader) -> tuple[np.ndarray, Sequence[str]]:
    total = 0
    for choice in cell.choices.values():
        found = reader.read(choice.result, choice.record)
        predictions = found.of((env, "in"))
        counts = np.zeros([found.rows.features.n_classes] * 2, int)
        np.add.at(counts, (predictions.labels, predictions.predicted), 1)
        total = total + counts
    names = found.rows.features.class_names
    return np.asarray(total), [*names, *map(str, range(len(names), len(counts)))]


def _class_details(
    board: Board, view: View, reader: PredictionReader
) -> Iterator[tuple[str, list[Table]]]:
    for env, column in enumerate(board.columns):
        by_classes: dict[tuple[str, ...], dict[str, np.ndarray]] = defaultdict(dict)
        for row, placed in view.rows_of(board):
            with suppress(Unavailable):
                if row.cells[env].choices:
                    counts, classes = _confusion(row.cells[env], env, reader)
                    by_classes[tuple(classes)][placed.name] = counts
        if tables := [
            table for classes, of in by_classes.items() for table in class_tables(of, classes)
        ]:
            yield (
                f"{board.dataset}, held-out domain {column}, by class ({board.rule.title})",
                tables,
            )


def build(query: Query, by_class: bool = False) -> Document:
    query.check()
    metric, reader = METRICS[query.metric], PredictionReader(query.input_dir)
    layout = read_layout(query.layout) if query.layout else Layout()
    shown = metric.title, metric.lower_is_better, metric.decimals
    view = View(query.baseline, query.show_hparams, layout, query.metric, query.select_by, *shown)
    with warnings_kept() as warnings:
        sweeps = read_sweeps(query.input_dir, declarations.default_steps, query.include_unfinished)
        every = [*sweeps.results, *sweeps.unfinished]
        unpaired = not query.selection and all(len(result.job.test_envs) < 2 for result in every)
        rules = query.selection or [
            rule for rule in RULES if rule != "leave_one_out" or not unpaired
        ]
        boards = collect(
            sweeps,
            stock_rules.rules(rules),
            declarations.environments,
            data_folders(every),
            MetricScoring(reader, query.metric, query.select_by),
            datasets=query.datasets,
            algorithms=query.algorithms,
            baseline=query.baseline,
            published_latex=stock_rules.published_latex() if query.published else "",
        )
    for board in boards:
        board.rank(metric.lower_is_better)
    document = leaderboard_document(
        boards, list(dict.fromkeys(warnings)), view, [_NO_PAIRS] * unpaired
    )
    firsts = (
        one for one in boards if by_class and one.rule is boards[0].rule and not one.is_averages
    )
    return replace(
        document, details=dict(part for one in firsts for part in _class_details(one, view, reader))
    )


class Leaderboard(list[LongRow]):
    """The rows of `collect`'s CSV, as dicts. A notebook shows it as the tables."""

    def __init__(self, document: Document) -> None:
        super().__init__(document.rows)
        self._tables = document.tables

    def _repr_html_(self) -> str:
        return "\n".join(map(html_table, self._tables))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value and list(value)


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
) -> Leaderboard:
    """Give what `dare-domainbed collect --format csv` prints. The arguments are its flags."""
    query = Query(
        [Path(folder).expanduser() for folder in _listed(input_dir)],
        _listed(selection),
        metric,
        select_by,
        _listed(datasets),
        _listed(algorithms),
        baseline,
        Path(layout).expanduser() if layout else None,
        published,
        show_hparams,
        include_unfinished,
    )
    document = build(query)
    for warning in document.warnings:
        warn(warning)
    return Leaderboard(document)
