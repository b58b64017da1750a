"""`launch`: running what is missing of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dare_domainbed.arguments import (
    PathLike,
    as_optional_path,
    as_path,
    as_texts,
    check_choice,
)
from dare_domainbed.checks import stale
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.preparing import announced
from dare_domainbed.errors import UserError
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import suggest, warn
from dare_domainbed.probing.run import record_revisions
from dare_domainbed.store import head_folders, same_code
from dare_domainbed.sweep.dry_run import DryRun, describe
from dare_domainbed.sweep.editing import setting_aside
from dare_domainbed.sweep.editing.changes import Changes, find_changes
from dare_domainbed.sweep.editing.keep import statements_to_keep
from dare_domainbed.sweep.launcher import Launcher
from dare_domainbed.sweep.plan import Plan, plan
from dare_domainbed.sweep.spec import Spec, read_spec
from dare_domainbed.sweep.spec_file import CLUSTERS, DEVICES
from dare_domainbed.sweep.status import SweepStatus
from dare_domainbed.sweep.stored_heads import heads_to_refit, retire_those_lacking_a_prior


@dataclass(frozen=True)
class LaunchResult:
    """What a launch found, and what it started."""

    output_dir: Path
    selection: list[str]
    """The selection rules that the spec has jobs for."""
    n_started: int
    n_done_earlier: int
    n_alive_earlier: int
    slurm_jobs: list[str]
    summary: str
    """Those four in a sentence."""
    status: SweepStatus | None = None
    """How the spec's runs have ended. It is None if the launch has not waited for them."""


class SubmitLimitError(UserError):
    """Slurm has not accepted every run. Those in `launched` stay queued."""

    launched: LaunchResult


@isolated()
def launch(
    spec: PathLike,
    *,
    cluster: str | None = None,
    data_dir: PathLike | None = None,
    output_dir: PathLike | None = None,
    device: str | None = None,
    redo: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    dry_run: bool = False,
    wait: bool = False,
) -> LaunchResult | DryRun:
    """Run what is missing of a sweep, as `dare-domainbed launch` does.

    It checks the spec and the data, and starts the runs that are not finished, running or queued.
    On this machine it waits for them. A run that fails raises nothing: it gives a warning, and the
    result's `status` says why.

    Parameters
    ----------
    spec : the sweep's TOML file.
    cluster : "slurm" or "local". By default, the spec's.
    data_dir : the folder of DomainBed's datasets, in place of the spec's.
    output_dir : the sweep's folder, in place of the spec's.
    device : "auto", "cpu" or "cuda". By default, the spec's.
    redo : rows to make again, each with its variants and the heads on it. Their live jobs are
        cancelled, and their results are set aside in `_dare/replaced`.
    keep : rows whose code was edited in a way that changes no result.
    dry_run : only find what would be done, and write nothing.
    wait : follow the Slurm jobs until they end.

    Returns
    -------
    LaunchResult
        It has `output_dir`, `n_started`, `n_done_earlier`, `n_alive_earlier` and `slurm_jobs`. If
        the launch has waited, its `status` is what `status` gives for the spec's runs.
    DryRun
        With `dry_run`. It has `backbones_to_train`, `backbones_to_reuse`, `n_heads`, `n_runs`,
        `n_done`, Slurm's `batch_script`, and the `refusal` that the launch would give.

    Examples
    --------
    >>> from dare_domainbed import launch
    >>> launch("spec.toml", output_dir="elsewhere", dry_run=True).backbones_to_train
    {'ERM': 1}
    >>> launch("spec.toml").status.is_done
    True
    """
    if cluster is not None:
        check_choice("cluster", cluster, CLUSTERS)
    if device is not None:
        check_choice("device", device, DEVICES)
    checked = read_spec(
        as_path("spec", spec),
        as_optional_path("--data_dir", data_dir),
        as_optional_path("--output_dir", output_dir),
    )
    checked.file.device = device or checked.file.device
    cluster = cluster or checked.file.cluster
    redone = as_texts("--redo", redo)
    if not dry_run:
        setting_aside.finish_interrupted(Ledger(checked.output_dir))
    kept = statements_to_keep(checked, as_texts("--keep", keep), redone)
    with same_code.assumed(checked.output_dir.absolute(), kept):
        planned = plan(checked)
        changes = find_changes(checked, planned, kept, redone)
        launcher = planned.launcher(checked, cluster)
        if dry_run:
            return describe(checked, planned, cluster, launcher, changes)
        changes.refuse_stale_jobs()
    with announced(launcher.ledger):
        _make_changes(changes, planned, launcher)
        if changes.redos:  # Jobs that lay in folders of another launcher's naming have gone.
            planned = plan(checked)
        _set_outdated_heads_aside(planned, launcher)
        return _start_and_follow(checked, planned, launcher, cluster, wait)


def _make_changes(changes: Changes, planned: Plan, launcher: Launcher) -> None:
    """Carry out `--keep` and `--redo`, unless the launch is refused. Then nothing is touched."""
    launcher.check_finished_jobs(changes.ledger.gone)
    if changes.redos:
        launcher.check(planned.unfinished_runs(changes.ledger, ()), changes.ledger)
    for statement in changes.kept:
        same_code.write(launcher.ledger.sweep, statement)
    for sentence in changes.sentences():
        suggest(sentence)
    for redo in changes.redos:
        setting_aside.carry_out(launcher.ledger, redo)
    stale.remember_code(launcher.preflight)


def _set_outdated_heads_aside(planned: Plan, launcher: Launcher) -> None:
    """Set aside the heads that must be fitted again, and note the revisions that are asked for."""
    sweep = launcher.ledger.sweep
    head_folders.retire(planned.outdated_heads(sweep))
    retire_those_lacking_a_prior(planned.heads)
    record_revisions(planned.rows, sweep)
    _set_earlier_recipes_aside(planned, launcher)


def _set_earlier_recipes_aside(planned: Plan, launcher: Launcher) -> None:
    """Set aside the heads that their rows cannot keep, unless the checks refuse to refit them."""
    ledger = launcher.ledger
    to_refit = heads_to_refit(planned.heads, ledger)
    if not to_refit:
        return
    launcher.check(planned.unfinished_runs(ledger, to_refit))
    with ledger.lock():  # Another launch may have done it during the checks.
        head_folders.retire(heads_to_refit(planned.heads, ledger))


def _start_and_follow(
    spec: Spec, planned: Plan, launcher: Launcher, cluster: str, wait: bool
) -> LaunchResult:
    """Start the missing runs. Unless they go on in the background, see how they end."""
    launched = launcher.launch(planned.runs)
    result = LaunchResult(
        output_dir=spec.output_dir,
        selection=spec.file.selection,
        n_started=launched.n_started,
        n_done_earlier=launched.n_done,
        n_alive_earlier=launched.n_alive,
        slurm_jobs=launched.jobs,
        summary=launched.summary(),
    )
    was_finished = launched.n_done == len(planned.runs)
    runs_go_on = not was_finished and (cluster == "slurm" or launched.n_alive > 0)
    if runs_go_on and not wait:
        if launched.left:
            error = SubmitLimitError(launched.advice())
            error.launched = result
            raise error
        return result
    if runs_go_on:
        suggest(f"{result.summary} Waiting for them to end.")
    survey = launcher.follow(planned.runs, launched.left)
    status = SweepStatus.of(survey, {run.name: run.label for run in planned.runs})
    if not status.is_done:
        n_unfinished = len(status.runs) - status.counts["done"]
        warn(f"{n_unfinished:,} of the sweep's {len(status.runs):,} runs did not finish.")
    return replace(result, status=status)
