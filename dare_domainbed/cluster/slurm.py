"""Submitting runs as job arrays, through submitit."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import NamedTuple

import submitit
import submitit.slurm.slurm
from submitit.core.utils import FailedJobError, FailedSubmissionError

from dare_domainbed.allocation import NEEDS_GPU
from dare_domainbed.cluster import scheduler
from dare_domainbed.cluster.ledger import Context, Ledger, Run
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.scheduler import Array
from dare_domainbed.cluster.task import run_task
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged
from dare_domainbed.patching import swapped

_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit", re.IGNORECASE)
_QUEUE_FULL = re.compile(r"temporarily un(available|able)|queue full", re.IGNORECASE)
# The job may have been accepted all the same.
_NO_ANSWER = re.compile(r"timed out|Zero Bytes|Unexpected missing socket", re.IGNORECASE)
# sbatch's own words, or the bare id that some sites' wrappers print.
_ACCEPTED = re.compile(r"batch job (\d+)(?: on cluster (\S+))?|^(\d+)(?:;(\S+))?\s*$", re.MULTILINE)
# Variables of an allocation that we may be inside of. A new job must not inherit them.
_PREFIXES_OF_AN_ALLOCATION = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_")
_NAMES_OF_AN_ALLOCATION = (
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# A site may give defaults for these, as in SBATCH_ACCOUNT.
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "wckey")


class Submitted(NamedTuple):
    """The ids of the arrays that Slurm took, the runs that a limit left, and its message."""

    jobs: list[str]
    left: list[Run]
    limit: str


def _sbatch_command(given_options: Collection[str]) -> list[str]:
    """Give the words that run sbatch with no trace of our own allocation in its environment.

    A site's default stays, unless it would override one of the `given_options`.
    """
    kept = set(_TO_REACH_SLURM)
    for option in _SITE_DEFAULTS:
        if option not in given_options:
            kept.add(f"SBATCH_{option.upper()}")
    command = ["env"]
    for name in os.environ:
        inherited = name.startswith(_PREFIXES_OF_AN_ALLOCATION) or name in _NAMES_OF_AN_ALLOCATION
        if inherited and name not in kept:
            command += ["-u", name]
    return [*command, "sbatch"]


class _Executor(submitit.SlurmExecutor):
    """submitit's executor, which can also show its batch script and tell where a job went."""

    cluster = ""

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        sbatch = _sbatch_command(self.parameters["additional_parameters"])
        return [*sbatch, str(submission_file_path)]

    @staticmethod
    def _get_job_id_from_submission_command(string: bytes | str) -> str:
        said = string if isinstance(string, str) else string.decode()
        found = _ACCEPTED.search(said)
        if not found:
            raise FailedSubmissionError(f"sbatch gave no job id, but said {said!r}")
        job, cluster, bare_job, bare_cluster = found.groups()
        _Executor.cluster = cluster or bare_cluster or ""
        return job or bare_job

    @classmethod
    def affinity(cls) -> int:
        return 1  # A script can be shown where there is no Slurm.

    def script(self, n_tasks: int) -> str:
        """Give the batch script of an array with this many tasks."""
        self.parameters["map_count"] = n_tasks if n_tasks > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, "")


def _clusters(options: SlurmOptions) -> str:
    """Give the clusters that the jobs are to go to, if that is not left to Slurm."""
    default = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
    return str(options.sbatch.get("clusters", default))


def _site(options: SlurmOptions) -> scheduler.Site:
    """Ask for the configuration of the first cluster that the jobs may go to."""
    first = _clusters(options).partition(",")[0]
    return scheduler.site("" if first == "all" else first)


def _executor(
    folder: Path, token: str, options: SlurmOptions, n_tasks: int, after: Collection[str] = ()
) -> _Executor:
    """Make the executor of one array, which starts once the jobs `after` have ended."""
    # Some requests would else start the task several times, and some sites would not requeue it.
    sbatch = {"ntasks": 1, "requeue": True, **options.sbatch}
    if "no_requeue" in sbatch:
        del sbatch["requeue"]
    clusters = _clusters(options)
    if clusters:
        sbatch["clusters"] = clusters
    if after:
        ours = "afterany:" + ":".join(sorted(after))
        theirs = sbatch.get("dependency")
        sbatch["dependency"] = f"{theirs},{ours}" if theirs else ours
    # srun would inherit --export=NONE, and lose what `setup` has set.
    srun_args = ["--ntasks=1", "--export=ALL", *options.srun_args]
    if "cpus_per_task" in sbatch:  # Some versions of srun do not inherit it.
        srun_args.insert(0, f"--cpus-per-task={sbatch['cpus_per_task']}")
    python = shlex.quote(sys.executable)
    if not options.use_srun:  # The signal then goes to the batch shell, which we must become.
        python = f"exec {python}"
        sbatch["signal"] = f"B:USR2@{options.signal_delay_s}"
    executor = _Executor(folder, python=python)
    executor.update_parameters(
        job_name=f"{options.job_name}-{token}",
        time=None,  # This and wckey would otherwise get submitit's own defaults.
        wckey=None,
        array_parallelism=options.max_concurrent or n_tasks,
        signal_delay_s=options.signal_delay_s,
        stderr_to_stdout=True,
        setup=options.setup or None,
        use_srun=options.use_srun,
        srun_args=srun_args,
        additional_parameters=sbatch,
    )
    return executor


def pack(runs: Sequence[Run], options: SlurmOptions) -> list[list[Run]]:
    """Divide the runs among tasks."""
    size = options.runs_per_task
    return [list(runs[start : start + size]) for start in range(0, len(runs), size)]


def batch_script(sweep: Path, options: SlurmOptions, n_tasks: int) -> str:
    """Give the script that a submission of this many tasks would have."""
    if re.search(r"[%\\\n]", str(sweep.absolute())):
        raise UserError(
            f"Slurm cannot write logs under {sweep.absolute()}: the path has a %, a backslash "
            "or a line break. Choose another output_dir."
        )
    folder = Ledger(sweep).submission_folder("ID")
    return _executor(folder, "ID", options, n_tasks).script(n_tasks)


def objection(sweep: Path, options: SlurmOptions) -> str | None:
    """Ask Slurm, without submitting, why it could never run this request."""
    script = batch_script(sweep, options, 1)
    _site(options)  # It raises if Slurm does not answer.
    command = [*_sbatch_command(options.sbatch), "--test-only"]
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            errors="replace",
            timeout=scheduler.TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise scheduler.SlurmUnreachable("Slurm's sbatch did not answer.") from error
    said = " ".join(done.stderr.split())
    is_temporary = _SUBMIT_LIMIT.search(said) or _QUEUE_FULL.search(said) or "down, drained" in said
    if done.returncode and not is_temporary:
        return said
    return None


def refuse_strays(ledger: Ledger, options: SlurmOptions) -> None:
    """Refuse to launch beside the live jobs of a sweep that has moved away from this folder."""
    submissions = str(ledger.folder.resolve() / "submissions") + os.sep
    strays = set()
    for job, script in scheduler.scripts(_clusters(options)):
        if script.startswith(submissions) and not os.path.exists(os.path.dirname(script)):
            strays.add(job)
    if strays:
        raise UserError(
            f"Slurm job(s) {abridged(sorted(strays))} are alive for a sweep that was in "
            f"{ledger.sweep} and has been moved or removed. Move it back, or cancel them, and then "
            "launch again."
        )


def _submit_array(
    ledger: Ledger,
    tasks: list[list[Run]],
    context: Context,
    options: SlurmOptions,
    after: Collection[str],
    clusters: str,
) -> str:
    """Record the tasks as one submission, give them to Slurm, and give the array's id."""
    submission = ledger.new_submission("slurm", tasks, context, options.max_requeues, clusters)
    folder = ledger.submission_folder(submission.token)
    executor = _executor(folder, submission.token, options, len(tasks), after)
    sweeps = [str(ledger.sweep)] * len(tasks)
    tokens = [submission.token] * len(tasks)
    try:
        with (
            # For an array, submitit makes a second executor, of the class that has this name.
            swapped(submitit.slurm.slurm, "SlurmExecutor", _Executor),
            redirect_stderr(io.StringIO()),  # It prints sbatch's complaint as well as raising it.
        ):
            jobs = executor.map_array(run_task, sweeps, tokens, range(len(tasks)))
    except FailedJobError as error:
        if not _NO_ANSWER.search(str(error)):
            shutil.rmtree(folder)
        raise
    if _Executor.cluster not in ("", clusters):
        submission.slurm_cluster = _Executor.cluster
        ledger.save_submission(submission)
    return jobs[0].job_id.partition("_")[0]


def _requiring_the_gpu(context: Context, options: SlurmOptions) -> Context:
    """Make the tasks fail without a GPU, if they ask Slurm for one and do not hide it."""
    environment = {**context.environment}
    environment.setdefault(NEEDS_GPU, "")
    if options.asks_for_gpu and environment.get("CUDA_VISIBLE_DEVICES") != "":
        environment[NEEDS_GPU] = "1"
    return Context(context.cwd, environment)


def _refusal(said: str, n_accepted: int) -> UserError:
    """Build the error for a submission that Slurm refused, and not for a limit."""
    kept = f" The {n_accepted} array(s) that it accepted stay queued." if n_accepted else ""
    return UserError(
        f"Slurm refused the submission: {said}.{kept} Once that is mended, run the same command "
        "again."
    )


def submit(
    ledger: Ledger,
    runs: Sequence[Run],
    context: Context,
    options: SlurmOptions,
    alive: Mapping[Array, int],
    topping_up: bool = False,
) -> Submitted:
    """Submit the runs as arrays, until all are queued or a limit stops the rest.

    `alive` counts the tasks of this sweep's live arrays. `topping_up` sends only what fits under
    the cap, since more would wait in a chain of tiny arrays.
    """
    site = _site(options)
    clusters = _clusters(options) or site.name
    context = _requiring_the_gpu(context, options)
    cap = options.max_concurrent
    n_alive = sum(alive.values())
    tasks = pack(runs, options)
    held_back = []
    if cap and topping_up:
        room = max(cap - n_alive, 0)
        held_back = tasks[room:]
        tasks = tasks[:room]

    jobs: list[str] = []
    ahead = [array.job for array in alive]
    size = site.largest_array
    limit = ""
    while tasks and size:
        batch = tasks[:size]
        # Slurm's own cap holds for one array, so one that could exceed ours waits for the others.
        waits = cap is not None and n_alive + len(batch) > cap
        try:
            job = _submit_array(ledger, batch, context, options, ahead if waits else (), clusters)
        except (FailedJobError, FailedSubmissionError) as error:
            limit = " ".join(str(error).split())
            if _SUBMIT_LIMIT.search(limit):
                size = len(batch) // 2
                continue
            if _QUEUE_FULL.search(limit):  # Each further try would block for minutes.
                break
            raise _refusal(limit, len(jobs)) from error
        jobs.append(job)
        ahead = [job] if waits else [*ahead, job]
        n_alive += len(batch)
        tasks = tasks[size:]

    left = []
    for task in tasks + held_back:
        left += task
    return Submitted(jobs, left, limit if tasks else "")
