"""Studies as a document, which has every format of the leaderboard."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TypedDict

from dare_domainbed.diagnosis.arms import CHEATING_FULL, CHEATING_PROBE, ERM, HEADS
from dare_domainbed.diagnosis.study import Study, shares_of
from dare_domainbed.diagnosis.verdict import Verdict, verdict
from dare_domainbed.report.boards.board import AVERAGE
from dare_domainbed.report.render.document import Document, ReportTable
from dare_domainbed.report.render.plot import Panel
from dare_domainbed.report.statistics import Estimate, span

Series = Mapping[str, Sequence[Estimate]]  # By name: each held-out domain, and then the average.
_ARMS = (ERM, *HEADS, CHEATING_PROBE, CHEATING_FULL)
_SCORING = (
    "All arms are scored on the held-out domain's out split ({} rows), which none was fitted or "
    "tuned on. T3A-probe and Adaptive-probe saw the inputs of its in split. The cheating arms saw "
    "their labels too, so they are not methods. Error bars and intervals cover only what changes "
    "between trials, not new data."
)
_GEOMETRY_NOTE = (
    "Cosine: between the domains' own classifiers, 1 if they agree. Any whitener moves it, up or "
    "down, so judge each domain's own against the pooled one. Error: the distance from the "
    "held-out domain's true whitener, as a share of its norm, after the best rescaling."
)


class DiagnosisRow(TypedDict):
    """One cell, as a line of CSV."""

    dataset: str
    test_env: str
    arm: str
    mean: float | None
    stderr: float | None
    n_trials: int
    measure: str


@dataclass
class _Parts:
    """What a document has so far."""

    tables: list[ReportTable] = field(default_factory=list)
    rows: list[DiagnosisRow] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)


def _without_empty(series: Series) -> Series:
    kept = {}
    for name, cells in series.items():
        if any(cell.n_trials for cell in cells):
            kept[name] = cells
    return kept


def _table(
    study: Study, title: str, first: str, series: Series, notes: Sequence[str], digits: int = 1
) -> ReportTable:
    """Give a table with a row for each series. `first` is the header above their names."""
    rows = []
    for name, cells in series.items():
        texts = [cell.text(digits) for cell in cells]
        rows.append([name, *texts, span(cell.n_trials for cell in cells)])
    headers = [first, *study.envs, AVERAGE, "Trials"]
    return ReportTable(f"{study.dataset}: {title}", headers, rows, notes)


def _long_rows(study: Study, measure: str, series: Series) -> list[DiagnosisRow]:
    rows = []
    for name, cells in series.items():
        for env, cell in zip([*study.envs, AVERAGE], cells, strict=True):
            row = DiagnosisRow(
                dataset=study.dataset,
                test_env=env,
                arm=name,
                mean=cell.mean,
                stderr=cell.stderr,
                n_trials=cell.n_trials,
                measure=measure,
            )
            rows.append(row)
    return rows


def _add_arms(parts: _Parts, study: Study, found: Verdict) -> None:
    """Add the arms' accuracies, with the verdict below them."""
    own = _without_empty({arm: study.arm(arm) for arm in _ARMS})
    control = _without_empty({f"{arm} (pretrained)": study.control(arm) for arm in _ARMS})
    arms = {**own, **control}
    scoring = _SCORING.format(span(scores.n_scored for scores in study.scores.values()))
    notes = [*found.sentences, scoring, *dict.fromkeys(study.notes)]
    table = _table(study, "features or head?", "Arm", arms, notes)
    parts.tables.append(replace(table, breaks=[len(own)] if control else []))
    parts.rows += _long_rows(study, "accuracy", arms)
    parts.panels.append(Panel(table.title, "Held-out domain", [*study.envs, AVERAGE], arms))


def _add_shares(parts: _Parts, study: Study) -> None:
    shares = shares_of(study)
    series = {"head": shares.head, "features": shares.features}
    parts.tables.append(_table(study, "the shares of the gap, in points", "Share", series, []))
    parts.rows += _long_rows(study, "share", series)


def _add_curve(parts: _Parts, study: Study) -> None:
    """Add the probe's accuracy for each number of labelled rows, if that was measured."""
    counts = study.label_counts()
    if len(counts) < 2:
        return
    curve = {f"{count:,}": study.curve(count) for count in counts}
    notes = []
    ends = zip(study.curve(counts[0]), study.curve(counts[-1]), strict=True)
    if any(first.mean is not None and last.mean is None for first, last in ends):
        notes.append("X: a domain has too few rows for that many labels.")
    title = "the probe, given labelled rows of the held-out domain"
    table = _table(study, title, "Labels", curve, notes)
    parts.tables.append(table)
    by_count = {f"{count} labels": study.curve(count) for count in counts}
    parts.rows += _long_rows(study, "curve", by_count)

    names = list(study.envs)
    if len(names) > 1:  # The average of one domain would hide it.
        names.append(AVERAGE)
    lines = {}
    for index, name in enumerate(names):
        lines[name] = [cells[index] for cells in curve.values()]
    axis = "Labelled rows of the held-out domain"
    parts.panels.append(Panel(table.title, axis, list(curve), lines, counts))


def _add_geometry(parts: _Parts, study: Study) -> None:
    """Add the measures of whitening, if any were taken."""
    names: list[str] = []
    for scores in study.scores.values():
        names += scores.geometry
    series = {name: study.geometry(name) for name in dict.fromkeys(names)}
    if series:
        title = "does whitening align the domains?"
        parts.tables.append(_table(study, title, "Measure", series, [_GEOMETRY_NOTE], digits=3))
        parts.rows += _long_rows(study, "geometry", series)


def diagnosis_document(studies: Sequence[Study], warnings: Sequence[str] = ()) -> Document:
    """Give the whole report, with up to four tables for each study."""
    parts = _Parts()
    verdicts = {}
    for study in studies:
        found = verdict(study)
        verdicts[study.dataset] = asdict(found)
        _add_arms(parts, study, found)
        _add_shares(parts, study)
        _add_curve(parts, study)
        _add_geometry(parts, study)
    extras: dict[str, object] = {"verdicts": verdicts}
    return Document("Features or head?", parts.tables, parts.rows, parts.panels, warnings, extras)
