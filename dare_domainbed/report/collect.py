"""The whole path from folders to boards, with every warning that belongs to them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.report import fairness, provenance, variants
from dare_domainbed.report.leaderboard import (
    Board,
    Rule,
    average_board,
    dataset_board,
    entries_by_dataset,
)
from dare_domainbed.report.published import published_rows, unlike_published
from dare_domainbed.report.records import Run
from dare_domainbed.report.sweeps import Sweeps

EnvNames = Callable[[str], Sequence[str] | None]


def _keep(sweeps: Sweeps, key: str, wanted: Collection[str] | None, spared: str = "") -> None:
    if not wanted:
        return

    def name(run: Run) -> str:
        return variants.algorithm_name(run.args[key])

    present = {name(run) for run in [*sweeps.runs, *sweeps.unfinished]}
    kept = set(map(variants.algorithm_name, wanted))
    for missing in sorted(kept - present):
        raise unknown_name(f"{key} in these runs:", missing, present)
    sweeps.runs = [run for run in sweeps.runs if name(run) in {*kept, spared}]
    sweeps.unfinished = [run for run in sweeps.unfinished if name(run) in {*kept, spared}]


def environment_names(
    dataset: str,
    runs: Sequence[Run],
    declared: EnvNames,
    known: Mapping[Path, provenance.Provenance],
    warnings: list[str],
) -> Sequence[str]:
    n_envs = max(run.n_envs for run in runs)
    names = declared(dataset)
    if names is None:
        recorded = (known[run.folder].images.get(dataset) for run in runs if run.folder in known)
        names = sorted(next(filter(None, recorded), {}))
    if len(names) == n_envs:
        return names
    problem = f"should have {len(names)} domains, but runs have {n_envs}" if names else "is unknown"
    warnings.append(f"The dataset {dataset} {problem}, so its environments are numbered.")
    return [str(env) for env in range(n_envs)]


def _head_warnings(boards: Sequence[Board]) -> list[str]:
    cells = (cell for board in boards for row in board.rows for cell in row.cells)
    faults: dict[str, set[Path]] = defaultdict(set)
    for run in (choice.run for cell in cells for choice in cell.choices.values()):
        source = run.last.get("source")
        if run.last.get("head_converged") is False:
            faults["did not converge"].add(run.folder)
        if isinstance(source, dict) and source.get("matches_its_job") is False:
            faults["come from data or weights that changed after training"].add(run.folder)
    return [
        f"{len(at)} selected head(s) {fault}, such as {min(at)}." for fault, at in faults.items()
    ]


def collect(
    sweeps: Sweeps,
    rules: Sequence[Rule],
    env_names: EnvNames,
    *,
    datasets: Collection[str] | None = None,
    algorithms: Collection[str] | None = None,
    baseline: str | None = None,
    published_latex: str | None = None,
) -> tuple[list[Board], list[str]]:
    if not sweeps.runs:
        raise UserError(" ".join(["There is no finished run to report.", *sweeps.warnings()]))
    _keep(sweeps, "dataset", datasets)
    # A published algorithm may be asked for although it was not run.
    run_here = [a for a in algorithms or () if f"\n{a} " not in (published_latex or "")]
    present = {run.args["algorithm"] for run in sweeps.runs}
    run_here += [a for a in algorithms or () if a in present]
    if algorithms and not run_here:
        raise UserError(
            f"There are no runs of {', '.join(algorithms)} to set the published rows beside. Add "
            f"one of these to --algorithms: {', '.join(sorted(present))}."
        )
    _keep(sweeps, "algorithm", run_here, variants.algorithm_name((baseline or "").split(" (")[0]))

    entries = entries_by_dataset(sweeps)
    unreadable: list[Path] = []
    known = provenance.of_runs(sweeps.runs, unreadable)
    if unreadable:
        sweeps.remarks["unreadable provenance file(s) skipped"] = unreadable
    warnings = sweeps.warnings() + provenance.mixture_warnings(sweeps.runs, known)
    envs = {}
    for dataset, rows in entries.items():
        runs = [run for entry in rows for run in [*entry.runs.values(), *entry.unfinished]]
        envs[dataset] = environment_names(dataset, runs, env_names, known, warnings)
        warnings += fairness.within_dataset(dataset, rows)
    warnings += fairness.across_datasets(entries)

    boards, compared = [], set()
    for rule in rules:
        of_rule = [dataset_board(rule, name, envs[name], rows) for name, rows in entries.items()]
        for board in of_rule:
            if published_latex and (
                rows_there := published_rows(published_latex, board, algorithms)
            ):
                board.rows += rows_there
                compared.add(board.dataset)
        boards += [*of_rule, average_board(of_rule)] if len(of_rule) > 1 else of_rule
    for dataset in entries if published_latex else ():
        absent = [f"DomainBed published no matching rows for {dataset}."]
        warnings += unlike_published(dataset, entries[dataset]) if dataset in compared else absent
    for board in boards:
        board.rank()
    return boards, warnings + _head_warnings(boards)
