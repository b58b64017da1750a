"""From sweeps' folders to a leaderboard: for `collect`, and for Python."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.arguments import as_list
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.metrics import ACCURACY, METRICS, Metric
from dare_domainbed.experiments.backbones import Backbones
from dare_domainbed.host import declarations
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import warn
from dare_domainbed.report import rules as stock_rules
from dare_domainbed.report.boards import warnings
from dare_domainbed.report.boards.backbone_scores import add_backbone_scores, add_step_rows
from dare_domainbed.report.boards.board import RULES, Board, ranked_with_averages
from dare_domainbed.report.boards.domains import DomainNames
from dare_domainbed.report.boards.published import add_published_rows, published_algorithms
from dare_domainbed.report.boards.rows import Entry, only_algorithms, only_datasets
from dare_domainbed.report.boards.selection import Selector, is_set_up_for, rescore
from dare_domainbed.report.destination import Destination, Place
from dare_domainbed.report.evidence.sections import evidence_for
from dare_domainbed.report.inputs import Inputs, SortedJobs, input_places, opened
from dare_domainbed.report.render.document import Document, LongRow
from dare_domainbed.report.render.formats import notebook_html
from dare_domainbed.report.views.classes import class_details
from dare_domainbed.report.views.layout import Layout, read_layout
from dare_domainbed.report.views.presentation import leaderboard_document
from dare_domainbed.report.views.view import View
from dare_domainbed.store.results import JobResult

_WHY_NOT_SET_UP = {
    "train_domain": "no job holds out one domain alone",
    "leave_one_out": "no job holds out two domains",
    "oracle": "no job is scored on the out split of its one test env",
}


class Leaderboard(list[LongRow]):
    """The rows of `collect`'s CSV, as dicts. A notebook shows it as the tables."""

    def __init__(self, document: Document, style: str) -> None:
        super().__init__(document.rows)
        self.document = document
        self.format = style

    def _repr_html_(self) -> str:
        return notebook_html(self.document)


@dataclass(frozen=True)
class ReportRequest:
    """What a report should have. The defaults are those of `collect`."""

    view: View = field(default_factory=View)
    rule_keys: Sequence[str] = ()
    """With none, each rule that has jobs is used."""
    datasets: Sequence[str] = ()
    algorithms: Sequence[str] = ()
    published_latex: str = ""
    include_unfinished: bool = False
    is_html: bool = False


class Report(NamedTuple):
    """A document, with the jobs and the boards behind it."""

    jobs: SortedJobs
    boards: list[Board]
    document: Document


def _metric_named(name: str) -> Metric:
    if name not in METRICS:
        raise unknown_name("metric", name, METRICS)
    return METRICS[name]


def _boards(
    entries: list[Entry], names: DomainNames, request: ReportRequest, inputs: Inputs
) -> list[Board]:
    """Give a board for each rule and table."""
    view = request.view
    counted: list[JobResult] = []
    by_table: dict[str, list[JobResult]] = {}
    for entry in entries:
        counted += entry.results.values()
        by_table.setdefault(entry.table, []).extend(entry.all_results())
    warnings.of_launches(counted, names.launches)
    warnings.of_rows(entries)
    columns = {table: names.columns(results) for table, results in by_table.items()}

    rules = stock_rules.rules(request.rule_keys or RULES)
    if not request.rule_keys:
        rules = [rule for rule in rules if is_set_up_for(rule, entries)] or rules
    selector = Selector(rules, columns, view.select_by, inputs.predict)
    boards = selector.boards(entries)
    add_step_rows(boards, selector, view.baseline)
    if view.metric is not ACCURACY:
        rescore(boards, view.metric, inputs.predict)
    warnings.of_selected_runs(boards, inputs.is_outdated)
    return boards


def _notes_on_absent_rules(boards: Sequence[Board], rule_keys: Sequence[str]) -> list[str]:
    used = {board.rule.key for board in boards}
    notes = []
    for key in rule_keys or RULES:
        if key not in used:
            notes.append(f"The selection rule {key} is left out, since {_WHY_NOT_SET_UP[key]}.")
    return notes


def _ranked_boards(jobs: SortedJobs, request: ReportRequest, inputs: Inputs) -> list[Board]:
    """Give the boards of the rows that were asked for, with their averages."""
    view = request.view
    entries = jobs.entries
    if request.datasets:
        entries = only_datasets(entries, request.datasets)
    if request.algorithms:
        published = published_algorithms(request.published_latex)
        entries = only_algorithms(entries, request.algorithms, view.baseline, published)
    boards = _boards(entries, jobs.names, request, inputs)
    if view.show_hparams:
        backbones = Backbones(jobs.sweeps.results)
        add_backbone_scores(boards, backbones, view.metric, inputs.predict, inputs.is_outdated)
    if request.published_latex:
        add_published_rows(request.published_latex, boards, request.algorithms, jobs.names)
    return ranked_with_averages(boards, view.metric.lower_is_better)


def _require_predictions(inputs: Inputs, view: View) -> None:
    """Refuse a metric that an archive cannot give."""
    for metric in (view.metric, view.select_by):
        if inputs.archives and metric is not ACCURACY:
            raise UserError(
                f"{inputs.archives[0].shown_as} is an archive, which has accuracies alone: "
                f"{metric.name} needs the predictions in the sweep's own folder. Give that "
                "folder, or leave out --metric and --select_by."
            )


def report_of(inputs: Inputs, request: ReportRequest) -> Report:
    """Read the sweeps and make their report. Its warnings are in it, and have not been given."""
    _require_predictions(inputs, request.view)
    with inputs.warnings_kept() as warned:
        jobs = inputs.sorted_jobs(request.include_unfinished)
        results = jobs.sweeps.results
        advice = " (--include_unfinished takes them in)"
        jobs.sweeps.require(results, "There is no finished run to report.", advice)
        boards = _ranked_boards(jobs, request, inputs)
        view = request.view.on(boards)

    details = {}
    evidence = None
    if request.is_html:
        of_first_rule = [board for board in boards if board.rule is boards[0].rule]
        details = class_details(of_first_rule, view, inputs.predict)
        evidence = evidence_for(boards, view, Backbones(results), jobs.names.launches)
    if inputs.archives and view.show_hparams:  # No file is read from here on.
        for result in results:
            result.folder = Path(inputs.shown(str(result.folder)))
    notes = _notes_on_absent_rules(boards, request.rule_keys)
    document = leaderboard_document(boards, warned, view, notes)
    return Report(jobs, boards, replace(document, details=details, evidence=evidence))


@isolated()
def leaderboard(
    input_dir: Place | Iterable[Place],
    *,
    selection: str | Iterable[str] | None = None,
    metric: str = "accuracy",
    select_by: str = "accuracy",
    datasets: Place | Iterable[Place] | None = None,
    algorithms: str | Iterable[str] | None = None,
    baseline: str | None = None,
    layout: Place | None = None,
    published: bool = False,
    show_hparams: bool = False,
    include_unfinished: bool = False,
    format: str | None = None,
    output: Place | None = None,
    plot: Place | None = None,
) -> Leaderboard:
    """Turn finished sweeps into a table of results, as `dare-domainbed collect` does.

    Parameters
    ----------
    input_dir : path or list of paths
        The folders that were sweeps' `output_dir`, or archives of them.
    selection : str or list of str, optional
        Any of "train_domain", "leave_one_out" and "oracle". By default, each rule that the sweeps
        have jobs for.
    metric : str, default="accuracy"
        What the cells show.
    select_by : str, default="accuracy"
        What the rules validate on.
    datasets : str, path or list of them, optional
        Show only these datasets. A path stands for your own dataset in that place.
    algorithms : str or list of str, optional
        Show only these algorithms, and the baseline.
    baseline : str, optional
        The label of a row. Each other row gets its difference from that one, paired by trial.
    layout : path, optional
        A TOML file that renames, orders, groups and hides rows and columns.
    published : bool, default=False
        Whether to add the rows that DomainBed published.
    show_hparams : bool, default=False
        Whether to give the folder, step and hparams behind each cell, under the key "selected".
    include_unfinished : bool, default=False
        Whether to count jobs that have not finished.
    format : str, optional
        That of `output`: "text", "markdown", "latex", "tabular", "csv", "json" or "html". By
        default, its suffix decides.
    output : path, optional
        A file to write the report to. If it exists, it must be an earlier report.
    plot : path, optional
        A .pdf, .png or .svg file to draw the results in. The same holds for it.

    Returns
    -------
    Leaderboard
        A list with a dict for each cell, whose keys are the columns of the CSV format: "selection",
        "dataset", "algorithm", "test_env", "mean", "stderr", "n_trials" and more. An empty cell's
        mean is None.

    Examples
    --------
    >>> from dare_domainbed import leaderboard
    >>> rows = leaderboard("runs", selection="train_domain", output="results.md")
    >>> sorted(row["algorithm"] for row in rows if row["test_env"] == "0")
    ['DARE', 'ERM']
    """
    places = input_places(input_dir)
    rule_keys = as_list(selection)
    for key in rule_keys:
        if key not in RULES:
            raise unknown_name("selection rule", key, RULES)
    view = View(
        baseline,
        show_hparams,
        read_layout(Path(layout).expanduser()) if layout else Layout(),
        _metric_named(metric),
        _metric_named(select_by),
    )
    if published and (view.metric is not ACCURACY or view.select_by is not ACCURACY):
        raise UserError(
            "The published rows are accuracies, selected by accuracy. Leave out --published, "
            "or else --metric and --select_by."
        )
    destination = Destination(format, output, plot)
    request = ReportRequest(
        view,
        rule_keys,
        datasets=declarations.declare_paths([os.fspath(name) for name in as_list(datasets)]),
        algorithms=as_list(algorithms),
        published_latex=stock_rules.published_latex() if published else "",
        include_unfinished=include_unfinished,
        is_html=destination.style == "html",
    )
    with opened(places) as inputs:
        document = report_of(inputs, request).document
    for warning in document.warnings:
        warn(warning)
    destination.write(document)
    return Leaderboard(document, destination.style)
