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

from dare_domainbed.checks.context import Preflight
from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Context, Ledger, Run
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout, declarations
from dare_domainbed.notices import plain_warnings, suggest, warn
from dare_domainbed.sweep.launcher import SCRIPT, Launcher, training_module, training_stage
from dare_domainbed.sweep.spec_file import Running
from dare_domainbed.toml_files import convert, read_toml

CONFIG = "DARE_SLURM_CONFIG"
Flags = Mapping[str, str]


def configuration() -> tuple[SlurmOptions, Running]:
    if not os.environ.get(CONFIG):
        return SlurmOptions(), Running()
    path = Path(os.environ[CONFIG]).expanduser()
    table = dict(read_toml(path))
    of_jobs = {key: table.pop(key) for key in Running.__struct_fields__ if key in table}
    (running := convert(of_jobs, Running, str(path))).check()
    if isinstance(table.get("slurm"), dict):  # A spec serves too.
        if table.keys() != {"slurm"} and "datasets" not in table:
            raise UserError(f"{path} has keys outside its [slurm] table. Move them into it.")
        table = table["slurm"]
    for key in table.keys() & set(Running.__struct_fields__):
        raise UserError(f"In {path}, {key} stands under [slurm]. Move it above the tables.")
    return slurm_options(table, str(path)), running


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


def _run(command: str, flags: Flags, running: Running) -> Run:
    name = _folder(flags).name
    shown = ("dataset", "algorithm", "test_envs", "trial_seed", "hparams_seed")
    label = " ".join(f"{key}={flags[key]}" for key in shown if key in flags)
    python = shlex.quote(sys.executable)
    command = re.sub(r"^((?:\w+=\S* )*)python3? ", lambda found: f"{found[1]}{python} ", command)
    if (options := running.options()) and f" -m {SCRIPT} " not in command:
        raise UserError(f"resume and evaluate are for {SCRIPT}, but the command is {command!r}.")
    command = command.replace(f" -m {SCRIPT} ", f" -m {' '.join(training_module(options))} ", 1)
    stated = flags.get("steps", "")
    steps = (
        int(stated) if stated.isdecimal() else declarations.default_steps(flags.get("dataset", ""))
    )
    last_step = steps - 1 if steps else None
    stage = training_stage(["/bin/sh", "-c", command], name, last_step, running.resume)
    return Run(name, label, [stage])


def _swept() -> list[Any]:
    """Give every job of the sweep script, of which it hands a launcher only the new ones."""
    return list(getattr(sys.modules.get("__main__"), "jobs", None) or ())


def _left_unfinished() -> list[str]:
    """Give the commands of this sweep that we submitted before, and that have not finished.

    The sweep script holds them back as "Incomplete", since it cannot tell dead from queued, or
    as "Done" over records that stop short.
    """
    held_back = [job for job in _swept() if getattr(job, "state", "") in ("Incomplete", "Done")]
    if not held_back:
        return []
    ledger = Ledger(Path(held_back[0].output_dir).parent)
    unfinished = {name for name, run in ledger.plan().items() if not ledger.is_finished(run)}
    return [job.command_str for job in held_back if Path(job.output_dir).name in unfinished]


def _preflight(jobs: Sequence[Flags], options: SlurmOptions, running: Running) -> Preflight:
    """The sweep script gives all of its jobs the same data_dir, holdout and `--hparams`."""
    sweep, *others = {_folder(flags).parent for flags in jobs}
    if others:
        raise UserError("The submitit launcher needs all of the jobs' folders side by side.")
    try:
        overrides = dict(json.loads(text := jobs[0].get("hparams") or "{}"))
    except (ValueError, TypeError) as error:
        raise UserError(f"--hparams {text} is not a JSON object: {error}.") from error
    known = {*declarations.builtin_datasets(), *declarations.own_datasets()}
    return Preflight(
        sorted(known & {job.get("dataset", "") for job in jobs}),
        Path(jobs[0].get("data_dir", "")).absolute(),
        float(jobs[0].get("holdout_fraction", DEFAULT_HOLDOUT)),
        sorted({job.get("algorithm", "ERM") for job in jobs}),
        overrides,
        sweep,
        options,
        options=running.options(),
        unlabelled=any(job.get("task") == "domain_adaptation" for job in jobs),
        results={Path(job.output_dir).name for job in _swept()},
    )


def _submit(jobs: Mapping[str, Flags]) -> control.Launched:
    options, running = configuration()
    preflight = _preflight(list(jobs.values()), options, running)
    if not os.environ.get(CONFIG):
        warn(f"{CONFIG} is not set, so no GPU or time is asked for.")
    launcher = Launcher(preflight, Context(os.getcwd(), checkout.worker_environment()), options)
    launched = launcher.launch([_run(command, flags, running) for command, flags in jobs.items()])
    suggest(launched.summary())
    suggest(f"Follow them with: dare-domainbed status {shlex.quote(str(preflight.sweep))}")
    return launched


def launch(commands: Sequence[str]) -> None:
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
