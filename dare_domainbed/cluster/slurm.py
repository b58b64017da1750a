"""Submitting runs as job arrays, through submitit."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import msgspec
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
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation", "wckey")


class _Executor(submitit.SlurmExecutor):
    """submitit's executor, which can also show its batch script and tell where a job went."""

    cluster = ""

    @staticmethod
    def _get_job_id_from_submission_command(string: bytes | str) -> str:
        said = string if isinstance(string, str) else string.decode()
        if not (found := _ACCEPTED.search(said)):
            raise FailedSubmissionError(f"sbatch gave no job id, but said {said!r}")
        _Executor.cluster = found[2] or found[4] or ""
        return found[1] or found[3]

    @classmethod
    def affinity(cls) -> int:
        return 1  # A script can be shown where there is no Slurm.

    def script(self, n_tasks: int) -> str:
        self.parameters["map_count"] = n_tasks if n_tasks > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, "")


def _clusters(options: SlurmOptions) -> str:
    """Give those that the jobs are to go to, if that is not left to Slurm."""
    default = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
    return str(options.sbatch.get("clusters", default))


def _site(options: SlurmOptions) -> scheduler.Site:
    first = _clusters(options).partition(",")[0]
    return scheduler.site("" if first == "all" else first)


def _executor(
    folder: Path, token: str, options: SlurmOptions, n_tasks: int, after: Collection[str] = ()
) -> _Executor:
    # Some requests would else start the task several times, and some sites would not requeue it.
    sbatch = {"ntasks": 1, "requeue": True, **options.sbatch}
    if "no_requeue" in sbatch:
        del sbatch["requeue"]
    if clusters := _clusters(options):
        sbatch["clusters"] = clusters
    if after:
        ours = "afterany:" + ":".join(sorted(after))
        sbatch["dependency"] = ",".join(filter(None, [sbatch.get("dependency"), ours]))
    # srun would inherit --export=NONE, and lose what `setup` has set.
    srun_args = ["--ntasks=1", "--export=ALL", *options.srun_args]
    if "cpus_per_task" in sbatch:  # Some versions of srun do not inherit it.
        srun_args.insert(0, f"--cpus-per-task={sbatch['cpus_per_task']}")
    python = shlex.quote(sys.executable)
    if not options.use_srun:  # The signal then goes to the batch shell, which we must become.
        python, sbatch["signal"] = f"exec {python}", f"B:USR2@{options.signal_delay_s}"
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
    size = options.runs_per_task
    return [list(runs[start : start + size]) for start in range(0, len(runs), size)]


def batch_script(sweep: Path, options: SlurmOptions, n_tasks: int) -> str:
    if re.search(r"[%\\\n]", str(sweep.absolute())):
        raise UserError(
            f"Slurm cannot write logs under {sweep.absolute()}: the path has a %, a backslash "
            "or a line break. Choose another output_dir."
        )
    folder = Ledger(sweep).submission_folder("ID")
    return _executor(folder, "ID", options, n_tasks).script(n_tasks)


@contextmanager
def _submitting_environment(options: SlurmOptions) -> Iterator[None]:
    """Hide the allocation that we may be inside of, but not how to reach and use the cluster."""
    defaults = [f"SBATCH_{key.upper()}" for key in _SITE_DEFAULTS if key not in options.sbatch]
    needed = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", *defaults)
    kept = {name: os.environ[name] for name in needed if name in os.environ}
    devices = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    with submitit.helpers.clean_env(devices):
        os.environ.update(kept)
        yield


def objection(sweep: Path, options: SlurmOptions) -> str | None:
    """Ask Slurm, without submitting, why it could never run this request."""
    script = batch_script(sweep, options, 1)
    _site(options)  # It raises if Slurm does not answer.
    with _submitting_environment(options):
        command = ["sbatch", "--test-only"]
        done = subprocess.run(command, input=script, capture_output=True, errors="replace")
    said = " ".join(done.stderr.split())
    passing = _SUBMIT_LIMIT.search(said) or _QUEUE_FULL.search(said) or "down, drained" in said
    return said if done.returncode and not passing else None


def refuse_strays(ledger: Ledger, options: SlurmOptions) -> None:
    """Jobs of a sweep that has moved away from here would run beside the new ones."""
    submissions = str(ledger.folder.resolve() / "submissions") + os.sep
    strays = {
        job
        for job, script in scheduler.scripts(_clusters(options))
        if script.startswith(submissions) and not os.path.exists(os.path.dirname(script))
    }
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
    submission = ledger.new_submission("slurm", tasks, context, options.max_requeues, clusters)
    token, folder = submission.token, ledger.submission_folder(submission.token)
    executor = _executor(folder, token, options, len(tasks), after)
    arguments = [str(ledger.sweep)] * len(tasks), [token] * len(tasks), range(len(tasks))
    # For an array, submitit makes a second executor, of the class that has this name.
    ours = swapped(submitit.slurm.slurm, "SlurmExecutor", _Executor)
    try:
        # submitit prints sbatch's complaint as well as raising it.
        with _submitting_environment(options), redirect_stderr(io.StringIO()), ours:
            job = executor.map_array(run_task, *arguments)[0].job_id.partition("_")[0]
    except FailedJobError as error:
        if not _NO_ANSWER.search(str(error)):
            shutil.rmtree(folder)
        raise
    if _Executor.cluster not in ("", clusters):
        submission.slurm_cluster = _Executor.cluster
        ledger.save_submission(submission)
    return job


def submit(
    ledger: Ledger,
    runs: Sequence[Run],
    context: Context,
    options: SlurmOptions,
    alive: Mapping[Array, int],
    topping_up: bool = False,
) -> tuple[list[str], list[Run], str]:
    """Give the ids of the arrays that Slurm took, the runs that a limit left, and its message.

    `alive` counts the tasks of this sweep's live arrays. `topping_up` sends only what fits under
    the cap, since more would wait in a chain of tiny arrays.
    """
    site, cap, n_alive = _site(options), options.max_concurrent, sum(alive.values())
    asked = options.asks_for_gpu and context.environment.get("CUDA_VISIBLE_DEVICES") != ""
    gpu = {NEEDS_GPU: "1" if asked else context.environment.get(NEEDS_GPU, "")}
    context = msgspec.structs.replace(context, environment={**context.environment, **gpu})
    tasks, size = pack(runs, options), site.largest_array
    room = max(cap - n_alive, 0) if cap and topping_up else len(tasks)
    tasks, beyond = tasks[:room], tasks[room:]
    jobs: list[str] = []
    ahead, limit, clusters = [array.job for array in alive], "", _clusters(options) or site.name
    while tasks and size:
        # Slurm's own cap holds for one array, so one that could exceed ours waits for the others.
        waits = bool(cap and n_alive + len(tasks[:size]) > cap)
        try:
            after = ahead if waits else ()
            jobs.append(_submit_array(ledger, tasks[:size], context, options, after, clusters))
            ahead = jobs[-1:] if waits else [*ahead, jobs[-1]]
            n_alive, tasks = n_alive + len(tasks[:size]), tasks[size:]
        except (FailedJobError, FailedSubmissionError) as error:
            limit = " ".join(str(error).split())
            if _SUBMIT_LIMIT.search(limit):
                size = min(size, len(tasks)) // 2
            elif _QUEUE_FULL.search(limit):  # Each further try would block for minutes.
                break
            else:
                kept = f" The {len(jobs)} array(s) that it accepted stay queued." if jobs else ""
                raise UserError(
                    f"Slurm refused the submission: {limit}.{kept} Once that is mended, run the "
                    "same command again."
                ) from error
    left = [run for task in (*tasks, *beyond) for run in task]
    return jobs, left, limit if tasks else ""
