"""The `submitit` launcher for DomainBed's own sweep script, which hands it shell commands."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dare_domainbed.checks import stale
from dare_domainbed.checks.context import Preflight
from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Context, Ledger, Run
from dare_domainbed.cluster.options import SlurmOptions, slurm_options
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout, declarations, own_algorithms
from dare_domainbed.loading.choice import FAST, LOADER
from dare_domainbed.notices import plain_warnings, suggest, warn
from dare_domainbed.store.job import Hparams
from dare_domainbed.sweep.editing.setting_aside import interrupted
from dare_domainbed.sweep.editing.stale import SweepContents, describe
from dare_domainbed.sweep.launcher import SCRIPT, Launcher, training_module, training_stage
from dare_domainbed.sweep.spec_file import TrainingOptions
from dare_domainbed.toml_files import convert, read_toml

CONFIG = "DARE_SLURM_CONFIG"
Flags = Mapping[str, str]  # Those of one command, by their names without the dashes.
_FLAGS_IN_A_LABEL = ("dataset", "algorithm", "test_envs", "trial_seed", "hparams_seed")
# A command's `python`, after any variables that it sets.
_PYTHON = re.compile(r"^(?P<variables>(?:\w+=\S* )*)python3? ")


class Configuration(NamedTuple):
    """What the file that `DARE_SLURM_CONFIG` names says."""

    slurm: SlurmOptions
    training: TrainingOptions


def configuration() -> Configuration:
    """Read that file. It holds Slurm's options, bare or under `[slurm]`, so a spec serves too."""
    if not os.environ.get(CONFIG):
        return Configuration(SlurmOptions(), TrainingOptions())
    path = Path(os.environ[CONFIG]).expanduser()
    table = read_toml(path)
    of_training = {}
    for key in TrainingOptions.__struct_fields__:
        if key in table:
            of_training[key] = table.pop(key)
    training = convert(of_training, TrainingOptions, str(path))
    training.check()
    if isinstance(table.get("slurm"), dict):
        is_a_spec = "datasets" in table
        if table.keys() != {"slurm"} and not is_a_spec:
            raise UserError(f"{path} has keys outside its [slurm] table. Move them into it.")
        table = table["slurm"]
    for key in TrainingOptions.__struct_fields__:
        if key in table:
            raise UserError(f"In {path}, {key} stands under [slurm]. Move it above the tables.")
    return Configuration(slurm_options(table, str(path)), training)


def _flags(command: str) -> Flags:
    """Read the flags of a training command."""
    words_by_flag: dict[str, list[str]] = {}
    words: list[str] = []
    for word in shlex.split(command):
        if word.startswith("--"):
            words = []
            words_by_flag[word.removeprefix("--")] = words
        else:
            words.append(word)
    if not words_by_flag.get("output_dir"):
        raise UserError(f"The submitit launcher needs an --output_dir in the command {command!r}.")
    return {name: " ".join(words) for name, words in words_by_flag.items()}


def _folder(flags: Flags) -> Path:
    return Path(flags["output_dir"]).absolute()


def _last_step(flags: Flags) -> int | None:
    """Give the step that the job must reach, if that is known."""
    steps: int | None
    if flags.get("steps", "").isdecimal():
        steps = int(flags["steps"])
    else:
        steps = declarations.default_steps(flags.get("dataset", ""))
    return steps - 1 if steps else None


def _run(command: str, flags: Flags, training: TrainingOptions) -> Run:
    """Make a run of a command, with this Python, and with our wrapper if the options need it."""
    python = shlex.quote(sys.executable)
    command = _PYTHON.sub(lambda match: f"{match['variables']}{python} ", command)
    options = training.wrapper_options()
    if options and f" -m {SCRIPT} " not in command:
        raise UserError(
            f"resume, evaluate and tensorboard are for {SCRIPT}, but the command is {command!r}."
        )
    command = command.replace(f" -m {SCRIPT} ", f" -m {' '.join(training_module(options))} ", 1)
    name = _folder(flags).name
    label = " ".join(f"{key}={flags[key]}" for key in _FLAGS_IN_A_LABEL if key in flags)
    stage = training_stage(["/bin/sh", "-c", command], name, _last_step(flags), training.resume)
    return Run(name, label, [stage])


def _jobs_of_the_script() -> list[Any]:
    """Give every job of the sweep script, of which it hands a launcher only the new ones."""
    return list(getattr(sys.modules.get("__main__"), "jobs", None) or ())


def _left_unfinished() -> list[str]:
    """Give the commands of this sweep that we submitted before, and that have not finished.

    The sweep script holds them back as "Incomplete", since it cannot tell dead from queued, or
    as "Done" over records that stop short.
    """
    held_back = []
    for job in _jobs_of_the_script():
        if getattr(job, "state", "") in ("Incomplete", "Done"):
            held_back.append(job)
    if not held_back:
        return []
    ledger = Ledger(Path(held_back[0].output_dir).parent)
    unfinished = {name for name, run in ledger.plan().items() if not ledger.is_finished(run)}
    return [job.command_str for job in held_back if Path(job.output_dir).name in unfinished]


def _overrides(flags: Flags) -> Hparams:
    """Read a command's `--hparams`."""
    text = flags.get("hparams") or "{}"
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise UserError(f"--hparams {text} is not a JSON object: {error}.") from error


def _with_the_fast_loader(jobs: Mapping[str, Flags]) -> dict[str, Flags]:
    """Add that loader to each command's hparams. The script takes the last `--hparams`."""
    changed = {}
    for command, flags in jobs.items():
        hparams = json.dumps({**_overrides(flags), LOADER: FAST}, sort_keys=True)
        longer = f"{command} --hparams {shlex.quote(hparams)}"
        changed[longer] = _flags(longer)
    return changed


def _preflight(jobs: Sequence[Flags], configured: Configuration) -> Preflight:
    """Describe the jobs for the checks. The script gives all one data_dir, holdout and hparams."""
    sweeps = {_folder(flags).parent for flags in jobs}
    if len(sweeps) > 1:
        raise UserError("The submitit launcher needs all of the jobs' folders side by side.")
    known_datasets = {*declarations.builtin_datasets(), *declarations.own_datasets()}
    return Preflight(
        datasets=sorted(known_datasets & {flags.get("dataset", "") for flags in jobs}),
        data_dir=Path(jobs[0].get("data_dir", "")).absolute(),
        holdout_fraction=float(jobs[0].get("holdout_fraction", DEFAULT_HOLDOUT)),
        algorithms=sorted({flags.get("algorithm", "ERM") for flags in jobs}),
        overrides=_overrides(jobs[0]),
        sweep=sweeps.pop(),
        slurm=configured.slurm,
        options=configured.training.wrapper_options(),
        unlabelled=any(flags.get("task") == "domain_adaptation" for flags in jobs),
        results={Path(job.output_dir).name for job in _jobs_of_the_script()},
    )


def _refuse_stale_jobs(preflight: Preflight) -> None:
    """Refuse to add to rows whose code has been edited. The sweep script has no flag to answer."""
    contents = SweepContents(preflight.sweep)
    if interrupted(contents.sweep):
        raise UserError(f"A --redo in {contents.sweep} was interrupted. Launch its spec again.")
    trainable = own_algorithms.known_algorithms(preflight.algorithms)
    stale_jobs = contents.stale_jobs(set(preflight.algorithms) & set(trainable))
    if stale_jobs:
        raise UserError(
            f"{describe(contents, stale_jobs)} Restore the code, or choose a new --output_dir. Or "
            "give `dare-domainbed launch` a spec of this sweep, with --redo or --keep."
        )


def _submit(jobs: Mapping[str, Flags]) -> control.Launched:
    """Check these commands, and submit those that are neither finished nor alive."""
    if not jobs:
        return control.Launched(n_done=0, n_alive=0, n_started=0)
    configured = configuration()
    if configured.training.loader == FAST:
        jobs = _with_the_fast_loader(jobs)
    preflight = _preflight(list(jobs.values()), configured)
    if not os.environ.get(CONFIG):
        warn(f"{CONFIG} is not set, so no GPU or time is asked for.")
    runs = [_run(command, flags, configured.training) for command, flags in jobs.items()]
    context = Context(os.getcwd(), checkout.worker_environment())
    launcher = Launcher(preflight, context, configured.slurm)
    _refuse_stale_jobs(preflight)
    launcher.check_finished_jobs()
    stale.remember_code(preflight)
    launched = launcher.launch(runs)
    suggest(launched.summary())
    suggest(f"Follow them with: dare-domainbed status {shlex.quote(str(preflight.sweep))}")
    return launched


def launch(commands: Sequence[str]) -> None:
    """Submit the sweep script's commands to Slurm. On a refusal, end the script with status 2."""
    not_submitted: list[Path] = []
    try:
        with plain_warnings():
            jobs = {command: _flags(command) for command in commands}
            not_submitted = [_folder(flags) for flags in jobs.values()]
            for command in _left_unfinished():
                jobs[command] = _flags(command)
            launched = _submit(jobs)
        left_out = {run.name for run in launched.left}
        not_submitted = [folder for folder in not_submitted if folder.name in left_out]
        if left_out:
            raise UserError(launched.advice())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        # The sweep script made these empty folders, and would next time take them for jobs.
        for folder in not_submitted:
            with suppress(OSError):
                folder.rmdir()
