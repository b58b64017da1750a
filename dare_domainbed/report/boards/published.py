"""DomainBed's published tables, read from the LaTeX in the user's checkout."""

import re
from collections.abc import Collection

from dare_domainbed.experiments.settings import PUBLISHED_BACKBONE
from dare_domainbed.notices import warn
from dare_domainbed.report.boards.board import Board, Cell, Row
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.job import Job

PUBLISHED = "published"
_TRIALS, _DRAWS = 3, 20
_USUAL = {"steps": "5001", "holdout_fraction": str(Job.holdout_fraction), "task": Job.task}
_NUMBER = re.compile(r"(\d+\.\d+)(?: \$\\pm\$ (\d+\.\d+))?")


def _section(latex: str, command: str, title: str) -> str:
    return latex.partition(f"\\{command}{{{title}}}")[2].partition(f"\\{command}{{")[0]


def _table(latex: str) -> dict[str, list[Estimate]]:
    rows = {}
    for line in latex.partition("\\midrule")[2].partition("\\bottomrule")[0].strip().splitlines():
        name, *cells = line.split("&")
        rows[name.strip()] = [
            Estimate(float(found[1]), float(found[2]) if found[2] else None, _TRIALS)
            if (found := _NUMBER.search(cell))
            else Estimate()
            for cell in cells
        ]
    return rows


def published_algorithms(latex: str) -> set[str]:
    return {name for table in latex.split("\\subsubsection") for name in _table(table)}


def published_rows(latex: str, board: Board, algorithms: Collection[str] | None) -> list[Row]:
    of_rule = _section(latex, "subsection", f"Model selection: {board.rule.title}")
    rows = []
    for name, (*cells, average) in _table(
        _section(of_rule, "subsubsection", board.dataset)
    ).items():
        if len(cells) == len(board.columns) and (not algorithms or name in algorithms):
            label = f"{name} ({PUBLISHED})"
            rows.append(Row(label, name, list(map(Cell, cells)), average, PUBLISHED, [_DRAWS]))
    return rows


def unlike_published(dataset: str, entries: list[Entry]) -> None:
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
            f"{' and '.join(sorted(differences))}. They are not comparable."
        )
