"""Every checkpoint of every job as one table: for `runs`, and for Python."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from dare_domainbed.arguments import as_list
from dare_domainbed.errors import UserError
from dare_domainbed.experiments.settings import grouped
from dare_domainbed.host import declarations
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import warn
from dare_domainbed.report.boards.board import apart_from_the_average
from dare_domainbed.report.boards.domains import DomainNames
from dare_domainbed.report.boards.rows import Entry, only_algorithms, only_datasets
from dare_domainbed.report.destination import Destination, Place
from dare_domainbed.report.evidence.checkpoints import CheckpointTable
from dare_domainbed.report.evidence.curves import learning_curves
from dare_domainbed.report.evidence.shown_rows import ShownTable
from dare_domainbed.report.inputs import input_places, opened
from dare_domainbed.report.render.charts import ChartGroup, curves_figure
from dare_domainbed.report.render.formats import SUFFIXES, csv_line
from dare_domainbed.store.sweeps import UNFINISHED

if TYPE_CHECKING:
    import pandas


def _tables(entries: Sequence[Entry], names: DomainNames) -> list[ShownTable]:
    """Give each table with the names that the leaderboard has for it, its rows and its domains."""
    tables = []
    for title, of_table in grouped((entry.table, entry) for entry in entries).items():
        results = []
        for entry in of_table:
            results += entry.all_results()
        domains = dict(enumerate(names.columns(results)))
        rows = {entry.label: entry for entry in of_table}
        tables.append(ShownTable(apart_from_the_average(title, "dataset"), domains, rows))
    return tables


def _curves(tables: Sequence[ShownTable]) -> list[ChartGroup]:
    groups = []
    for table in tables:
        groups += learning_curves(table)
    if not groups:
        raise UserError(
            "No job that holds out one domain has two checkpoints, so there is no curve to plot. "
            "A head is fitted once. Leave out --plot, or add the backbones' sweep to --input_dir."
        )
    return groups


def csv_lines(table: CheckpointTable) -> Iterator[str]:
    """Give the header, and then a line for each checkpoint."""
    yield csv_line(table.columns)
    yield from map(csv_line, table.rows())


def checkpoint_table(
    input_dir: Place | Iterable[Place],
    *,
    datasets: Place | Iterable[Place] | None,
    algorithms: str | Iterable[str] | None,
    output: Place | None,
    plot: Place | None,
) -> CheckpointTable:
    """Do the work of `runs`, which the command can print without waiting for pandas."""
    places = input_places(input_dir)
    suffix = os.path.splitext(output or "")[1].lower()
    if SUFFIXES.get(suffix, "csv") != "csv":
        raise UserError(f"The table of runs is CSV, so --output {output} should end in .csv.")
    destination = Destination("csv", output, plot)
    dataset_names = declarations.declare_paths([os.fspath(name) for name in as_list(datasets)])
    algorithms = as_list(algorithms)

    with opened(places) as inputs, inputs.warnings_kept() as warned:
        sweeps, entries, names, _ = inputs.sorted_jobs()
        sweeps.remarks.pop(UNFINISHED, None)  # They are in this table, which says so.
        sweeps.require([*sweeps.results, *sweeps.unfinished], "No job has a record yet.")
        if dataset_names:
            entries = only_datasets(entries, dataset_names)
        if algorithms:
            entries = only_algorithms(entries, algorithms, None, set())
        tables = _tables(entries, names)
        curves = _curves(tables) if plot else []
        table = CheckpointTable(tables)
    for warning in warned:
        warn(warning)
    if destination.output:
        destination.output.write("".join(csv_lines(table)).encode("utf-8", "backslashreplace"))
    if destination.plot:
        destination.plot.write(curves_figure(curves, destination.plot_format))
    return table


@isolated()
def runs(
    input_dir: Place | Iterable[Place],
    *,
    datasets: Place | Iterable[Place] | None = None,
    algorithms: str | Iterable[str] | None = None,
    output: Place | None = None,
    plot: Place | None = None,
) -> "pandas.DataFrame":
    """Give every checkpoint of every job as one table, as `dare-domainbed runs` does.

    Parameters
    ----------
    input_dir : path or list of paths
        The folders that were sweeps' `output_dir`, or archives of them.
    datasets : str, path or list of them, optional
        Give only these datasets. A path stands for your own dataset in that place.
    algorithms : str or list of str, optional
        Give only these algorithms.
    output : path, optional
        A CSV file to write the table to. If it exists, it must be an earlier report.
    plot : path, optional
        A .pdf, .png or .svg file to draw the learning curves in. The same holds for it.

    Returns
    -------
    pandas.DataFrame
        A row for each checkpoint, also of unfinished jobs. Its columns start with "dataset",
        "algorithm", "test_env", "trial", "draw", "step", "validation" and "test". The last two are
        accuracies in percent. Losses, times and hparams follow.

    Examples
    --------
    >>> from dare_domainbed import runs
    >>> table = runs("runs")
    >>> list(table.columns[:8])
    ['dataset', 'algorithm', 'test_env', 'trial', 'draw', 'step', 'validation', 'test']
    >>> sorted(set(table["algorithm"]))
    ['DARE', 'ERM']
    """
    import pandas  # It takes half a second, and the command does not need it.

    table = checkpoint_table(
        input_dir, datasets=datasets, algorithms=algorithms, output=output, plot=plot
    )
    return pandas.DataFrame(list(table.rows()), columns=table.columns)
