"""Studies as a document, which has every format of the leaderboard."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from dare_domainbed.diagnosis.arms import CHEATING_FULL, CHEATING_PROBE, ERM, HEADS
from dare_domainbed.diagnosis.study import Study, shares_of
from dare_domainbed.diagnosis.verdict import verdict
from dare_domainbed.report.boards.board import AVERAGE
from dare_domainbed.report.render.document import Document, LongRow, Table
from dare_domainbed.report.render.plot import Panel
from dare_domainbed.report.statistics import Estimate, span

Series = Mapping[str, Sequence[Estimate]]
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


def _measured(series: Series) -> Series:
    return {name: cells for name, cells in series.items() if any(c.n_trials for c in cells)}


def _table(
    study: Study, title: str, first: str, series: Series, notes: Sequence[str], digits: int = 1
) -> Table:
    rows = [
        [name, *(cell.text(digits) for cell in cells), span(cell.n_trials for cell in cells)]
        for name, cells in series.items()
    ]
    headers = [first, *study.envs, AVERAGE, "Trials"]
    return Table(f"{study.dataset}: {title}", headers, rows, notes)


def _long_rows(study: Study, measure: str, series: Series) -> list[LongRow]:
    return [
        {
            "dataset": study.dataset,
            "test_env": env,
            "arm": name,
            "mean": cell.mean,
            "stderr": cell.stderr,
            "n_trials": cell.n_trials,
            "measure": measure,
        }
        for name, cells in series.items()
        for env, cell in zip([*study.envs, AVERAGE], cells, strict=True)
    ]


def diagnosis_document(studies: Sequence[Study], warnings: Sequence[str] = ()) -> Document:
    tables, rows, panels, verdicts = [], [], [], {}
    for study in studies:
        found, columns = verdict(study), [*study.envs, AVERAGE]
        verdicts[study.dataset] = asdict(found)
        own = _measured({arm: study.arm(arm) for arm in _ARMS})
        control = _measured({f"{arm} (pretrained)": study.control(arm) for arm in _ARMS})
        arms = {**own, **control}
        scoring = _SCORING.format(span(one.n_scored for one in study.scores.values()))
        notes = [*found.sentences, scoring, *dict.fromkeys(study.notes)]
        table = _table(study, "features or head?", "Arm", arms, notes)
        tables.append(replace(table, breaks=[len(own)] if control else []))
        rows += _long_rows(study, "accuracy", arms)
        panels.append(Panel(tables[-1].title, "Held-out domain", columns, arms))

        shares = shares_of(study)
        parts = {"head": shares.head, "features": shares.features}
        tables.append(_table(study, "the shares of the gap, in points", "Share", parts, []))
        rows += _long_rows(study, "share", parts)

        counts = study.label_counts()
        if len(counts) > 1:
            curve = {f"{count:,}": study.curve(count) for count in counts}
            title = "the probe, given labelled rows of the held-out domain"
            ragged = study.curve(counts[-1])[-1].mean is None
            notes = ["X: a domain has too few rows for that many labels."] if ragged else []
            tables.append(_table(study, title, "Labels", curve, notes))
            rows += _long_rows(study, "curve", {f"{n} labels": study.curve(n) for n in counts})
            drawn = columns if len(study.envs) > 1 else study.envs  # Or the average hides it.
            lines = {env: [cells[at] for cells in curve.values()] for at, env in enumerate(drawn)}
            axis = "Labelled rows of the held-out domain"
            panels.append(Panel(tables[-1].title, axis, list(curve), lines, counts))

        names = dict.fromkeys(name for one in study.scores.values() for name in one.geometry)
        if shape := {name: study.geometry(name) for name in names}:
            title = "does whitening align the domains?"
            tables.append(_table(study, title, "Measure", shape, [_GEOMETRY_NOTE], digits=3))
            rows += _long_rows(study, "geometry", shape)
    return Document("Features or head?", tables, rows, panels, warnings, {"verdicts": verdicts})
