"""DomainBed's published tables, read from the LaTeX in the user's checkout."""

import re
from collections.abc import Collection, Iterator, Sequence

from dare_domainbed.experiments.settings import PUBLISHED_BACKBONE, grouped
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.boards.board import PUBLISHED, Board, Cell, Row
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.job import Job

FULL_TRIALS, FULL_DRAWS = 3, 20
_USUAL = {"steps": "5001", "holdout_fraction": str(Job.holdout_fraction), "task": Job.task}
_NUMBER = re.compile(r"(\d+\.\d+)(?: \$\\pm\$ (\d+\.\d+))?")


def _section(latex: str, command: str, title: str) -> str:
    return latex.partition(f"\\{command}{{{title}}}")[2].partition(f"\\{command}{{")[0]


def _table(latex: str) -> dict[str, list[Estimate]]:
    rows = {}
    for line in latex.partition("\\midrule")[2].partition("\\bottomrule")[0].strip().splitlines():
        name, *cells = line.split("&")
        rows[name.strip()] = [
            Estimate(float(found[1]), float(found[2]) if found[2] else None, FULL_TRIALS)
            if (found := _NUMBER.search(cell))
            else Estimate()
            for cell in cells
        ]
    return rows


def published_algorithms(latex: str) -> set[str]:
    return {name for table in latex.split("\\subsubsection") for name in _table(table)}


def _rows(latex: str, board: Board, algorithms: Collection[str]) -> Iterator[Row]:
    of_rule = _section(latex, "subsection", f"Model selection: {board.rule.title}")
    for name, estimates in _table(_section(of_rule, "subsubsection", board.dataset)).items():
        *cells, average = (Cell(estimate, [FULL_DRAWS]) for estimate in estimates)
        if len(cells) == len(board.columns) and (not algorithms or name in algorithms):
            row = Row(f"{name} ({PUBLISHED})", cells, PUBLISHED)
            row.average = average  # As published, since the cells are rounded.
            yield row


def _warn_of_differences(dataset: str, entries: list[Entry]) -> None:
    differences = set()
    for entry in entries:
        settings = entry.settings
        for key, usual in _USUAL.items():
            if settings.get(key, usual) != usual:
                differences.add(f"{key}={settings[key]}")
        if settings["backbone"] == "small network":
            continue
        if settings["backbone"] != PUBLISHED_BACKBONE:
            differences.add(f"the backbone {settings['backbone']}")
        if settings["fine_tuned"] == "false":
            differences.add("no fine-tuning")
        elif settings["freeze_bn"] != "true":
            differences.add("batch norm that is not frozen (freeze_bn)")
        if size := settings.get("timm_input_size"):
            differences.add(f"inputs of {size} pixels")
    if differences:
        warn(
            f"{dataset}: the published rows used DomainBed's default protocol and, on large "
            f"images, a {PUBLISHED_BACKBONE} with frozen batch norm. Your runs used "
            f"{abridged(sorted(differences))}. They are not comparable."
        )


def add_published_rows(latex: str, boards: Sequence[Board], algorithms: Collection[str]) -> None:
    for board in boards:
        board.rows += _rows(latex, board, algorithms)
    for dataset, rows in grouped((b.dataset, row) for b in boards for row in b.rows).items():
        if any(row.unranked == PUBLISHED for row in rows):
            _warn_of_differences(dataset, [entry for row in rows for entry in row.entries])
        else:
            warn(f"DomainBed published no matching rows for {dataset}.")
