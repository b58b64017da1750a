"""The parts of the HTML report that follow its tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dare_domainbed.experiments.backbones import Backbones
from dare_domainbed.report.boards.board import Board
from dare_domainbed.report.evidence import curves, hparams
from dare_domainbed.report.evidence.costs import cost_table
from dare_domainbed.report.evidence.protocol import protocol
from dare_domainbed.report.evidence.shown_rows import shown_tables
from dare_domainbed.report.render.document import ChartSection, ReportEvidence
from dare_domainbed.report.views.view import View
from dare_domainbed.store.launches import Launch


def evidence_for(
    boards: Sequence[Board], view: View, backbones: Backbones, launches: Mapping[Path, Launch]
) -> ReportEvidence | None:
    """Give the curves, the hparams, the costs and the protocol, if a row with jobs is shown."""
    tables = shown_tables(boards, view)
    if not tables:
        return None
    learning = {table.dataset: curves.learning_curves(table) for table in tables}
    searches = {table.dataset: hparams.hparam_charts(table) for table in tables}
    sections = [
        ChartSection("Learning curves", curves.NOTE, learning),
        ChartSection("Validation accuracy against each drawn hparam", hparams.NOTE, searches),
    ]
    return ReportEvidence(
        sections, cost_table(tables, backbones), protocol(tables, boards, view, launches)
    )
