"""The `submitit` launcher for DomainBed's own sweep script, which hands it shell commands."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Stage
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.errors import UserError, plain_warnings, unknown_name
from dare_domainbed.findings import enforce
from dare_domainbed.host import checkout, declarations, preflight
from dare_domainbed.host.hparams import check_job, check_training
from dare_domainbed.host.weight_cache import check_weights
from dare_domainbed.report import provenance
from dare_domainbed.report.records import RESULTS
from dare_domainbed.toml_files import read_toml

CONFIG = "DARE_SLURM_CONFIG"
Flags = Mapping[str, str]


def configured_options() -> SlurmOptions:
    if not os.environ.get(CONFIG):
        return SlurmOptions()
    path = Path(os.environ[CONFIG]).expanduser()
    table = read_toml(path)
    if isinstance(table.get("slurm"), dict):  # A spec serves too.
        if table.keys() != {"slurm"} and "datasets" not in table:
            raise UserError(f"{path} has keys outside its [slurm] table. Move them into it.")
        table = table["slurm"]
    return slurm_options(table, str(path))


def _flags(command: str) -> Flags:
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in shlex.split(command):
        if word.startswith("--"):
            current = values[word[2:]] = []
        else:
            current.append(word)
    if not values.get("output_dir"):
        raise UserError(f"The submitit launcher needs an --output_dir in the command {command!r}.")
    return {name: " ".join(words) for name, words in values.items()}


def _folder(flags: Flags) -> Path:
    return Path(flags["output_dir"]).absolute()


def _run(command: str, flags: Flags) -> Run:
    name = _folder(flags).name
    shown = ("dataset", "algorithm", "test_envs", "trial_seed", "hparams_seed")
    label = " ".join(f"{key}={flags[key]}" for key in shown if key in flags)
    python = shlex.quote(sys.executable)
    command = re.sub(r"^((?:\w+=\S* )*)python3? ", lambda found: f"{found[1]}{python} ", command)
    return Run(
        name, label, [Stage(["/bin/sh", "-c", command], [f"{name}/done"], f"{name}/{RESULTS}")]
    )


def _left_unfinished() -> list[str]:
    """Give the commands of this sweep that we submitted before, and that have not finished.

    The sweep script holds them back as "Incomplete", since it cannot tell dead from queued.
    """
    jobs = getattr(sys.modules.get("__main__"), "jobs", None)
    incomplete = [job for job in jobs or () if getattr(job, "state", "") == "Incomplete"]
    ours = Ledger(Path(incomplete[0].output_dir).parent).plan() if incomplete else {}
    return [job.command_str for job in incomplete if Path(job.output_dir).name in ours]


def _check(jobs: Sequence[Flags]) -> dict[str, Any]:
    algorithms, registry = checkout.load("algorithms"), checkout.load("hparams_registry")
    kinds = {(j.get("dataset", ""), j.get("algorithm", "ERM"), j.get("hparams")) for j in jobs}
    findings = []
    for dataset, algorithm, text in kinds:
        try:
            overrides = dict(json.loads(text or "{}"))
        except (ValueError, TypeError) as error:
            raise UserError(f"--hparams {text} is not a JSON object: {error}.") from error
        try:
            algorithms.get_algorithm_class(algorithm)
        except NotImplementedError:
            raise unknown_name("algorithm", algorithm, algorithms.ALGORITHMS) from None
        check_job(algorithm, overrides)
        check_training({**registry.default_hparams(algorithm, dataset), **overrides})
        findings += check_weights(dataset, overrides)
    enforce(findings)
    known = {*declarations.builtin_datasets(), *declarations.own_datasets()}
    datasets = sorted(known & {dataset for dataset, _, _ in kinds})
    data_dir = Path(jobs[0].get("data_dir", "")).absolute()
    return preflight.checked_facts(datasets, data_dir, float(jobs[0].get("holdout_fraction", 0.2)))


def _submit(jobs: Mapping[str, Flags]) -> control.Launched:
    sweep, *others = {_folder(flags).parent for flags in jobs.values()}
    if others:
        raise UserError("The submitit launcher needs all of the jobs' folders side by side.")
    options = configured_options()
    if not os.environ.get(CONFIG):
        print(f"warning: {CONFIG} is not set, so no GPU or time is asked for.", file=sys.stderr)

    def before_starting(runs: Sequence[Run]) -> None:
        facts = _check(list(jobs.values()))
        enforce([preflight.check_slurm(sweep, options)])
        provenance.record(sweep, facts, (run.name for run in runs))

    runs = [_run(command, flags) for command, flags in jobs.items()]
    context = Context(os.getcwd(), checkout.worker_environment())
    launched = control.launch(Ledger(sweep), runs, context, options, before_starting)
    print(launched.summary(), file=sys.stderr)
    print(f"Follow them with: dare-domainbed status {shlex.quote(str(sweep))}", file=sys.stderr)
    return launched


def submitit_launcher(commands: Sequence[str]) -> None:
    unsent: list[Flags] = []
    try:
        with plain_warnings():
            jobs = {command: _flags(command) for command in commands}
            unsent = list(jobs.values())
            jobs.update({command: _flags(command) for command in _left_unfinished()})
            launched = _submit(jobs) if jobs else control.Launched(0, 0, 0)
        left = {run.name for run in launched.left}
        unsent = [flags for flags in unsent if _folder(flags).name in left]
        if left:
            raise UserError(launched.advice())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        # The sweep script made these empty folders, and would next time take them for jobs.
        for flags in unsent:
            with suppress(OSError):
                _folder(flags).rmdir()


def extend(launchers: Any) -> None:
    launchers.REGISTRY.setdefault("submitit", submitit_launcher)
