"""Runs and selection rules -> ranked rows of cells."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.report import variants
from dare_domainbed.report.records import Record, Run
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.report.sweeps import Sweeps

AVERAGE = "Avg"
RULES = ("train_domain", "leave_one_out", "oracle")


@dataclass(frozen=True)
class Rule:
    key: str
    title: str
    select: Callable[[list[Record], int], tuple[Record, int] | None]
    """(one trial's records, test env) -> the chosen record, and the number of draws."""


@dataclass(frozen=True)
class Choice:
    run: Run
    step: int
    n_draws: int


@dataclass(frozen=True)
class Cell:
    estimate: Estimate
    choices: Mapping[int, Choice] = field(default_factory=dict)
    why_empty: str = ""


@dataclass
class Row:
    label: str
    algorithm: str
    cells: list[Cell]
    average: Estimate
    unranked: str = ""
    """Why the row stands apart from the ranking, if it does."""
    draws: Sequence[int] = ()
    fixed: Sequence[str] = ()

    def estimates(self) -> list[Estimate]:
        return [*(cell.estimate for cell in self.cells), self.average]


@dataclass
class Board:
    """One dataset under one rule; or, with `dataset == AVERAGE`, a column for each dataset."""

    rule: Rule
    dataset: str
    columns: Sequence[str]
    rows: list[Row]

    def rank(self) -> None:
        self.rows.sort(key=lambda r: (r.unranked, r.average.mean is None, -(r.average.mean or 0)))


@dataclass
class Entry:
    """The runs of one row on one dataset."""

    label: str
    settings: variants.Settings
    runs: dict[tuple[int, int, frozenset[int]], Run] = field(default_factory=dict)
    unfinished: list[Run] = field(default_factory=list)

    def any_run(self) -> Run:
        return next(iter([*self.runs.values(), *self.unfinished]))


def entries_by_dataset(sweeps: Sweeps) -> dict[str, list[Entry]]:
    every = [*sweeps.runs, *sweeps.unfinished]
    settings = [variants.settings(run) for run in every]
    labels = variants.row_labels(every, settings)
    left_out = set(map(id, sweeps.unfinished))
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    repeats: list[Path] = []
    ordered = sorted(zip(every, labels, settings, strict=True), key=lambda x: not x[0].finished)
    for run, label, one in ordered:
        entry = entries[run.args["dataset"]].setdefault(label, Entry(label, one))
        job = run.args["trial_seed"], run.args["hparams_seed"], frozenset(run.args["test_envs"])
        if id(run) in left_out:
            entry.unfinished.append(run)
        elif entry.runs.setdefault(job, run) is not run:
            repeats.append(run.folder)
    if repeats:
        remark = "run(s) skipped that repeat another's trial, draw, test envs and settings"
        sweeps.remarks[remark] = repeats
    return {name: [rows[label] for label in sorted(rows)] for name, rows in sorted(entries.items())}


def _why_empty(entry: Entry, env: int) -> str:
    if any(env in run.args["test_envs"] for run in entry.unfinished):
        return "runs are unfinished; finish them, or pass --include_unfinished"
    if not any(test_envs == {env} for _, _, test_envs in entry.runs):
        return "no run holds out that domain alone; launch one with it as the only test env"
    return (
        "leave-one-out needs the two-env runs of the same draw and step; sweep without "
        "--single_test_envs, or list leave_one_out in the spec"
    )


def _cell(entry: Entry, env: int, rule: Rule) -> Cell:
    by_trial: dict[int, list[Record]] = defaultdict(list)
    for (trial, _, test_envs), run in entry.runs.items():
        if env in test_envs:
            by_trial[trial] += run.checkpoints
    accuracies, choices = {}, {}
    for trial, records in sorted(by_trial.items()):
        if selected := rule.select(records, env):
            record, n_draws = selected
            run = entry.runs[trial, record["args"]["hparams_seed"], frozenset([env])]
            accuracies[trial] = 100 * record[f"env{env}_in_acc"]
            choices[trial] = Choice(run, record["step"], n_draws)
    return Cell(Estimate.of(accuracies), choices, "" if choices else _why_empty(entry, env))


def dataset_board(rule: Rule, dataset: str, envs: Sequence[str], entries: list[Entry]) -> Board:
    rows = []
    for entry in entries:
        run = entry.any_run()
        cells = [_cell(entry, env, rule) for env in range(len(envs))]
        rows.append(
            Row(
                entry.label,
                variants.algorithm_name(run.args["algorithm"]),
                cells,
                Estimate.average([cell.estimate for cell in cells]),
                "uses test inputs" if run.last.get("uses_test_inputs") else "",
                [choice.n_draws for cell in cells for choice in cell.choices.values()],
                variants.fixed_for(entry.label, entry.settings),
            )
        )
    return Board(rule, dataset, envs, rows)


def average_board(boards: Sequence[Board]) -> Board:
    by_label = [{row.label: row for row in board.rows} for board in boards]
    rows = []
    for label, model in {label: row for found in by_label for label, row in found.items()}.items():
        cells, draws = [], []
        for found in by_label:
            if label not in found:
                cells.append(Cell(Estimate(), why_empty="it has no runs on that dataset"))
                continue
            average = found[label].average
            why = "domains are missing; see that dataset's table" if average.mean is None else ""
            cells.append(Cell(average, why_empty=why))
            draws += list(found[label].draws)
        average = Estimate.average([cell.estimate for cell in cells])
        rows.append(Row(label, model.algorithm, cells, average, model.unranked, draws))
    return Board(boards[0].rule, AVERAGE, [board.dataset for board in boards], rows)
