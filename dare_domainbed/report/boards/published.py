"""DomainBed's published tables, read from the LaTeX in the user's checkout."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from dare_domainbed.experiments.settings import PUBLISHED_BACKBONE, SMALL_NETWORK, Settings
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.boards.board import PUBLISHED, Board, Cell, Row
from dare_domainbed.report.boards.domains import DomainNames
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.job import Job

# The protocol of the published tables.
FULL_TRIALS, FULL_DRAWS = 3, 20
_USUAL = {"steps": "5001", "holdout_fraction": str(Job.holdout_fraction), "task": Job.task}
_MEAN_AND_ERROR = re.compile(r"(\d+\.\d+)(?: \$\\pm\$ (\d+\.\d+))?")


def _section(latex: str, command: str, title: str) -> str:
    """Give the text from one heading to the next of its kind."""
    _, _, rest = latex.partition(f"\\{command}{{{title}}}")
    return rest.partition(f"\\{command}{{")[0]


def _estimate(cell: str) -> Estimate:
    match = _MEAN_AND_ERROR.search(cell)
    if not match:
        return Estimate()
    mean, error = match.groups()
    return Estimate(float(mean), float(error) if error else None, FULL_TRIALS)


def _first_table(latex: str) -> dict[str, list[Estimate]]:
    """Give each algorithm's cells, of which the last is its average."""
    body = latex.partition("\\midrule")[2].partition("\\bottomrule")[0]
    rows = {}
    for line in body.strip().splitlines():
        name, *cells = line.split("&")
        rows[name.strip()] = [_estimate(cell) for cell in cells]
    return rows


def published_algorithms(latex: str) -> set[str]:
    """Give the name of every algorithm that has a published row."""
    names: set[str] = set()
    for section in latex.split("\\subsubsection"):
        names.update(_first_table(section))
    return names


def _published_rows(latex: str, board: Board, algorithms: Collection[str]) -> list[Row]:
    """Give the published rows of a board's rule and dataset: of `algorithms`, or else all."""
    of_rule = _section(latex, "subsection", f"Model selection: {board.rule.title}")
    rows = []
    for name, estimates in _first_table(_section(of_rule, "subsubsection", board.dataset)).items():
        *cells, average = (Cell(estimate, [FULL_DRAWS]) for estimate in estimates)
        if len(cells) == len(board.columns) and (not algorithms or name in algorithms):
            row = Row(f"{name} ({PUBLISHED})", cells, PUBLISHED)
            row.average = average  # As published, since the cells are rounded.
            rows.append(row)
    return rows


def _departures(settings: Settings) -> list[str]:
    """Say in what a row departs from the protocol and the network of the published rows."""
    found = []
    for key, usual in _USUAL.items():
        if settings.get(key, usual) != usual:
            found.append(f"{key}={settings[key]}")
    if settings["backbone"] == SMALL_NETWORK:
        return found
    if settings["backbone"] != PUBLISHED_BACKBONE:
        found.append(f"the backbone {settings['backbone']}")
    if settings["fine_tuned"] == "false":
        found.append("no fine-tuning")
    elif settings["freeze_bn"] != "true":
        found.append("batch norm that is not frozen (freeze_bn)")
    if "timm_input_size" in settings:
        found.append(f"inputs of {settings['timm_input_size']} pixels")
    return found


def add_published_rows(
    latex: str, boards: Sequence[Board], algorithms: Collection[str], names: DomainNames
) -> None:
    """Add them to each board that has DomainBed's domains, and warn if they are not comparable."""
    rows_by_dataset: dict[str, list[Row]] = defaultdict(list)
    for board in boards:
        if names.are_domainbeds(board.dataset, board.columns):
            board.rows += _published_rows(latex, board, algorithms)
        rows_by_dataset[board.dataset] += board.rows

    for dataset, rows in rows_by_dataset.items():
        departures = set()
        for row in rows:
            for entry in row.entries:
                departures.update(_departures(entry.settings))
        if not any(row.unranked == PUBLISHED for row in rows):
            warn(f"DomainBed published no matching rows for {dataset}.")
        elif departures:
            warn(
                f"{dataset}: the published rows used DomainBed's default protocol and, on large "
                f"images, a {PUBLISHED_BACKBONE} with frozen batch norm. Your runs used "
                f"{abridged(sorted(departures))}. They are not comparable."
            )
