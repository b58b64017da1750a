"""A bounded pool of workers on this machine, one GPU each where there are GPUs."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

from dare_domainbed.allocation import usable_cpus
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Submission
from dare_domainbed.cluster.worker import execute
from dare_domainbed.errors import UserError
from dare_domainbed.loading.budget import LOCAL_JOBS_VARIABLE
from dare_domainbed.locks import is_held, locked
from dare_domainbed.progress import progress_bar

# nvidia-smi may never answer when a card or its driver is stuck.
_NVIDIA_SMI_SECONDS = 120


def gpus() -> list[str]:
    """Give the GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        names = [name.strip() for name in visible.split(",")]
        return [name for name in names if name not in ("", "-1")]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise UserError(
            "nvidia-smi does not answer, so this machine's GPUs are not known. Name them in "
            "CUDA_VISIBLE_DEVICES, or set that empty to use none."
        ) from error
    except (OSError, subprocess.CalledProcessError):
        return []
    return done.stdout.split()


def worker_environments(workers: int | None, on_cpu: bool = False) -> list[dict[str, str]]:
    """Give each worker's variables: its share of the cores, and its own GPU if there are any."""
    cards = [] if on_cpu else gpus()
    count = workers or len(cards) or 1
    if cards:
        count = min(count, len(cards))
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(usable_cpus() // count, 1))
    environments = []
    for number in range(count):
        environment = {"OMP_NUM_THREADS": threads, LOCAL_JOBS_VARIABLE: str(count)}
        if cards:
            environment["CUDA_VISIBLE_DEVICES"] = cards[number]
        environments.append(environment)
    return environments


def _lock_path(ledger: Ledger, token: str) -> Path:
    return ledger.submission_folder(token) / "pool.lock"


def _cancel_path(ledger: Ledger, token: str) -> Path:
    return ledger.submission_folder(token) / "cancelled"


def is_alive(ledger: Ledger, token: str) -> bool:
    return is_held(_lock_path(ledger, token))


def cancel(ledger: Ledger, token: str) -> None:
    """Ask a pool to stop, through a file: a process id could be another machine's, or reused."""
    _cancel_path(ledger, token).touch()


@contextmanager
def hold(ledger: Ledger, runs: Sequence[Run], context: Context) -> Iterator[Submission]:
    """Count `runs` as alive until the block, or this process, ends."""
    submission = ledger.new_submission("local", [[run] for run in runs], context)
    with locked(_lock_path(ledger, submission.token)):
        yield submission


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Let SIGTERM stop the block as Ctrl-C does. Python lets only its main thread arrange that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def run_pool(ledger: Ledger, submission: Submission, workers: int | None, on_cpu: bool) -> None:
    """Do the submission's runs, a few at once, until all have ended or the pool is stopped."""
    environments = worker_environments(workers, on_cpu)
    interrupted = threading.Event()
    waiting = iter(submission.tasks)  # The workers share it, so each task goes to one of them.
    progress = progress_bar(total=len(submission.tasks), desc="Runs", unit="run")

    def stopping() -> bool:
        return interrupted.is_set() or _cancel_path(ledger, submission.token).exists()

    def work(environment: dict[str, str]) -> None:
        for task in waiting:
            if stopping():
                return
            execute(ledger, submission, task[0], stopping, environment)
            progress.update()

    with progress, ThreadPoolExecutor(len(environments)) as pool, _sigterm_as_interrupt():
        try:
            started = [pool.submit(work, environment) for environment in environments]
            for worker in as_completed(started):
                worker.result()
        finally:
            interrupted.set()
