"""From sweeps' folders to a leaderboard: for `collect`, and for Python."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.host import declarations
from dare_domainbed.host import selection as stock_rules
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.pipeline.data_folders import data_folders
from dare_domainbed.pipeline.predictions.scoring import confusions, measure
from dare_domainbed.pipeline.predictions.stored import PredictionReader
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.report.boards.collect import collect
from dare_domainbed.report.render.document import Document, LongRow
from dare_domainbed.report.render.formats import html_table
from dare_domainbed.report.views.classes import class_details
from dare_domainbed.report.views.layout import Layout, read_layout
from dare_domainbed.report.views.presentation import leaderboard_document
from dare_domainbed.report.views.view import View
from dare_domainbed.store.sweeps import read_sweeps

Place = str | os.PathLike
_NOT_SET_UP = {
    "train_domain": "no job holds out one domain alone",
    "leave_one_out": "no job holds out two domains",
    "oracle": "no job is scored on the out split of its one test env",
}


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
        if not self.input_dir:
            raise UserError("input_dir names no folder.")
        for name in {self.metric, self.select_by} - METRICS.keys():
            raise unknown_name("metric", name, METRICS)
        for name in set(self.selection or ()) - set(RULES):
            raise unknown_name("selection rule", name, RULES)
        if self.published and (self.metric, self.select_by) != ("accuracy", "accuracy"):
            raise UserError(
                "The published rows are accuracies, selected by accuracy. Leave out --published, "
                "or else --metric and --select_by."
            )


def build(query: Query, by_class: bool = False) -> Document:
    query.check()
    reader, keys = PredictionReader(query.input_dir), query.selection or RULES
    metric, select_by = measure(query.metric, reader), measure(query.select_by, reader)
    layout = read_layout(query.layout) if query.layout else Layout()
    with warnings_kept() as warnings:
        sweeps = read_sweeps(query.input_dir, declarations.default_steps, query.include_unfinished)
        boards = collect(
            sweeps,
            stock_rules.rules(keys),
            declarations.environments,
            data_folders([*sweeps.results, *sweeps.unfinished]),
            metric=metric,
            select_by=select_by,
            datasets=query.datasets,
            algorithms=query.algorithms,
            baseline=query.baseline,
            published_latex=stock_rules.published_latex() if query.published else "",
            every_rule=bool(query.selection),
        )
        view = View(query.baseline, query.show_hparams, layout, metric, select_by).on(boards)
    left_out = (key for key in keys if all(board.rule.key != key for board in boards))
    notes = [f"{key} is left out, since {_NOT_SET_UP[key]}." for key in left_out]
    document = leaderboard_document(boards, list(dict.fromkeys(warnings)), view, notes)
    if not by_class:
        return document
    firsts = [one for one in boards if one.rule is boards[0].rule and not one.is_averages]
    return replace(document, details=class_details(firsts, view, partial(confusions, reader)))


class Leaderboard(list[LongRow]):
    """The rows of `collect`'s CSV, as dicts. A notebook shows it as the tables."""

    def __init__(self, document: Document) -> None:
        super().__init__(document.rows)
        self._tables = document.tables

    def _repr_html_(self) -> str:
        # These classes keep a notebook from typesetting what stands between dollar signs.
        tables = "\n".join(map(html_table, self._tables))
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def _listed(value: Any) -> Any:
    return (
        [value] if isinstance(value, str | os.PathLike) else None if value is None else list(value)
    )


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
